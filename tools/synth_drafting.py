"""Usage: synth_drafting.py SHARE OUT.gguf

Writes Qwen3.5-2B's shapes with a draft block of which that SHARE of the guesses is right. The weights are random, but
for this construction. Embeddings are so large that the layers hardly change them, and the head maps each token to the
next of a chain, which starts at "a" and never repeats. The block passes on its own embeddings, and the rest of those
are wrong.

The chain's ids are spread as those of English text are in Qwen3.5's vocabulary, since rare ones are not guessed.
"""

import sys

import numpy as np
from synth_gguf import SHAPES, layer_tensors, metadata, tensors, weights, write
from synth_kinds import F32, Q6_K, Q8_0, Tensor, scaled

NAME, CHAIN, FIRST_PLAIN_ID, LETTER_A = "qwen35-2b", 2000, 259, 64


def draw_chain(rng: np.random.Generator, vocabulary: int) -> list[int]:
    chain = [LETTER_A]
    while len(chain) < CHAIN:
        token = FIRST_PLAIN_ID + int(1500 * (rng.random() ** (-1 / 0.85) - 1))
        while token in chain:
            token += 1
        chain += [token] * (token < vocabulary)
    return chain


def passing_on(width: int) -> bytes:
    """A Q8_0 matrix that takes the first half of its input, and makes it large."""
    codes = np.eye(width, 2 * width, dtype=np.int8).reshape(-1, 32)
    scales = np.full((len(codes), 1), 30, np.float16).view(np.int8)
    return np.hstack([scales, codes]).tobytes()


def main(share: float, path: str) -> None:
    shape, rng = SHAPES[NAME], np.random.default_rng(0)
    table, block = (shape.width, shape.vocab), f"blk.{shape.layers}."
    rows = np.frombuffer(weights(rng, "", table, scaled(Q6_K, 1400)), np.uint8).reshape(shape.vocab, -1)
    chain = np.array(draw_chain(rng, shape.vocab))
    head, own = np.roll(rows, 1, axis=0), rows.copy()
    head[chain + 1], head[chain[1:]] = 0, rows[chain[:-1]]
    wrong = np.flatnonzero(rng.random(CHAIN) >= share)
    own[chain[wrong]] = rows[chain[wrong - 7]]

    made = {"token_embd.weight": rows, "output.weight": head, f"{block}nextn.embed_tokens.weight": own}
    blobs = {name: values.tobytes() for name, values in made.items()}
    extra: list[Tensor] = [(name, table, Q6_K) for name in list(made)[1:]]
    extra += [(name.replace("blk.3.", block), dims, kind) for name, dims, kind in layer_tensors(shape, 3)]
    extra += [(f"{block}nextn.{name}norm.weight", (shape.width,), F32) for name in ("e", "h", "shared_head_")]
    extra.append((f"{block}nextn.eh_proj.weight", (2 * shape.width, shape.width), Q8_0))
    blobs[extra[-1][0]] = passing_on(shape.width)
    keys = metadata(NAME) | {"qwen35.block_count": shape.layers + 1, "qwen35.nextn_predict_layers": 1}
    write(path, keys, tensors(NAME) + extra, blobs)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(float(sys.argv[1]), sys.argv[2])
