//! The types whose nibbles index a table of 16 integers, and the IQ3 types, which packing rewrites in that form.

use widelane_quant::{IQ4_VALUES, MXFP4_VALUES, TensorType, iq3_integers};

use super::format::offset_table;
use super::{FloatField, Rows};
use crate::layout::BLOCK;
use crate::loops::lanes::Lanes;

record! {
    IQ4_NL {}
    const OFFSET: i32 = 128;
    const LARGEST: i32 = 127;
    const TABLE: Option<[u8; 16]> = offset_table(IQ4_VALUES, Self::OFFSET);
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(Self::start_of(block) + 2, quad) }
}

record! {
    MXFP4 { words: 1..17, other_field_bytes: 1, floats: &[FloatField::Exponent(0)] }
    const OFFSET: i32 = 16;
    const LARGEST: i32 = 12;
    const TABLE: Option<[u8; 16]> = offset_table(MXFP4_VALUES, Self::OFFSET);
    const SHORT_SCALES: bool = false;
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(Self::start_of(block) + 1, quad) }
    fn factor(rows, block) -> Float {
        // The byte is a float's exponent field, so 0 (2^-127) reads as zero. The table's values are doubled.
        let exponent = rows.moved(rows.lanes.read_i8(rows.at(Self::start_of(block), 1)), 0, 255, 23);
        rows.lanes.mul(rows.lanes.with_bits(exponent), rows.lanes.float(0.5))
    }
}

record! {
    IQ4_XS { words: 4..136 }
    const OFFSET: i32 = 128;
    const LARGEST: i32 = 127;
    const TABLE: Option<[u8; 16]> = offset_table(IQ4_VALUES, Self::OFFSET);
    const TWO_LEVELS: bool = true;
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(8 + block * 16, quad) }
    fn scale(rows, block, _half) -> Int {
        let high = rows.moved(rows.lanes.read_u16(rows.at(2, 2)), 2 * block, 3, 4);
        let biased = rows.lanes.or(rows.moved(rows.word(4), 4 * block, 15, 0), high);
        rows.lanes.add_int(biased, rows.lanes.int(-32))
    }
}

/// The 16 integers that each IQ3 code book is made of, with their signs.
const IQ3_S_VALUES: [i8; 16] = [-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15];
const IQ3_XXS_VALUES: [i8; 16] = [-62, -52, -44, -36, -28, -20, -12, -4, 4, 12, 20, 28, 36, 44, 52, 62];
const WIDENED: &str = "widened to 4.25 bits, so as slow and as large as IQ4_XS";

record! {
    IQ3_S {
        stored: TensorType::IQ4_XS,
        words: IQ4_XS::RECORD.words,
        widen: Some(|block, out| widen_iq3(TensorType::IQ3_S, &IQ3_S_VALUES, block, out)),
        note: WIDENED,
    }
    const OFFSET: i32 = 16;
    const LARGEST: i32 = 15;
    const TABLE: Option<[u8; 16]> = offset_table(IQ3_S_VALUES, Self::OFFSET);
    const TWO_LEVELS: bool = true;
    fn fields(rows, block, quad) -> Int { IQ4_XS::fields(rows, block, quad) }
    fn scale(rows, block, half) -> Int { IQ4_XS::scale(rows, block, half) }
}

record! {
    IQ3_XXS {
        stored: TensorType::IQ4_XS,
        words: IQ4_XS::RECORD.words,
        widen: Some(|block, out| widen_iq3(TensorType::IQ3_XXS, &IQ3_XXS_VALUES, block, out)),
        note: WIDENED,
    }
    const OFFSET: i32 = 128;
    const LARGEST: i32 = 62;
    const TABLE: Option<[u8; 16]> = offset_table(IQ3_XXS_VALUES, Self::OFFSET);
    const TWO_LEVELS: bool = true;
    fn fields(rows, block, quad) -> Int { IQ4_XS::fields(rows, block, quad) }
    fn scale(rows, block, half) -> Int { IQ4_XS::scale(rows, block, half) }
    fn factor(rows, _block) -> Float { rows.lanes.mul(rows.f16(0), rows.lanes.float(0.25)) }
}

/// Writes an IQ4_XS block whose nibbles index `table`, with the file's own f16 factor. Code books do not suit SIMD
/// lanes, and nothing is lost.
#[inline(always)]
fn widen_iq3(ty: TensorType, table: &[i8; 16], block: &[u8], out: &mut [u8]) {
    let nibble = |value: i8| table.iter().filter(|&&entry| entry < value).count() as u8;
    let integers = iq3_integers(ty, block);
    let out: &mut [u8; TensorType::IQ4_XS.block_bytes()] = out.try_into().expect("the record stores IQ4_XS");
    out[..2].copy_from_slice(&block[..2]);
    for (index, (values, scale)) in integers.values.chunks_exact(BLOCK).zip(integers.scales).enumerate() {
        let biased = scale + 32;
        out[2 + index / 4] |= (biased >> 4) << (index % 4 * 2);
        out[4 + index / 2] |= (biased & 15) << (index % 2 * 4);
        for i in 0..16 {
            out[8 + index * 16 + i] = nibble(values[i]) | nibble(values[i + 16]) << 4;
        }
    }
}
