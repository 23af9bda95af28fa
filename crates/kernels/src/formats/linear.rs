//! The types that have a float scale, and perhaps a float min, for each 32 evenly spaced codes.

use super::FloatField::F16;
use super::Rows;
use super::pack::{EACH_BYTE, Plane, field, rewrite};
use super::splice::{FIVE_BIT_QUADS, splice_five_bits};
use crate::loops::lanes::Lanes;

record! {
    Q4_0 {}
    const OFFSET: i32 = 8;
    const LARGEST: i32 = 8;
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(Self::start_of(block) + 2, quad) }
}

record! {
    Q4_1 { words: 4..20, floats: &[F16(0), F16(2)] }
    const LARGEST: i32 = 15;
    const HAS_MINS: bool = true;
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(Self::start_of(block) + 4, quad) }
}

record! {
    Q5_0 { recode: Some(recode_five_bits) }
    const OFFSET: i32 = 16;
    const LARGEST: i32 = 16;
    fn fields(rows, block, quad) -> Int { rows.spliced(Self::start_of(block) + 2, FIVE_BIT_QUADS[quad], 5) }
}

record! {
    Q5_1 { words: 4..24, floats: &[F16(0), F16(2)], recode: Some(recode_five_bits) }
    const LARGEST: i32 = 31;
    const HAS_MINS: bool = true;
    fn fields(rows, block, quad) -> Int { rows.spliced(Self::start_of(block) + 4, FIVE_BIT_QUADS[quad], 5) }
}

/// Splices a word of fifth bits and four words of nibbles.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_five_bits(planes: &mut [Plane]) {
    rewrite::<5, 5>(planes, |file, _| {
        // Bit 4q + b of the first word is the fifth bit of byte b of quad q. The product moves bit b to bit 8b + 4.
        let fifth = |quad: usize| ((file(0) >> (4 * quad) & 15).wrapping_mul(0x0204_0810)) & (16 * EACH_BYTE);
        let quad = |quad: usize| field(file(1 + quad % 4), quad / 4 * 4, 15) | fifth(quad);
        splice_five_bits(std::array::from_fn(quad))
    });
}

record! {
    Q8_0 {}
    const OFFSET: i32 = 128;
    const LARGEST: i32 = 128;
    fn fields(rows, block, quad) -> Int {
        rows.lanes.xor(rows.word(Self::start_of(block) + 2 + quad * 4), rows.lanes.int(0x8080_8080_u32 as i32))
    }
}
