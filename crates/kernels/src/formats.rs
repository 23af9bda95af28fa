//! One unpacker for each quantised type, shared by all instruction sets.
//!
//! A weight is `factor * scale * (code - OFFSET) - min_factor * min`. Offsets below are byte offsets within the file's
//! block, as packing leaves it (see [`layout`](crate::layout)). `block` counts 32 values within a group of 256,
//! `quad` counts 4 values within a block, and `half` counts 16.

// The types are named as in GGUF.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

use super::lanes::Lanes;
use crate::layout::{
    BLOCK, FIVE_BIT_QUADS, GROUP_BLOCKS, IQ3_S_VALUES, IQ3_XXS_VALUES, PANEL_ROWS, SIX_BIT_QUADS, Splice,
};
use widelane_quant::TensorType;
use widelane_quant::{IQ4_VALUES, MXFP4_VALUES};

/// `L::COUNT` rows of a packed group, from `row` on.
#[derive(Clone, Copy)]
pub struct Rows<L> {
    pub lanes: L,
    pub group: *const u8,
    pub row: usize,
}

/// The methods need the group to be readable up to the offset that they are given.
impl<L: Lanes> Rows<L> {
    #[inline(always)]
    unsafe fn at(self, offset: usize, size: usize) -> *const u8 {
        self.group.add(offset * PANEL_ROWS + self.row * size)
    }

    #[inline(always)]
    unsafe fn word(self, offset: usize) -> L::Int {
        self.lanes.read(self.at(offset, 4))
    }

    #[inline(always)]
    unsafe fn f16(self, offset: usize) -> L::Float {
        self.lanes.read_f16(self.at(offset, 2))
    }

    /// Moves bit `from` of `word` to bit `to`, and keeps `mask << to`.
    #[inline(always)]
    fn moved(self, word: L::Int, from: usize, mask: u32, to: usize) -> L::Int {
        let lanes = self.lanes;
        // One of the two shifts is by zero, and vanishes where the arguments are constants.
        let shifted = lanes.shift_left(lanes.shift_right(word, from.saturating_sub(to)), to.saturating_sub(from));
        lanes.and(shifted, lanes.int((mask << to) as i32))
    }

    /// A field from each of the four bytes at `offset`.
    #[inline(always)]
    unsafe fn fields(self, offset: usize, from: usize, mask: u32, to: usize) -> L::Int {
        self.moved(self.word(offset), from, mask * 0x0101_0101, to)
    }

    /// The byte at `offset` as the lowest of each lane, in a type whose words start at multiples of 4. The read is not
    /// aligned, and goes up to three bytes past the word, so another field must follow it.
    #[inline(always)]
    unsafe fn byte(self, offset: usize) -> L::Int {
        self.lanes.read(self.at(offset / 4 * 4, 4).add(offset % 4))
    }

    /// A field from the one [`byte`](Self::byte) at `offset`.
    #[inline(always)]
    unsafe fn field(self, offset: usize, from: usize, mask: u32, to: usize) -> L::Int {
        self.moved(self.byte(offset), from, mask, to)
    }

    /// From 16 bytes that hold values 0 to 15 in their low nibbles and 16 to 31 in their high ones.
    #[inline(always)]
    unsafe fn split_nibbles(self, offset: usize, quad: usize) -> L::Int {
        self.fields(offset + quad % 4 * 4, quad / 4 * 4, 15, 0)
    }

    /// Four codes of `bits` each, from the words at `offset`.
    #[inline(always)]
    unsafe fn spliced(self, offset: usize, parts: Splice, bits: usize) -> L::Int {
        let mut codes = self.lanes.int(0);
        unroll!(part in [0 1 2] {
            if let Some(&(word, shift)) = parts.get(part) {
                codes = self.lanes.xor(codes, self.lanes.shift_right(self.word(offset + 4 * word), shift));
            }
        });
        self.moved(codes, 0, ((1 << bits) - 1) * 0x0101_0101, 0)
    }

    /// A 6-bit scale (`which` 0) or min (`which` 1) of Q4_K and Q5_K.
    #[inline(always)]
    unsafe fn six_bits(self, block: usize, which: usize) -> L::Int {
        if block < 4 {
            self.field(4 + 4 * which + block, 0, 63, 0)
        } else {
            self.lanes.or(self.field(8 + block, 4 * which, 15, 0), self.field(4 * which + block, 6, 3, 4))
        }
    }
}

/// A quantised type. The methods need `rows` to point at a group that holds `block`.
pub trait Format {
    /// The type whose blocks are in the panel.
    const STORED: TensorType;
    const OFFSET: i32 = 0;
    /// The largest magnitude of `code - OFFSET`.
    const LARGEST: i32;
    /// The codes, where the stored fields are indices.
    const TABLE: Option<[u8; 16]> = None;
    /// Whether each half of a block has its own scale and min.
    const HALVES: bool = false;
    const HAS_MINS: bool = false;

