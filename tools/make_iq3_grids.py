"""Print crates/quant/src/iq3_grids.rs: the code books of IQ3_XXS and IQ3_S, which are constants of the GGUF format.

    python tools/make_iq3_grids.py > crates/quant/src/iq3_grids.rs

Needs the `gguf` package.
"""

from gguf.quants import IQ3_S, IQ3_XXS

PER_LINE = 8


def main() -> None:
    print(
        "//! The IQ3 code books, written by tools/make_iq3_grids.py. Each entry is four magnitudes, lowest byte first."
    )
    for quant in (IQ3_XXS, IQ3_S):
        quant.init_grid()  # type: ignore[no-untyped-call]
        assert quant.grid is not None
        words = [int.from_bytes(bytes(map(int, entry)), "little") for entry in quant.grid.reshape(-1, 4)]
        print(f"\npub(super) static {quant.qtype.name}_GRID: [u32; {len(words)}] = [")
        for start in range(0, len(words), PER_LINE):
            print("   ", *(f"0x{word:08x}," for word in words[start : start + PER_LINE]))
        print("];")


if __name__ == "__main__":
    main()
