"""Write tests/fixtures/import: tiny random checkpoints, each with the F32 GGUF that llama.cpp's converter makes of it.

    python tools/make_import_fixtures.py LLAMA_CPP_SOURCE [CASE...]

Needs torch and transformers. The converter knows a pre-tokenizer only by a hash of a real vocabulary's output, so it
is told the name that goes with each pattern.
"""

import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from oracle import MODELS, build, converter_of, save, settings_of
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

OUT = Path(__file__).parent.parent / "tests/fixtures/import"
PATTERNS = {"qwen2": QWEN2, "qwen35": QWEN35, "llama-bpe": QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")}

Fields = dict[str, Any]
BASE: Fields = {
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": 5,
    "eos_token_id": 6,
    "pad_token_id": 6,
}
MOE: Fields = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
DELTA: Fields = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
SCALED: Fields = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3: Fields = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR: Fields = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
GRANITE: Fields = {
    "hidden_size": 16,
    "head_dim": 4,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
GRANITE_MOE: Fields = GRANITE | {"num_local_experts": 3, "num_experts_per_tok": 2}
# Each case's model type, pre-tokenizer and configuration.
CASES: dict[str, tuple[str, str, Fields]] = {
    "llama": ("llama", "llama-bpe", {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mistral": ("mistral", "smollm", {"rope_parameters": LINEAR, "sliding_window": None}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn", "beta_fast": 16.0}}),
    "qwen3": ("qwen3", "gpt-2", {"tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", "qwen2", MOE | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", "qwen35", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", "qwen35", DELTA | MOE | {"shared_expert_intermediate_size": 6}),
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "granite": ("granite", "smollm", GRANITE),
    "granitemoe": ("granitemoe", "gpt-2", GRANITE_MOE),
    "granitemoe-shared": ("granitemoeshared", "gpt-2", GRANITE_MOE | {"shared_intermediate_size": 6}),
}
# The other families take the oracle's configuration, with these sizes where it has them.
SMALL: Fields = {
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 6,
    "shared_intermediate_size": 6,
    "moe_shared_expert_intermediate_size": 6,
    "moe_latent_size": 6,
    "head_dim": 8,
    "kv_lora_rank": 6,
    "qk_nope_head_dim": 3,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "mamba_head_dim": 16,
    "ssm_state_size": 4,
    "mamba_d_state": 4,
}
WIDER = {"phi3": 32, "granitehybrid": 32, "lfm2": 16, "lfm2moe": 16}
for case in """qwen3next qwen3vl qwen3vlmoe phi3 mistral3 gpt-oss lfm2 lfm2moe deepseek2 deepseek2-lite deepseek2-glm
        granitehybrid nemotron_h nemotron_h_moe gemma3""".split():
    case_type, own = MODELS[case]
    sizes = {key: SMALL[key] for key in own.keys() & SMALL.keys()}
    CASES[case] = (case_type, "gpt-2", own | sizes | {"hidden_size": WIDER.get(case, 8)})
CASES["gpt-oss-mxfp4"] = ("gpt_oss", "gpt-2", CASES["gpt-oss"][2] | {"hidden_size": 32, "intermediate_size": 64})


def quantise_experts(folder: Path) -> None:
    """Replace gpt-oss's experts by random MXFP4 ones, laid out as in the published checkpoints."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, depth, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 128, (count, rows, depth // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_tokenizer(pre: str, folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE({"t": 0, "h": 1, "Ġ": 2, "th": 3, "Ġth": 4}, [("t", "h"), ("Ġ", "th")]))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in PATTERNS)]
    if pre in PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[pre]), "isolated"))
    elif pre == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<think>", "<|fim_prefix|>"])
    if pre == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 5)])
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    # Qwen's tokenizer class would add a token of its own for any of these roles that is left empty.
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "</s>"}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **roles)
    wrapped.save_pretrained(folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text())) + "\n")


def convert(folder: Path, architecture: str, pre: str) -> None:
    base, gguf = converter_of(architecture), importlib.import_module("gguf")
    overrides = {
        "model_arch": base.model_arch,
        "no_mtp": True,
        "set_vocab": base._set_vocab_gpt2,
        "get_vocab_base_pre": lambda self, tokenizer: pre,
    }
    converter = type("Converter", (base,), overrides)
    out, f32 = folder.with_suffix(".gguf"), gguf.LlamaFileType.ALL_F32
    converter(folder, f32, out, model_name=folder.name, hparams=settings_of(folder)).write()


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    torch.manual_seed(0)
    for name in sys.argv[2:] or CASES:
        model_type, pre, fields = CASES[name]
        folder = OUT / name
        shutil.rmtree(folder, ignore_errors=True)
        dtype = {"llama": torch.float32, "qwen2": torch.float16}.get(name, torch.bfloat16)
        model = build(model_type, BASE | fields, dtype)
        for weight in model.state_dict().values():
            weight.normal_()
        save(model, folder, max_shard_size="6KB" if name == "llama" else "1MB")
        if name == "qwen35moe":  # experts fused into one tensor, as in the published checkpoints
            save_file(model.state_dict(), folder / "model.safetensors")
        if name == "gpt-oss-mxfp4":
            quantise_experts(folder)
        (folder / "generation_config.json").unlink()
        save_tokenizer(pre, folder)
        convert(folder, type(model).__name__, pre)


if __name__ == "__main__":
    main()