    /// Whether blocks have integer scales under one factor for the group, rather than a factor each.
    const TWO_LEVELS: bool = Self::STORED.block_len() > BLOCK;
    /// Whether the codes of several blocks lie in one byte, so that shifts depend on the block.
    const BLOCKS_SHARE_BYTES: bool = matches!(Self::STORED, TensorType::Q2_K | TensorType::Q3_K);
    const SCALES_IN_BLOCK: usize = if Self::HALVES { 2 } else { 1 };
    const MINS_IN_BLOCK: usize = if Self::HAS_MINS { Self::SCALES_IN_BLOCK } else { 0 };
    const FILE_BLOCK_BYTES: usize = Self::STORED.block_bytes();
    const GROUP_BYTES: usize = PANEL_ROWS * Self::FILE_BLOCK_BYTES * if Self::TWO_LEVELS { 1 } else { GROUP_BLOCKS };

    /// Four codes, or four indices into `TABLE`, in each lane.
    unsafe fn fields<L: Lanes>(rows: Rows<L>, block: usize, quad: usize) -> L::Int;

    #[inline(always)]
    unsafe fn codes<L: Lanes>(rows: Rows<L>, block: usize, quad: usize) -> L::Int {
        let fields = Self::fields(rows, block, quad);
        if const { Self::TABLE.is_some() } {
            rows.lanes.look_up(&Self::TABLE.unwrap_or_default(), fields)
        } else {
            fields
        }
    }

    #[inline(always)]
    unsafe fn factor<L: Lanes>(rows: Rows<L>, block: usize) -> L::Float {
        rows.f16(if Self::TWO_LEVELS { 0 } else { block * Self::FILE_BLOCK_BYTES })
    }

    /// Used with `TWO_LEVELS`.
    #[inline(always)]
    unsafe fn scale<L: Lanes>(rows: Rows<L>, _block: usize, _half: usize) -> L::Int {
        rows.lanes.int(1)
    }

    /// Used with `HAS_MINS`. With one level it is added, not subtracted, and has no factor.
    #[inline(always)]
    unsafe fn min<L: Lanes>(rows: Rows<L>, block: usize, _half: usize) -> L::Float {
        rows.f16(block * Self::FILE_BLOCK_BYTES + 2)
    }

    /// Used with `HAS_MINS` and `TWO_LEVELS`.
    #[inline(always)]
    unsafe fn min_factor<L: Lanes>(rows: Rows<L>) -> L::Float {
        rows.f16(2)
    }

    /// What a block's (or half's) integer sum is multiplied by, as a float.
    #[inline(always)]
    unsafe fn float_scale<L: Lanes>(rows: Rows<L>, block: usize, half: usize) -> L::Float {
        if Self::TWO_LEVELS { rows.lanes.convert(Self::scale(rows, block, half)) } else { Self::factor(rows, block) }
    }
}

const fn offset_table(values: [i8; 16], offset: i32) -> Option<[u8; 16]> {
    let mut table = [0; 16];
    let mut i = 0;
    while i < 16 {
        table[i] = (values[i] as i32 + offset) as u8;
        i += 1;
    }
    Some(table)
}

/// Declares a type from its constants and its methods' bodies.
macro_rules! unpacker {
    ($name:ident as $stored:ident { $($constant:ident: $ty:ty = $value:expr),* }
     $(fn $method:ident($rows:ident $(, $arg:ident)*) -> $out:ident $body:block)*) => {
        pub struct $name;
        impl Format for $name {
            const STORED: TensorType = TensorType::$stored;
            $(const $constant: $ty = $value;)*
            $(#[inline(always)] unsafe fn $method<L: Lanes>($rows: Rows<L> $(, $arg: usize)*) -> L::$out $body)*
        }
    };
}

unpacker! {
    Q4_0 as Q4_0 { OFFSET: i32 = 8, LARGEST: i32 = 8 }
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(block * 18 + 2, quad) }
}

unpacker! {
    Q4_1 as Q4_1 { LARGEST: i32 = 15, HAS_MINS: bool = true }
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(block * 20 + 4, quad) }
}

unpacker! {
    Q5_0 as Q5_0 { OFFSET: i32 = 16, LARGEST: i32 = 16 }
    fn fields(rows, block, quad) -> Int { rows.spliced(block * 22 + 2, FIVE_BIT_QUADS[quad], 5) }
}

unpacker! {
    Q5_1 as Q5_1 { LARGEST: i32 = 31, HAS_MINS: bool = true }
    fn fields(rows, block, quad) -> Int { rows.spliced(block * 24 + 4, FIVE_BIT_QUADS[quad], 5) }
}

unpacker! {
    Q8_0 as Q8_0 { OFFSET: i32 = 128, LARGEST: i32 = 128 }
    fn fields(rows, block, quad) -> Int {
        rows.lanes.xor(rows.word(block * 34 + 2 + quad * 4), rows.lanes.int(0x8080_8080_u32 as i32))
    }
}

unpacker! {
    IQ4_NL as IQ4_NL { OFFSET: i32 = 128, LARGEST: i32 = 127, TABLE: Option<[u8; 16]> = offset_table(IQ4_VALUES, 128) }
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(block * 18 + 2, quad) }
}

