"""Quantise a model to each tensor type with llama.cpp, and compare its logits with those of the same weights in f32.

    python3 tools/check_types.py LLAMA_QUANTIZE MODEL.gguf IDS.json [--widelane BINARY]

MODEL's rows should be multiples of 256, or llama.cpp substitutes other types. The f32 twin is dequantised by the `gguf`
package, so what is measured is widelane's unpacking and its rounding of activations, not the quantiser's loss.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare_logits import compare
from make_quant_fixtures import dequantize

TYPES = "Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4 Q3_K IQ3_S IQ3_XXS Q2_K BF16".split()
TYPES += "IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 Q2_0 Q1_0 NVFP4".split()
LIMIT = 0.03
gguf = importlib.import_module("gguf")


def write_f32_twin(source: Path, out: Path) -> set[str]:
    """Returns the types of the source's matrices."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for field in reader.fields.values():
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            writer.add_key_value(field.name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, dequantize(tensor.data, tensor.tensor_type).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {tensor.tensor_type.name for tensor in reader.tensors if len(tensor.shape) > 1}


def write_flat_importance(model: Path, out: Path) -> None:
    """llama.cpp makes the smallest types only with an importance matrix; this one weighs all columns alike."""
    matrices = [tensor for tensor in gguf.GGUFReader(model).tensors if len(tensor.shape) == 2]
    with out.open("wb") as file:
        file.write(np.int32(len(matrices)).tobytes())
        for tensor in matrices:
            file.write(np.int32(len(tensor.name)).tobytes() + tensor.name.encode())
            file.write(
                np.array([1, tensor.shape[0]], np.int32).tobytes() + np.ones(tensor.shape[0], np.float32).tobytes()
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama_quantize", "model", "ids"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--widelane", default="target/release/widelane")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as name:
        quantised, twin, importance, rows = (
            Path(name) / file for file in ("q.gguf", "f32.gguf", "flat.dat", "rows.npy")
        )
        write_flat_importance(args.model, importance)
        for kind in TYPES:
            flags = ["--imatrix", str(importance), "--tensor-type", f"weight={kind.lower()}"]
            flags += ["--token-embedding-type", kind.lower(), "--output-tensor-type", kind.lower()]
            subprocess.run(
                [args.llama_quantize, *flags, args.model, quantised, "Q8_0"], check=True, capture_output=True
            )
            kinds = write_f32_twin(quantised, twin)
            logits = []
            for model in (twin, quantised):
                subprocess.check_output([args.widelane, "logits", "-m", model, "--ids", args.ids, "-o", rows])
                logits.append(np.load(rows))
            error = compare(*logits)["relative_error"]
            print(f"{kind:8} relative error {error:.4f}; matrices are {', '.join(sorted(kinds))}")
            failed |= error > LIMIT or kinds != {kind}
    sys.exit(failed)


if __name__ == "__main__":
    main()
