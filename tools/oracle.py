"""Compare with transformers on tiny random models, written as F16 GGUF by llama.cpp's converter.

    python tools/oracle.py LLAMA_CPP_SOURCE fixtures         writes tests/fixtures/oracle
    python tools/oracle.py LLAMA_CPP_SOURCE check WIDELANE   tries each architecture on other shapes and seeds

`--only NAME...` limits either to some models. Golden hashes rest on the fixtures, so write only new ones.

Needs torch and transformers. Every parameter is random, norms and gates included, so a skipped or misplaced one shows.
"""

import argparse
import copy
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compare_logits import compare
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.qwen4_exp.modeling_qwen4_exp import select_topk_indices

FIXTURES = Path(__file__).parent.parent / "tests/fixtures/oracle"
LIMIT = 0.01
SHAKEN_ROUTERS = ("GptOss", "Lfm2", "Deepseek", "Glm", "Nemotron")
Fields = dict[str, Any]

BASE: Fields = dict(
    vocab_size=261,
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=2,
    head_dim=16,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=4096,
    tie_word_embeddings=False,
    bos_token_id=256,
    eos_token_id=257,
    pad_token_id=257,
)
MOE: Fields = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
DELTA: Fields = dict(
    layer_types=["linear_attention", "full_attention"],
    full_attention_interval=2,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    head_dim=32,
    num_attention_heads=2,
    num_key_value_heads=1,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True
    ),
)
GEMMA: Fields = dict(
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    sliding_window=16,
    global_head_dim=32,
    final_logit_softcapping=30.0,
    tie_word_embeddings=True,
    vocab_size_per_layer_input=261,
)
LLAMA3_ROPE: Fields = dict(
    rope_type="llama3",
    rope_theta=5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN: Fields = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=1024)
