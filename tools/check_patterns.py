"""Compare the tokenizers for which llama.cpp has no vectors with their published patterns, on mixed text.

    python tools/check_patterns.py target/debug/examples/text_probe

For each, the `tokenizers` package learns a vocabulary from the text under that pattern, and is the reference for it.
"""

import importlib
import json
import random
import sys
import tempfile
from pathlib import Path

from check_text import FRAGMENTS, probe
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def by_case(limit: str) -> str:
    start, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
    return "|".join(f"{start}[{upper}{limit}]{first}[{lower}{limit}]{last}{ENDINGS}?" for first, last in ("*+", "+*"))


PATTERNS = {
    "gpt-4o": [by_case("") + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES],
    "glm4": [ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
    "kimi-k2": [r"[\p{Han}]+|" + by_case(r"&&[^\p{Han}]") + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
}


def agrees(program: Path, name: str, texts: list[str], path: Path) -> bool:
    tokenizer = Tokenizer(models.BPE(ignore_merges=name != "deepseek-v3"))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet))
    learnt = json.loads(tokenizer.to_str())["model"]

    writer = importlib.import_module("gguf").GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(sorted(learnt["vocab"], key=learnt["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in learnt["merges"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    _, *replies = probe(program, path, [{"text": text} for text in texts])
    wrong = [text for text, reply in zip(texts, replies, strict=True) if reply.get("ids") != tokenizer.encode(text).ids]
    print(f"{name}: {len(texts) - len(wrong)} of {len(texts)} texts agree", *map(repr, wrong[:3]))
    return not wrong


if __name__ == "__main__":
    draw = random.Random(1)
    mixed = ["".join(draw.choices([*FRAGMENTS, "ひら", "カナ", "漢字", "$", "_x", "ǅ"], k=20)) for _ in range(2000)]
    with tempfile.TemporaryDirectory() as folder:
        results = [agrees(Path(sys.argv[1]), name, mixed, Path(folder) / f"{name}.gguf") for name in PATTERNS]
    sys.exit(not all(results))
