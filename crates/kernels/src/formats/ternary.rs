//! The types whose weights are a float times -1, 0 or 1; or 2, where two bits leave room for it.

use super::pack::{Plane, field, move_bits, rewrite};
use super::{FloatField, Rows};
use crate::layout::GROUP_BLOCKS;
use crate::loops::lanes::Lanes;

/// From the two words at `offset`, each of which has four quads, the first in the lowest bits of its bytes.
///
/// # Safety
/// As for the methods of [`Rows`].
#[inline(always)]
unsafe fn two_bits<L: Lanes>(rows: Rows<L>, offset: usize, quad: usize) -> L::Int {
    rows.fields(offset + quad / 4 * 4, quad % 4 * 2, 3, 0)
}

record! {
    Q1_0 { recode: Some(recode_q1_0) }
    const OFFSET: i32 = 1;
    const LARGEST: i32 = 1;
    fn fields(rows, block, quad) -> Int { rows.fields(Self::start_of(block) + 2 + block % 4 * 4, quad, 1, 1) }
}

/// Gives each quad one bit of each byte.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_q1_0(planes: &mut [Plane]) {
    planes.iter_mut().for_each(|plane| move_bits(plane, |value| value % 4 * 8 + value / 4));
}

record! {
    Q2_0 { recode: Some(recode_q2_0) }
    const OFFSET: i32 = 1;
    const LARGEST: i32 = 2;
    fn fields(rows, block, quad) -> Int { two_bits(rows, Self::start_of(block) + 2 + block % 2 * 8, quad) }
}

/// The file has a quad in each byte.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_q2_0(planes: &mut [Plane]) {
    planes.iter_mut().for_each(|plane| move_bits(plane, |bit| bit / 2 % 4 * 8 + bit / 8 * 2 + bit % 2));
}

record! {
    TQ2_0 { words: 0..64, floats: &[FloatField::F16(64)], recode: Some(recode_tq2_0) }
    const OFFSET: i32 = 1;
    const LARGEST: i32 = 2;
    fn fields(rows, block, quad) -> Int { two_bits(rows, block * 8, quad) }
    fn factor(rows, _block) -> Float { rows.f16(64) }
}

/// The file has four blocks in each byte.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn recode_tq2_0(planes: &mut [Plane]) {
    rewrite::<{ 2 * GROUP_BLOCKS }, 2>(planes, |file, block| {
        let quad = |quad: usize| field(file(block / 4 * 8 + quad), block % 4 * 2, 3) << (quad % 4 * 2);
        [0, 4].map(|first| quad(first) | quad(first + 1) | quad(first + 2) | quad(first + 3))
    });
}

record! {
    TQ1_0 { words: 0..52, floats: &[FloatField::F16(52)] }
    const OFFSET: i32 = 1;
    const LARGEST: i32 = 1;
    fn fields(rows, block, quad) -> Int { two_bits(rows, block * 16, quad) }
    fn factor(rows, _block) -> Float { rows.expanded_factor() }
    expand(rows, out) {
        let lanes = rows.lanes;
        out.set_factor(rows.f16(52));
        // Four words hold five halves of blocks, a digit of each byte for each.
        for (offset, first_half, step) in [(0, 0, 2), (16, 1, 2), (32, 10, 1)] {
            let mut quads = [Digits::of(rows, offset); 4];
            unroll!(quad in [1 2 3] { quads[quad] = Digits::of(rows, offset + 4 * quad) });
            for half in (first_half..).step_by(step).take(5) {
                let mut codes = lanes.int(0);
                unroll!(quad in [0 1 2 3] { codes = lanes.or(codes, quads[quad].next(2 * quad)) });
                out.set_codes(half / 2, half % 2, codes);
            }
        }
        let (mut last, mut codes) = (Digits::of(rows, 48), lanes.int(0));
        unroll!(quad in [0 1 2 3] { codes = lanes.or(codes, last.next(2 * quad)) });
        out.set_codes(GROUP_BLOCKS - 1, 1, codes);
    }
}

/// The four bytes of a word, as fractions of 256. The even and the odd ones are held apart, with room to be tripled.
#[derive(Clone, Copy)]
struct Digits<L: Lanes> {
    rows: Rows<L>,
    fractions: [L::Int; 2],
}

impl<L: Lanes> Digits<L> {
    const EVEN_BYTES: u32 = 0x00ff_00ff;

    /// # Safety
    /// As for the methods of [`Rows`].
    #[inline(always)]
    unsafe fn of(rows: Rows<L>, offset: usize) -> Self {
        let word = rows.word(offset);
        Self { rows, fractions: [rows.moved(word, 0, Self::EVEN_BYTES, 0), rows.moved(word, 8, Self::EVEN_BYTES, 0)] }
    }

    /// Each byte's next ternary digit, at bit `to` of that byte.
    #[inline(always)]
    fn next(&mut self, to: usize) -> L::Int {
        let (rows, lanes) = (self.rows, self.rows.lanes);
        let mut digits = lanes.int(0);
        unroll!(odd in [0 1] {
            let tripled = lanes.add_int(self.fractions[odd], lanes.shift_left(self.fractions[odd], 1));
            self.fractions[odd] = rows.moved(tripled, 0, Self::EVEN_BYTES, 0);
            digits = lanes.or(digits, rows.moved(tripled, 8, 0x0003_0003, 8 * odd + to));
        });
        digits
    }
}
