//! The K-quants: 256 values under an f16 factor, with a small integer scale for each 16 or 32.

use super::FloatField::F16;
use super::pack::{Plane, field, rewrite};
use super::splice::{FIVE_BIT_QUADS, SIX_BIT_QUADS, splice_five_bits, splice_six_bits};
use super::{Blocks, Rows};
use crate::layout::{GROUP_BLOCKS, PANEL_ROWS};
use crate::loops::lanes::Lanes;

record! {
    Q2_K { words: 0..80, floats: &[F16(80), F16(82)] }
    const LARGEST: i32 = 3;
    const TWO_LEVELS: bool = true;
    const HALVES: bool = true;
    const HAS_MINS: bool = true;
    const BLOCKS: Blocks = Blocks::ShareBytes;
    fn fields(rows, block, quad) -> Int { rows.fields(16 + block / 4 * 32 + quad * 4, block % 4 * 2, 3, 0) }
    fn scale(rows, block, half) -> Int { rows.field(2 * block + half, 0, 15, 0) }
    fn min(rows, block, half) -> Float { rows.lanes.convert(rows.field(2 * block + half, 4, 15, 0)) }
    fn factor(rows, _block) -> Float { rows.f16(80) }
    fn min_factor(rows) -> Float { rows.f16(82) }
}

record! {
    Q3_K { words: 0..108, floats: &[F16(108)] }
    const OFFSET: i32 = 4;
    const LARGEST: i32 = 4;
    const TWO_LEVELS: bool = true;
    const HALVES: bool = true;
    const BLOCKS: Blocks = Blocks::ShareBytes;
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

/// The planes of Q4_K's and Q5_K's scales, which come before the codes and stay as they are.
const SCALE_PLANES: usize = 3;

/// A 6-bit scale (`which` 0) or min (`which` 1) of Q4_K and Q5_K. The last four blocks' are in two pieces.
///
/// # Safety
/// As for the methods of [`Format`](super::Format).
#[inline(always)]
unsafe fn six_bits<L: Lanes>(rows: Rows<L>, block: usize, which: usize) -> L::Int {
    if block < 4 {
        rows.field(4 + 4 * which + block, 0, 63, 0)
    } else {
        rows.lanes.or(rows.field(8 + block, 4 * which, 15, 0), rows.field(4 * which + block, 6, 3, 4))
    }
}

record! {
    Q4_K { words: 4..144, floats: &[F16(0), F16(2)], recode: Some(recode_q4_k) }
    const LARGEST: i32 = 15;
    const TWO_LEVELS: bool = true;
    const HAS_MINS: bool = true;
    const BLOCKS: Blocks = Blocks::TwoKinds;
    fn fields(rows, block, quad) -> Int { rows.split_nibbles(16 + block * 16, quad) }
    fn scale(rows, block, _half) -> Int { six_bits(rows, block, 0) }
    fn min(rows, block, _half) -> Float { rows.lanes.convert(six_bits(rows, block, 1)) }
}

/// Gives each block's codes the form of Q4_0's.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_q4_k(planes: &mut [Plane]) {
    // Two blocks share eight words, which fit in registers, so no copy of the planes is needed.
    for pair in planes[SCALE_PLANES..].as_chunks_mut::<8>().0 {
        for row in 0..PANEL_ROWS {
            let file: [u32; 8] = std::array::from_fn(|word| pair[word][row]);
            for (index, plane) in pair.iter_mut().enumerate() {
                let quad = |quad: usize| field(file[quad], index / 4 * 4, 15);
                plane[row] = quad(index % 4) | quad(index % 4 + 4) << 4;
            }
        }
    }
}

record! {
    Q5_K { words: 4..176, floats: &[F16(0), F16(2)], recode: Some(recode_q5_k) }
    const LARGEST: i32 = 31;
    const TWO_LEVELS: bool = true;
    const HAS_MINS: bool = true;
    const BLOCKS: Blocks = Blocks::TwoKinds;
    fn fields(rows, block, quad) -> Int { rows.spliced(16 + block * 20, FIVE_BIT_QUADS[quad], 5) }
    fn scale(rows, block, _half) -> Int { six_bits(rows, block, 0) }
    fn min(rows, block, _half) -> Float { rows.lanes.convert(six_bits(rows, block, 1)) }
}

/// Splices each block's codes into five words of its own.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_q5_k(planes: &mut [Plane]) {
    rewrite::<{ 5 * GROUP_BLOCKS }, 5>(&mut planes[SCALE_PLANES..], |file, block| {
        let low = |quad: usize| field(file(8 + block / 2 * 8 + quad), block % 2 * 4, 15);
        let quad = |quad: usize| low(quad) | field(file(quad), block, 1) << 4;
        splice_five_bits(std::array::from_fn(quad))
    });
}

record! {
    Q6_K { words: 0..208, floats: &[F16(208)], recode: Some(recode_q6_k) }
    const OFFSET: i32 = 32;
    const LARGEST: i32 = 32;
    const TWO_LEVELS: bool = true;
    const HALVES: bool = true;
    fn fields(rows, block, quad) -> Int { rows.spliced(block * 24 + quad / 4 * 12, SIX_BIT_QUADS[quad % 4], 6) }
    fn scale(rows, block, half) -> Int {
        rows.lanes.shift_right_signed(rows.lanes.shift_left(rows.byte(192 + 2 * block + half), 24), 24)
    }
    fn factor(rows, _block) -> Float { rows.f16(208) }
}

/// Splices each half's codes into three words of its own.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_q6_k(planes: &mut [Plane]) {
    rewrite::<{ 6 * GROUP_BLOCKS }, 3>(planes, |file, half| {
        let (block, first) = (half / 2, half % 2 * 4);
        let low = |quad: usize| field(file(block / 4 * 16 + block % 2 * 8 + quad), block % 4 / 2 * 4, 15);
        let high = |quad: usize| field(file(32 + block / 4 * 8 + quad), block % 4 * 2, 3);
        let quad = |quad: usize| low(first + quad) | high(first + quad) << 4;
        splice_six_bits(std::array::from_fn(quad))
    });
}
