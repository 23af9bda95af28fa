"""Write tests/fixtures/encoders: tiny random embedders and rerankers, and what transformers makes of some texts.

    python tools/make_encoder_fixtures.py LLAMA_CPP_SOURCE

Each is a checkpoint, and beside it the F16 GGUF that llama.cpp's converter writes. Needs torch and transformers.
"""

import importlib
import json
import shutil
import string
import sys
from pathlib import Path
from typing import Any

import torch
from oracle import converter_of, randomise
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers import PreTrainedTokenizerFast as FastTokenizer

FIXTURES = Path(__file__).parent.parent / "tests/fixtures/encoders"
QUERY = "Where is the café?"
TEXTS = [
    "The café is on the corner.",
    "",
    "Unbelievable! ÅNGSTRÖM's 3.5 km\u200b\ttrip\u00a0to 東京 (ΟΔΟΣ) costs $9\x00 \N{LLAMA}",
    "the thing {query} " + "a" * 101 + " in the corner",
]
SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
QWEN = dict(head_dim=16, num_key_value_heads=1, max_position_embeddings=1024, tie_word_embeddings=True)
# As published with Qwen3's rerankers.
QWEN_FORM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
# Nomic's own names for its settings, which llama.cpp's converter reads.
NOMIC: dict[str, Any] = dict(n_embd=32, n_inner=64, n_layer=2, n_head=2, n_positions=8192)
NOMIC |= dict(layer_norm_epsilon=1e-12, causal=False)
NOMIC |= dict(qkv_proj_bias=False, mlp_fc1_bias=False, mlp_fc2_bias=False, prenorm=False, rotary_emb_interleaved=False)
NOMIC |= dict(rotary_emb_fraction=1.0, rotary_emb_base=1000, rotary_emb_scale_base=None, activation_function="swiglu")
# The type of model, its class, its pooling and its other settings.
MODELS: dict[str, tuple[str, Any, str | None, dict[str, Any]]] = {
    "bert-mean": ("bert", AutoModel, "mean_tokens", dict(max_position_embeddings=96)),
    "bert-cased": ("bert", AutoModel, "cls_token", dict(max_position_embeddings=96)),
    "bert-reranker": ("bert", AutoModelForSequenceClassification, None, dict(max_position_embeddings=96, num_labels=1)),
    "nomic": ("nomic_bert", AutoModel, "mean_tokens", {}),
    "qwen3-embedding": ("qwen3", AutoModel, "lasttoken", QWEN),
    "qwen3-reranker": ("qwen3", AutoModelForCausalLM, None, QWEN),
}


def word_piece(lowercase: bool) -> FastTokenizer:
    letters = string.ascii_letters + string.digits + "éοδσς"
    words = "the The cafe café corner is on un ##believ ##able ##ing th angstrom 東 . ? ! ' ( ) $".split()
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words, *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    markers = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", markers)
    names = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    return FastTokenizer(tokenizer_object=tokenizer, **names)


def byte_level(closes: bool) -> FastTokenizer:
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "T"), ("Ġ", "W")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    if closes:
        end = [("<|endoftext|>", len(pieces))]
        tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=end)
    return FastTokenizer(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def result(model: Any, tokenizer: FastTokenizer, pooling: str | None, text: str) -> list[float]:
    if pooling:
        rows = model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]
        row = {"mean_tokens": rows.mean(0), "cls_token": rows[0], "lasttoken": rows[-1]}[pooling]
        return list((row / row.norm()).tolist())
    if model.config.model_type == "bert":
        inputs = tokenizer([QUERY], [text], return_token_type_ids=True, return_tensors="pt")
        return list(model(**inputs).logits[0].tolist())
    logits = model(torch.tensor([tokenizer.encode(QWEN_FORM.format(QUERY, text))])).logits[0, -1]
    return [logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()]


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def make(name: str) -> list[list[float]]:
    (model_type, kind, pooling, fields), folder = MODELS[name], FIXTURES / name
    tokenizer = byte_level(bool(pooling)) if model_type == "qwen3" else word_piece("cased" not in name)
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **SIZES, **fields)).eval()
    randomise(model)
    results = [[round(value, 5) for value in result(model, tokenizer, pooling, text)] for text in TEXTS]

    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_json(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))
    if model_type == "nomic_bert":
        usual = json.loads((folder / "config.json").read_text())
        own = {key: usual[key] for key in ("model_type", "architectures", "vocab_size", "type_vocab_size")} | NOMIC
        write_json(folder / "config.json", usual | own)
    if pooling:
        write_json(folder / "modules.json", [dict(path="1_Pooling", type="sentence_transformers.models.Pooling")])
        write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{pooling}": True})
    base = converter_of("Qwen3ForCausalLM" if model_type == "qwen3" else type(model).__name__)
    members = {"model_arch": base.model_arch, "get_vocab_base_pre": lambda *_: "gpt-2"}
    f16 = importlib.import_module("gguf").LlamaFileType.MOSTLY_F16
    type("Converter", (base,), members)(folder, f16, FIXTURES / f"{name}.gguf", model_name="random weights").write()
    if model_type == "nomic_bert":
        # The converter needs the usual names too, but a published checkpoint has only these.
        write_json(folder / "config.json", own)
    return results


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    torch.set_grad_enabled(False)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_json(FIXTURES / "expected.json", dict(query=QUERY, texts=TEXTS, results={it: make(it) for it in MODELS}))


if __name__ == "__main__":
    main()
