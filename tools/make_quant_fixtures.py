"""Write tests/fixtures/quant/blocks.gguf: random blocks of each type, and the values that the `gguf` package gives.

    python tools/make_quant_fixtures.py

The tensor TYPE holds the blocks, and TYPE.values the same as F32. The metadata has a value of each kind, for the
reader's tests. Needs the `gguf` package from llama.cpp's source, which knows the newest types.
"""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

TYPES = "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS"
TYPES += " IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 Q2_0 Q1_0 NVFP4"
OUT = Path(__file__).parent.parent / "tests/fixtures/quant/blocks.gguf"
VALUES = 768


def dequantize(data: Any, ty: Any) -> Any:
    """The package has no dequantiser for Q1_0 or Q2_0, so these two follow ggml's definitions."""
    if ty.name not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(data, ty)
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    integers = 2 * bits - 1 if ty.name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (integers * blocks[:, :2].copy().view(np.float16).astype(np.float32)).reshape(*data.shape[:-1], -1)


def add_each_kind(writer: gguf.GGUFWriter) -> None:
    writer.add_uint8("u8", 200)
    writer.add_int8("i8", -100)
    writer.add_uint16("u16", 60000)
    writer.add_int16("i16", -30000)
    writer.add_uint32("u32", 4_000_000_000)
    writer.add_int32("i32", -7)
    writer.add_uint64("u64", 1 << 40)
    writer.add_int64("i64", -(1 << 40))
    writer.add_float32("f32", 0.5)
    writer.add_float64("f64", 0.25)
    writer.add_bool("bool", True)
    writer.add_array("strings", ["", "naïve", "🦙"])
    writer.add_array("nested", [[1, 2], [3]])


def main() -> None:
    random = np.random.default_rng(0)
    OUT.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(OUT, "none")
    add_each_kind(writer)
    for name in TYPES.split():
        ty = gguf.GGMLQuantizationType[name]
        block_len, block_bytes = gguf.GGML_QUANT_SIZES[ty]
        blocks = random.integers(0, 256, (20 * VALUES // block_len, block_bytes), dtype=np.uint8)
        if name == "MXFP4":
            blocks[:3, 0] = [0, 1, 2]  # the subnormal scales, and the first normal one
        if name == "NVFP4":
            blocks[0, :4] = [0, 1, 0x7F, 0xFF]  # zero, a subnormal scale, NaN, and NaN with the unused bit
        with np.errstate(all="ignore"):
            finite = np.isfinite(dequantize(blocks, ty)).all(axis=1)
        row = blocks[finite][: VALUES // block_len].reshape(1, -1)
        writer.add_tensor(name, row, raw_dtype=ty)
        writer.add_tensor(f"{name}.values", dequantize(row, ty))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
