"""Write tests/fixtures/drafts: tiny random draft blocks for the oracle's models, and transformers' logits.

    python tools/draft_oracle.py LLAMA_CPP_SOURCE

llama.cpp's converter writes the files. NAME.npy has, for each of the LENGTHS, the logits of three guesses in a row
after so many of the model's ids, where each guess is taken to have been the id that really follows.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from oracle import BASE, FIXTURES, MODELS, build, byte_tokenizer, convert, randomise, save
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpLayer

OUT = FIXTURES.parent / "drafts"
LENGTHS, GUESSES = (2, 9, 10, 77), 3
CHECKPOINT_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def oracle_model(name: str) -> tuple[Any, torch.Tensor]:
    """The model of one of the oracle's fixtures, drawn again, and its ids."""
    model_type, fields = MODELS[name]
    torch.manual_seed(0)
    model = build(model_type, BASE | fields, torch.float32)
    randomise(model)
    ids = torch.tensor([json.loads((FIXTURES / f"{name}.ids.json").read_text())])
    np.testing.assert_allclose(model(ids).logits[0], np.load(FIXTURES / f"{name}.npy"), atol=1e-3)
    return model, ids


def write(model: Any, path: Path, extra: dict[str, torch.Tensor], **members: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save(model, folder)
        save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
        byte_tokenizer().save_pretrained(folder)
        convert(folder, type(model).__name__, path, causal=True, **members)


def qwen_block(name: str, apart: bool) -> list[torch.Tensor]:
    model, ids = oracle_model(name)
    stack = model.model
    block = MtpLayer(model.config, type(stack.layers[1]), type(stack.norm), layer_idx=1).eval()
    randomise(block)

    def run(hidden: torch.Tensor) -> torch.Tensor:
        count = hidden.shape[1]
        positions, mask = torch.arange(count)[None], torch.full((1, 1, count, count), -torch.inf).triu(1)
        angles = stack.rotary_emb(hidden, positions)
        rows: torch.Tensor = block(stack.embed_tokens(ids[:, 1 : count + 1]), hidden, angles, mask, positions, None)
        return rows[:, -1:]

    logits = []
    for length in LENGTHS:
        hidden = stack(ids[:, : length - 1]).last_hidden_state
        for _ in range(GUESSES):
            hidden = torch.cat([hidden, run(hidden)], dim=1)
            logits.append(model.lm_head(hidden[0, -1]))
    names = {key: key.partition(".") for key in block.state_dict()}
    tensors = {
        f"mtp.{CHECKPOINT_NAMES[part]}.{rest}": block.state_dict()[key] for key, (part, _, rest) in names.items()
    }
    write(model, OUT / f"{'mtp-' * apart}{name}.gguf", tensors, no_mtp=False, mtp_only=apart)
    return logits


def gemma_assistant(name: str) -> list[torch.Tensor]:
    model, ids = oracle_model(name)
    fields = copy.deepcopy(BASE | MODELS[name][1])
    fields |= dict(hidden_size=32, hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, num_kv_shared_layers=4)
    config = AutoConfig.for_model("gemma4_assistant", text_config=fields, backbone_hidden_size=BASE["hidden_size"])
    assistant = Gemma4AssistantForCausalLM(config).eval()
    randomise(assistant)
    # Gemma 4 does not scale its scores. With gains near 1, an f16 cache moves transformers' own logits by 0.016.
    for layer in assistant.model.layers:
        layer.self_attn.q_norm.weight.mul_(0.25)
    for key, scale in assistant.named_buffers():
        if key.endswith("layer_scalar"):
            scale.uniform_(0.5, 1.5)

    logits = []
    for length in LENGTHS:
        read = model.model(ids[:, : length - 1], return_shared_kv_states=True)
        hidden, caches = read.last_hidden_state[:, -1:], dict(read.shared_kv_states)
        window = fields["sliding_window"]
        caches["sliding_attention"] = tuple(part[:, :, -window:] for part in caches["sliding_attention"])
        for guess in range(GUESSES):
            joined = torch.cat([model.get_input_embeddings()(ids[:, length - 1 + guess, None]), hidden], dim=-1)
            out = assistant(inputs_embeds=joined, position_ids=torch.tensor([[length - 1]]), shared_kv_states=caches)
            hidden = out.last_hidden_state
            logits.append(out.logits[0, 0])
    write(assistant, OUT / f"{name}-assistant.gguf", {})
    return logits


def main() -> None:
    torch.set_grad_enabled(False)
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    OUT.mkdir(exist_ok=True)
    for name, apart in (("qwen35", False), ("qwen35moe", True), ("qwen3next", True)):
        np.save(OUT / f"{name}.npy", torch.stack(qwen_block(name, apart)).numpy())
    np.save(OUT / "gemma4.npy", torch.stack(gemma_assistant("gemma4")).numpy())


if __name__ == "__main__":
    main()
