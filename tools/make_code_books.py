"""Print crates/quant/src/code_books.rs: the code books of the IQ types, which are constants of the GGUF format.

    python tools/make_code_books.py > crates/quant/src/code_books.rs

Needs the `gguf` package.
"""

from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS

PER_LINE = 14
HEAD = """//! The code books of the IQ types, written by tools/make_code_books.py.
//!
//! An entry is 16 bits, with a number for each of its values, the first value's lowest. The number is an index into
//! the type's levels. IQ1 and IQ2 have eight values of two bits, and IQ3 has four values of four bits."""


def main() -> None:
    print(HEAD)
    for quant in (IQ1_S, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S):
        quant.init_grid()  # type: ignore[no-untyped-call]
        assert quant.grid is not None
        levels, name, length = list(quant.grid_map), quant.qtype.name, quant.grid_shape[1]
        entries = [
            sum(levels.index(value) << (16 // length * place) for place, value in enumerate(entry))
            for entry in quant.grid.reshape(-1, length)
        ]
        print(f"\npub const {name}_LEVELS: [i8; {len(levels)}] = {levels};")
        print(f"pub static {name}_BOOK: [u16; {len(entries)}] = [")
        for start in range(0, len(entries), PER_LINE):
            print("   ", *(f"0x{entry:04x}," for entry in entries[start : start + PER_LINE]))
        print("];")


if __name__ == "__main__":
    main()
