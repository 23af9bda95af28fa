"""Keys and tensors for synth_gguf.py, at the full width of models whose layers are not Llama's or Qwen's.

The mixtures keep a few layers, under a vocabulary that leaves the head about its share of the work.
"""

from collections.abc import Callable

from synth_kinds import F32, MXFP4, Q4_K, Q5_0, Q6_K, Q8_0, Kind, Tensor, scaled

Model = tuple[str, dict[str, object], list[Tensor]]


def model(arch: str, keys: dict[str, object], ends: list[Tensor], layers: list[list[Tensor]]) -> Model:
    """`ends` begins with the embeddings. A name with no ending gets `.weight`, but for Mamba's bare ones."""
    named = ends + [(f"blk.{at}.{name}", dims, kind) for at, layer in enumerate(layers) for name, dims, kind in layer]
    table = [(n if n.endswith((".bias", "ssm_a", "ssm_d")) else f"{n}.weight", dims, kind) for n, dims, kind in named]
    common = {"block_count": len(layers), "context_length": 32768, "embedding_length": ends[0][1][0]}
    return arch, common | {"attention.layer_norm_rms_epsilon": 1e-5} | keys, table


def untied(width: int, vocabulary: int, kind: Kind) -> list[Tensor]:
    return [("token_embd", (width, vocabulary), kind), ("output", (width, vocabulary), kind), *norms(width, "output")]


def norms(width: int, *names: str) -> list[Tensor]:
    return [(f"{name}_norm", (width,), F32) for name in names]


def attention(width: int, queries: int, keys: int, kind: Kind) -> list[Tensor]:
    shapes = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "output": (queries, width)}
    return [(f"attn_{name}", dims, kind) for name, dims in shapes.items()]


def heads(count: int, kv_count: int | list[int], size: int) -> dict[str, object]:
    sizes = {"head_count": count, "head_count_kv": kv_count, "key_length": size, "value_length": size}
    return {f"attention.{key}": value for key, value in sizes.items()}