unpacker! {
    MXFP4 as MXFP4 { OFFSET: i32 = 16, LARGEST: i32 = 12, TABLE: Option<[u8; 16]> = offset_table(MXFP4_VALUES, 16) }
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(block * 17 + 1, quad) }
    fn factor(rows, block) -> Float {
        // The byte is a float's exponent field, so 0 (2^-127) reads as zero. The table's values are doubled.
        let exponent = rows.moved(rows.lanes.read_i8(rows.at(block * 17, 1)), 0, 255, 23);
        rows.lanes.mul(rows.lanes.with_bits(exponent), rows.lanes.float(0.5))
    }
}

unpacker! {
    Q2_K as Q2_K { LARGEST: i32 = 3, HALVES: bool = true, HAS_MINS: bool = true }
    fn fields(rows, block, quad) -> Int { rows.fields(16 + block / 4 * 32 + quad * 4, block % 4 * 2, 3, 0) }
    fn scale(rows, block, half) -> Int { rows.field(2 * block + half, 0, 15, 0) }
    fn min(rows, block, half) -> Float { rows.lanes.convert(rows.field(2 * block + half, 4, 15, 0)) }
    fn factor(rows, _block) -> Float { rows.f16(80) }
    fn min_factor(rows) -> Float { rows.f16(82) }
}

unpacker! {
    Q3_K as Q3_K { OFFSET: i32 = 4, LARGEST: i32 = 4, HALVES: bool = true }
    fn fields(rows, block, quad) -> Int {
        let low = rows.fields(32 + block / 4 * 32 + quad * 4, block % 4 * 2, 3, 0);
        rows.lanes.or(low, rows.fields(quad * 4, block, 1, 2))
    }
    fn scale(rows, block, half) -> Int {
        let i = 2 * block + half;
        let biased = rows.lanes.or(rows.field(96 + i % 8, i / 8 * 4, 15, 0), rows.field(104 + i % 4, i / 4 * 2, 3, 4));
        rows.lanes.add_int(biased, rows.lanes.int(-32))
    }
    fn factor(rows, _block) -> Float { rows.f16(108) }
}

unpacker! {
    Q4_K as Q4_K { LARGEST: i32 = 15, HAS_MINS: bool = true }
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(16 + block * 16, quad) }
    fn scale(rows, block, _half) -> Int { rows.six_bits(block, 0) }
    fn min(rows, block, _half) -> Float { rows.lanes.convert(rows.six_bits(block, 1)) }
}

unpacker! {
    Q5_K as Q5_K { LARGEST: i32 = 31, HAS_MINS: bool = true }
    fn fields(rows, block, quad) -> Int { rows.spliced(16 + block * 20, FIVE_BIT_QUADS[quad], 5) }
    fn scale(rows, block, _half) -> Int { rows.six_bits(block, 0) }
    fn min(rows, block, _half) -> Float { rows.lanes.convert(rows.six_bits(block, 1)) }
}

unpacker! {
    Q6_K as Q6_K { OFFSET: i32 = 32, LARGEST: i32 = 32, HALVES: bool = true }
    fn fields(rows, block, quad) -> Int { rows.spliced(block * 24 + quad / 4 * 12, SIX_BIT_QUADS[quad % 4], 6) }
    fn scale(rows, block, half) -> Int {
        rows.lanes.shift_right_signed(rows.lanes.shift_left(rows.byte(192 + 2 * block + half), 24), 24)
    }
    fn factor(rows, _block) -> Float { rows.f16(208) }
}

/// IQ4_XS, and the IQ3 types that packing has rewritten in its form, differ only in their tables.
macro_rules! table_unpacker {
    ($name:ident, $values:expr, offset $offset:literal, largest $largest:literal, factor $share:literal) => {
        unpacker! {
            $name as IQ4_XS {
                OFFSET: i32 = $offset, LARGEST: i32 = $largest, TABLE: Option<[u8; 16]> = offset_table($values, $offset)
            }
            fn fields(rows, block, quad) -> Int { rows.split_nibbles(8 + block * 16, quad) }
            fn scale(rows, block, _half) -> Int {
                let high = rows.moved(rows.lanes.read_u16(rows.at(2, 2)), 2 * block, 3, 4);
                let biased = rows.lanes.or(rows.moved(rows.word(4), 4 * block, 15, 0), high);
                rows.lanes.add_int(biased, rows.lanes.int(-32))
            }
            fn factor(rows, _block) -> Float { rows.lanes.mul(rows.f16(0), rows.lanes.float($share)) }
        }
    };
}

table_unpacker!(IQ4_XS, IQ4_VALUES, offset 128, largest 127, factor 1.0);
table_unpacker!(IQ3_S, IQ3_S_VALUES, offset 16, largest 15, factor 1.0);
table_unpacker!(IQ3_XXS, IQ3_XXS_VALUES, offset 128, largest 62, factor 0.25);
