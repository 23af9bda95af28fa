//! The types whose nibbles index a table of 16 integers.

use widelane_quant::{IQ4_VALUES, MXFP4_VALUES};

use super::format::offset_table;
use super::pack::Plane;
use super::{FloatField, Rows};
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

record! {
    NVFP4 { words: 0..36, floats: &[], recode: Some(clear_nan_scales) }
    const OFFSET: i32 = 16;
    const LARGEST: i32 = 12;
    const TABLE: Option<[u8; 16]> = offset_table(MXFP4_VALUES, Self::OFFSET);
    const HALVES: bool = true;
    fn fields(rows, block, quad) -> Int {
        rows.fields(Self::start_of(block) + 4 + block % 2 * 16 + quad / 4 * 8 + quad % 2 * 4, quad % 4 / 2 * 4, 15, 0)
    }
    fn float_scale(rows, block, half) -> Float {
        // The table's values are doubled, so these are half of what an E4M3 stands for.
        let (lanes, bits) = (rows.lanes, rows.field(Self::start_of(block) + block % 2 * 2 + half, 0, 127, 0));
        let normal = lanes.with_bits(lanes.add_int(lanes.shift_left(bits, 20), lanes.int((127 - 8) << 23)));
        let steps = lanes.convert(bits);
        lanes.if_less(steps, lanes.float(8.0), lanes.mul(steps, lanes.float(1.0 / 1024.0)), normal)
    }
}

fn clear_nan_scales(planes: &mut [Plane]) {
    bytemuck::bytes_of_mut(&mut planes[0]).iter_mut().filter(|scale| **scale == 0x7f).for_each(|scale| *scale = 0);
}