def ffn(width: int, hidden: int, kind: Kind, suffix: str = "", *experts: int) -> list[Tensor]:
    """The gate comes first."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [(f"ffn_{name}{suffix}", (*dims, *experts), kind) for name, dims in shapes.items()]


def router(width: int, experts: int) -> list[Tensor]:
    return [("ffn_gate_inp", (width, experts), F32), ("exp_probs_b.bias", (experts,), F32)]


def routing(count: int, used: int, hidden: int, scale: float) -> dict[str, object]:
    keys = {"count": count, "used_count": used, "feed_forward_length": hidden, "shared_count": 1, "gating_func": 2}
    return {f"expert_{key}": value for key, value in (keys | {"weights_scale": scale, "weights_norm": True}).items()}


def gpt_oss() -> Model:
    matrices = [*attention(2880, 4096, 512, Q8_0), router(2880, 32)[0], *ffn(2880, 2880, MXFP4, "_exps", 32)]
    biases = [(f"{name}.bias", dims[1:], F32) for name, dims, _ in matrices]
    layer = [*norms(2880, "attn", "post_attention"), ("attn_sinks", (64,), F32), *matrices, *biases]
    keys = heads(64, 8, 64) | {"expert_count": 32, "expert_used_count": 4, "attention.sliding_window": 128}
    keys |= {"feed_forward_length": 2880, "expert_feed_forward_length": 2880, "rope.freq_base": 150000.0}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    return model("gpt-oss", keys, untied(2880, 32768, Q8_0), [layer] * 4)


def lfm2() -> Model:
    kv_heads = [8 if index in (2, 5, 8, 10, 12, 14) else 0 for index in range(16)]
    attends = [*attention(2048, 2048, 512, Q4_K), *norms(64, "attn_q", "attn_k")]
    convolves: list[Tensor] = [("shortconv.conv", (3, 2048), F32), ("shortconv.in_proj", (2048, 6144), Q4_K)]
    convolves.append(("shortconv.out_proj", (2048, 2048), Q4_K))
    rest = [*norms(2048, "attn", "ffn"), *ffn(2048, 8192, Q4_K)]
    keys = heads(32, kv_heads, 64) | {"feed_forward_length": 8192, "shortconv.l_cache": 3, "rope.freq_base": 1e6}
    ends: list[Tensor] = [("token_embd", (2048, 65536), Q6_K), *norms(2048, "token_embd")]
    return model("lfm2", keys, ends, [(attends if count else convolves) + rest for count in kv_heads])


def glm() -> Model:
    latent = [*norms(2048, "attn", "ffn"), *norms(768, "attn_q_a"), *norms(512, "attn_kv_a")]
    latent += [("attn_q_a", (2048, 768), Q4_K), ("attn_q_b", (768, 5120), Q4_K), ("attn_kv_a_mqa", (2048, 576), Q8_0)]
    latent += [
        ("attn_k_b", (192, 512, 20), Q8_0),
        ("attn_v_b", (512, 256, 20), Q8_0),
        ("attn_output", (5120, 2048), Q4_K),
    ]
    experts = [*router(2048, 64), *ffn(2048, 1536, Q4_K, "_exps", 64), *ffn(2048, 1536, Q4_K, "_shexp")]
    keys = (
        heads(20, 1, 576) | routing(64, 4, 1536, 1.8) | {"feed_forward_length": 10240, "leading_dense_block_count": 1}
    )
    sizes = {
        "value_length": 512,
        "key_length_mla": 256,
        "value_length_mla": 256,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
    }
    keys |= {f"attention.{key}": value for key, value in sizes.items()} | {"rope.dimension_count": 64}
    return model(
        "deepseek2", keys, untied(2048, 16384, Q6_K), [latent + ffn(2048, 10240, Q4_K), *[latent + experts] * 4]
    )


def nemotron() -> Model:
    """Its rows are no multiple of 256, so its Q4_K_M is Q5_0. Attention is not last, where a prompt would skip it."""
    mamba: list[Tensor] = [
        ("ssm_in", (2688, 10304), Q5_0),
        ("ssm_out", (4096, 2688), Q4_K),
        ("ssm_norm", (512, 8), F32),
    ]
    mamba += [("ssm_conv1d", (4, 6144), F32), ("ssm_conv1d.bias", (6144,), F32), ("ssm_dt.bias", (64,), F32)]
    mamba += [("ssm_a", (1, 64), F32), ("ssm_d", (1, 64), F32)]
    experts = [*router(2688, 128), *ffn(2688, 1856, Q5_0, "_exps", 128)[1:], *ffn(2688, 3712, Q5_0, "_shexp")[1:]]
    pattern, bodies = "M*EME", {"M": mamba, "E": experts, "*": attention(2688, 4096, 256, Q5_0)}
    keys = heads(32, [2 * (kind == "*") for kind in pattern], 128) | routing(128, 6, 1856, 2.5)
    keys |= {
        "feed_forward_length": [1856 * (kind == "E") for kind in pattern],
        "expert_shared_feed_forward_length": 3712,
    }
    keys["attention.layer_norm_epsilon"] = 1e-5
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 8, "inner_size": 4096, "time_step_rank": 64}
    keys |= {f"ssm.{key}": value for key, value in sizes.items()}
    return model(
        "nemotron_h_moe", keys, untied(2688, 12288, Q8_0), [norms(2688, "attn") + bodies[it] for it in pattern]
    )


def flash_next() -> Model:
    """Four of its 48 layers, with 2.2 GB of n-grams. Attention is not last, where a prompt would skip it."""
    width, streams, rows = 2560, 4 * 2560, 1_250_003

    def gate(name: str, *injections: int) -> list[Tensor]:
        matrices: list[Tensor] = [(f"{name}_down", (streams, 320), Q4_K), (f"{name}_up", (320, streams), Q5_0)]
        return norms(streams, name) + matrices + [(f"{name}_inject", (streams, count), Q4_K) for count in injections]

    delta: list[Tensor] = [("attn_qkv", (width, 10240), Q6_K), ("attn_gate", (width, 6144), Q4_K), *norms(128, "ssm")]
    delta += [(f"ssm_{name}", (width, 48), Q4_K) for name in ("alpha", "beta")] + [("ssm_out", (6144, width), Q4_K)]
    delta += [("ssm_conv1d", (4, 10240), F32), ("ssm_a", (48,), F32), ("ssm_dt.bias", (48,), F32)]
    sparse = [
        ("attn_q", (width, 2 * 6144), Q4_K),
        *attention(width, 6144, 512, Q4_K)[1:],
        *norms(256, "attn_q", "attn_k"),
    ]
    sparse += [("indexer.q_proj", (width, 512), Q8_0), ("indexer.k_proj", (width, 128), Q8_0)]
    sparse += norms(128, "indexer.q", "indexer.k")
    ngrams: list[Tensor] = [("ple_key", (width, streams), Q4_K), ("ple_value", (width, width), Q4_K)]
    ngrams += [
        ("ple_conv1d", (4, streams), F32),
        *((f"ple_norm_{it}", (streams,), F32) for it in ("key", "query", "conv")),
    ]
    rest = [*gate("hc_attn", 4), *gate("hc_ffn", 4), router(width, 512)[0], ("ffn_gate_inp_shexp", (width,), F32)]
    for suffix, stack in (("_exps", (512,)), ("_shexp", ())):
        rest += ffn(width, 640, Q4_K, suffix, *stack)[:2] + ffn(width, 640, Q5_0, suffix, *stack)[2:]

    keys = heads(24, 2, 256) | {"expert_count": 512, "expert_used_count": 10, "embedding_length_per_layer_input": 160}
    keys |= {"full_attention_interval": 3}
    groups: dict[str, dict[str, object]] = {
        "expert_": {"feed_forward_length": 640, "shared_feed_forward_length": 640},
        "rope.": {"freq_base": 1e7, "dimension_count": 64, "dimension_sections": [11, 11, 10, 0]},
        "ssm.": {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 48, "inner_size": 6144},
        "hyper_connection.": {"count": 4, "low_rank": 320},
        "attention.": {"compress_ratios": [0, 0, 4, 0]},
        "attention.indexer.": {"head_count": 4, "key_length": 128, "top_k": 2048},
        "ple.": {"layers": [1], "ngram_size": 3, "heads_per_ngram": 8, "conv_kernel": 4, "eos_token_id": 258},
        "ple.head_": {"offsets": tuple(range(0, 16 * rows, rows)), "vocab_sizes": tuple(range(rows - 15, rows + 1))},
        "ple.layer_": {"multipliers": (23703573157769, 20109073645365, 8052911324071)},
    }
    keys |= {start + key: value for start, group in groups.items() for key, value in group.items()}
    ends: list[Tensor] = [("token_embd", (width, 20480), scaled(Q4_K, 1400)), ("output", (width, 20480), Q6_K)]
    ends += [*gate("output_hc"), ("per_layer_token_embd", (160, 16 * rows), Q5_0)]
    return model("qwen4exp", keys, ends, [delta + rest, delta + ngrams + rest, sparse + rest, delta + rest])


FAMILIES: dict[str, Callable[[], Model]] = {
    "gpt-oss-20b": gpt_oss,
    "lfm2-1.2b": lfm2,
    "glm-4.7-flash": glm,
    "nemotron-3-nano": nemotron,
    "flash-next": flash_next,
}