GRANITE: Fields = dict(
    attention_multiplier=0.125, embedding_multiplier=12.0, residual_multiplier=0.22, logits_scaling=6.0
)
GRANITE_MOE: Fields = GRANITE | dict(num_local_experts=4, num_experts_per_tok=2, tie_word_embeddings=True)
PARTIAL_ROPE: Fields = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25)
LONG_ROPE: Fields = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75)
GROWING_YARN: Fields = YARN | dict(
    original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=0.7, llama_4_scaling_beta=0.3
)
SECTIONS: Fields = dict(rope_parameters=dict(rope_type="default", rope_theta=5e6, mrope_section=[4, 2, 2]))
LFM2: Fields = dict(
    num_hidden_layers=3,
    layer_types=["conv", "full_attention", "conv"],
    conv_L_cache=3,
    block_auto_adjust_ff_dim=False,
    tie_word_embeddings=True,
)
LATENT: Fields = dict(
    kv_lora_rank=32,
    q_lora_rank=32,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=16,
    first_k_dense_replace=1,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    n_shared_experts=1,
    n_group=4,
    topk_group=2,
    routed_scaling_factor=2.5,
    rope_parameters=YARN | dict(mscale=0.7, mscale_all_dim=0.7),
)
NEMOTRON: Fields = dict(mamba_num_heads=4, mamba_head_dim=16, n_groups=2, ssm_state_size=16, chunk_size=16)
FLASH: Fields = dict(
    shared_expert_intermediate_size=32,
    output_gate_type="sigmoid",
    hc_lowrank=32,
    ple_layer_ids=[1],
    heads_per_ngram=2,
    ngram_vocab_size_base=50,
    make_ngram_vocab_size_divisible_by=4,
    split_ngram_parts=4,
    indexer_n_heads=2,
    indexer_kv_heads=1,
    indexer_head_dim=32,
    indexer_budget=16,
    indexer_compress_ratio=4,
)
# Its fixture holds hidden rows, from attention in which every token sees every other.
TWO_WAY = "qwen3-two-way"
MODELS: dict[str, tuple[str, Fields]] = {
    "llama": ("llama", dict(rope_parameters=LLAMA3_ROPE)),
    "qwen2": ("qwen2", dict(rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2.0))),
    "qwen3": ("qwen3", dict(head_dim=32, tie_word_embeddings=True, rope_parameters=YARN)),
    TWO_WAY: ("qwen3", dict(tie_word_embeddings=True)),
    "smollm3": ("smollm3", dict(num_hidden_layers=5, tie_word_embeddings=True)),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE_MOE),
    "granitemoe-shared": ("granitemoeshared", GRANITE_MOE | dict(shared_intermediate_size=64)),
    "qwen3moe": ("qwen3_moe", MOE | dict(norm_topk_prob=True)),
    "qwen35": ("qwen3_5_text", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", DELTA | MOE | dict(shared_expert_intermediate_size=32)),
    "qwen3next": ("qwen3_next", DELTA | MOE | dict(shared_expert_intermediate_size=32, rope_parameters=PARTIAL_ROPE)),
    "qwen4exp": ("qwen4_exp_text", DELTA | MOE | FLASH),
    "qwen3vl": ("qwen3_vl", SECTIONS),
    "qwen3vlmoe": ("qwen3_vl_moe", SECTIONS | MOE),
    "phi3": ("phi3", dict(rope_parameters=LONG_ROPE, original_max_position_embeddings=64, sliding_window=48)),
    "mistral3": ("ministral3", dict(rope_parameters=GROWING_YARN)),
    "gpt-oss": (
        "gpt_oss",
        dict(
            num_local_experts=4, num_experts_per_tok=2, sliding_window=16, rope_parameters=YARN | dict(truncate=False)
        ),
    ),
    "lfm2": ("lfm2", LFM2),
    "lfm2moe": ("lfm2_moe", LFM2 | MOE | dict(num_dense_layers=1)),
    "deepseek2": ("deepseek_v3", LATENT | dict(scoring_func="sigmoid")),
    "deepseek2-lite": ("deepseek_v2", LATENT | dict(q_lora_rank=None, topk_method="group_limited_greedy")),
    "deepseek2-glm": ("glm4_moe_lite", LATENT | dict(n_group=1, topk_group=1, rope_parameters=dict(rope_theta=1e6))),
    "granitehybrid": (
        "granitemoehybrid",
        GRANITE_MOE
        | dict(
            layer_types=["mamba", "attention"],
            position_embedding_type="nope",
            shared_intermediate_size=64,
            mamba_n_heads=2,
            mamba_d_state=16,
            mamba_chunk_size=16,
        ),
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | dict(layers_block_type=["mamba", "attention", "mlp", "mamba"])),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | dict(
            layers_block_type=["mamba", "moe", "attention", "moe"],
            n_routed_experts=4,
            moe_intermediate_size=32,
            moe_shared_expert_intermediate_size=64,
            moe_latent_size=32,
            routed_scaling_factor=2.5,
        ),
    ),
    "gemma3": (
        "gemma3_text",
        dict(
            num_hidden_layers=7,
            sliding_window=16,
            tie_word_embeddings=True,
            rope_parameters=dict(
                full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
                sliding_attention=dict(rope_type="default", rope_theta=1e4),
            ),
        ),
    ),
    "gemma4": ("gemma4_text", GEMMA | dict(num_kv_shared_layers=2, hidden_size_per_layer_input=32)),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA
        | dict(
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=32,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
        ),
    ),
}
# What `check` changes. A model type ignores the fields that it lacks.
SHAPES: list[Fields] = [
    dict(
        hidden_size=256,
        intermediate_size=288,
        head_dim=64,
        global_head_dim=128,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        qk_rope_head_dim=64,
        v_head_dim=256,
        mamba_head_dim=64,
        ssm_state_size=128,
        mamba_d_state=128,
        indexer_head_dim=128,
        indexer_n_heads=4,
        indexer_budget=32,
    ),
    dict(
        hidden_size=192,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=96,
        global_head_dim=192,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        sliding_window=70,
        kv_lora_rank=96,
        conv_L_cache=4,
        mamba_num_heads=6,
        mamba_n_heads=8,
        n_groups=3,
        indexer_budget=24,
        indexer_compress_ratio=3,
    ),
    dict(
        hidden_size=128,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        global_head_dim=64,
        linear_num_key_heads=3,
        linear_num_value_heads=3,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        qk_rope_head_dim=32,
        moe_latent_size=None,
        mamba_head_dim=48,
        hc_lowrank=64,
        indexer_budget=40,
        indexer_compress_ratio=8,
    ),
]


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {piece: i for i, piece in enumerate([*alphabet, "<s>", "</s>", "th"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def randomise(model: torch.nn.Module) -> None:
    """Draw values that F16 holds exactly, so that the GGUF and the oracle have the same weights."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-5, 0)  # slow decays keep old state alive
        elif weight.ndim == 1:
            weight.add_(0.2 * torch.randn_like(weight))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        if name.endswith("gate_up_proj_bias"):
            weight.normal_(std=4)  # some values must reach gpt-oss's clamps
        weight.copy_(weight.half())
    for name, preferences in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            preferences.copy_(0.1 * torch.randn_like(preferences))


def draw_ids(model: Any, count: int) -> torch.Tensor:
    """Draw tokens with no near tie between experts, which rounding could rightly settle either way."""
    margins: list[torch.Tensor] = []

    def record(router: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        best = (inputs[0].reshape(count, -1) @ router.weight.T).topk(MOE["num_experts_per_tok"] + 1).values
        margins.append(best[:, -2] - best[:, -1])

    def shake(router: Any, inputs: tuple[torch.Tensor, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        """A rule with groups or preferences has no one margin, so see whether noise changes the choice."""
        for noise in 0.01 * torch.randn(12, *inputs[0].shape, generator=torch.Generator().manual_seed(0)):
            for shaken in (inputs[0] + noise, inputs[0] - noise):
                other = router.forward(shaken, *inputs[1:])[-1]
                margins.append((other.sort().values == outputs[-1].sort().values).all(-1).float())

    def choose_groups(scores: torch.Tensor, budget: int) -> torch.Tensor:
        """Many groups score exactly zero. Those ties stay in, and the earlier group wins, as in widelane."""
        last, next_ = scores[0].topk(budget + 1).values[:, -2:].T
        margins.append(torch.where((next_ > -torch.inf) & (last > 0), 10 * (last - next_), 1))
        return select_topk_indices(scores, budget, deterministic=True)

    if model.config.model_type == "qwen4_exp_text":
        vars(sys.modules[type(model).__module__])["select_topk_indices"] = choose_groups
    for name, module in model.named_modules():
        if type(module).__name__.startswith(SHAKEN_ROUTERS) and type(module).__name__.endswith("Router"):
            module.register_forward_hook(shake)
        elif name.endswith(("mlp.gate", "router.proj", "block_sparse_moe.router")):
            module.register_forward_pre_hook(record)
    ids = torch.randint(0, 256, (1, count))
    if model.config.model_type == "qwen4_exp_text":
        ids[0, 5::11] = BASE["eos_token_id"]  # No n-gram reaches back past it.
    for _ in range(2000):
        margins[:] = [torch.ones(count)]
        model(ids)
        close = torch.stack(margins).amin(0) < 0.02
        if not close.any():
            return ids
        ids[0, close] = torch.randint(0, 256, (int(close.sum()),))
    raise RuntimeError("no sequence without near ties was found; try fewer tokens or experts")


def converter_of(architecture: str) -> Any:
    converter = importlib.import_module("conversion").get_model_class(architecture)
    # Mistral 3's only hands the work to a class within it.
    return getattr(converter, "Ministral3Model", converter)


def settings_of(folder: Path) -> Fields | None:
    """The converter's own way of reading gives a dense Nemotron a mixture's fields, and Flash-Next dense attention."""
    config: Fields = json.loads((folder / "config.json").read_text())
    return config if {"hybrid_override_pattern", "indexer_budget"} & config.keys() else None


def convert(folder: Path, architecture: str, out: Path, causal: bool, **settings: bool) -> None:
    base = converter_of(architecture)
    members = {
        "model_arch": base.model_arch,
        "no_mtp": True,
        "set_vocab": importlib.import_module("conversion.base").TextModel._set_vocab_gpt2,
        "get_vocab_base_pre": lambda *_: "gpt-2",
    }
    f16 = importlib.import_module("gguf").LlamaFileType.MOSTLY_F16
    converter = type("Converter", (base,), members | settings)(
        folder, f16, out, model_name="random weights", hparams=settings_of(folder)
    )
    if not causal:
        converter.gguf_writer.add_causal_attention(False)
    converter.write()


def build(model_type: str, fields: Fields, dtype: torch.dtype) -> Any:
    """A model with these fields, and with those that must agree with them."""
    fields = copy.deepcopy(fields)
    if model_type.startswith(("granite", "phi3", "lfm2", "deepseek", "glm")):
        del fields["head_dim"]  # The converter ignores it.
    head = fields.get("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    if model_type.startswith(("deepseek", "glm")):
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if model_type == "gemma3_text":
        fields["query_pre_attn_scalar"] = head
    if model_type == "phi3":
        pairs = int(head * fields["rope_parameters"]["partial_rotary_factor"]) // 2
        fields["rope_parameters"] |= dict(
            short_factor=[1 + pair / 8 for pair in range(pairs)], long_factor=[1.0 + pair for pair in range(pairs)]
        )
    if model_type == "nemotron_h":
        del fields["num_hidden_layers"]
        fields["d_head"] = fields["mamba_head_dim"]  # Or the converter takes it to be 64.
    if model_type.startswith("qwen3_vl"):
        fields["rope_parameters"]["mrope_section"] = [head // 4, head // 8, head // 8]
        vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=8, patch_size=2)
        vision |= dict(num_position_embeddings=4)
        config = AutoConfig.for_model(model_type, text_config=fields, vision_config=vision)
        config.vision_config.deepstack_visual_indexes = []
        return AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields), dtype=dtype).eval()


def save(model: Any, folder: Path, **options: Any) -> None:
    """Save a checkpoint under the names that published ones use, which llama.cpp's converter expects."""
    model.save_pretrained(folder, **options)
    path = folder / "config.json"
    config = json.loads(path.read_text())
    if config["model_type"] == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        experts = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors | experts, folder / "model.safetensors")
    if config["model_type"] == "qwen4_exp_text":
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in kind else "attention" for kind in config["layer_types"]]
    if config["model_type"] == "nemotron_h" and "moe" not in config["layers_block_type"]:
        letters = [{"linear_attention": "M", "mlp": "-"}.get(kind, "*") for kind in config.pop("layers_block_type")]
        config = {key: value for key, value in config.items() if "expert" not in key}
        config |= dict(hybrid_override_pattern="".join(letters), num_hidden_layers=len(letters))
    path.write_text(json.dumps(config, indent=2) + "\n")


def make(name: str, shape: Fields, seed: int, tokens: int, out: Path) -> None:
    """Write OUT.gguf, the input ids as OUT.ids.json, and a row of logits for each as OUT.npy."""
    model_type, fields = MODELS[name]
    fields = BASE | fields | {key: value for key, value in shape.items() if key in BASE | fields}
    torch.manual_seed(seed)
    model = build(model_type, fields, torch.float32)
    randomise(model)
    ids = draw_ids(model, tokens)
    Path(f"{out}.ids.json").write_text(json.dumps(ids[0].tolist()))
    if name == TWO_WAY:
        rows = model.model(ids, attention_mask=torch.zeros(1, 1, tokens, tokens)).last_hidden_state
    else:
        rows = model(ids).logits
    np.save(f"{out}.npy", rows[0].numpy())
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder))
        byte_tokenizer().save_pretrained(folder)
        convert(Path(folder), type(model).__name__, Path(f"{out}.gguf"), causal=name != TWO_WAY)


def check(binary: str, name: str, shape: Fields, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / name
        make(name, shape, seed, 150, out)
        command = [binary, "logits", "-m", f"{out}.gguf", "--ids", f"{out}.ids.json", "-o", f"{out}.ours.npy"]
        hashes = {subprocess.check_output([*command, "--batch", batch]) for batch in ("1", "512")}
        error = compare(np.load(f"{out}.npy"), np.load(f"{out}.ours.npy"))["relative_error"]
    print(f"{name:15} seed {seed}: relative error {error:.5f}; decode equals prefill: {len(hashes) == 1}")
    return error <= LIMIT and len(hashes) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("job", choices=["fixtures", "check"])
    parser.add_argument("widelane", nargs="?", default="target/release/widelane")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]
    if args.job == "fixtures":
        for name in args.only:
            make(name, {}, 0, 80, FIXTURES / name)
    else:
        names = [name for name in args.only if name != TWO_WAY]
        passed = [check(args.widelane, name, shape, seed) for name in names for seed, shape in enumerate(SHAPES, 1)]
        sys.exit(not all(passed))


if __name__ == "__main__":
    main()
