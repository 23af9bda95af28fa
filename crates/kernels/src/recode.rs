//! Rearranges the codes within an interleaved block, into the forms that [`layout`](super::layout) describes.
//!
//! The files' own forms put several blocks' codes in one byte, and take up to six instructions for a register of them.

use super::layout::{FIVE_BIT_QUADS, GROUP_BLOCKS, PANEL_ROWS, SIX_BIT_QUADS, Splice, word_bytes};
use widelane_quant::TensorType::{self, *};

/// One word of each row.
type Plane = [u32; PANEL_ROWS];

const EACH_BYTE: u32 = 0x0101_0101;
/// The planes of Q4_K's and Q5_K's scales, which come before the codes and stay as they are.
const SCALE_PLANES: usize = 3;

/// Spare bits to set: the quad, which of its parts has them, and where they land in its codes. In this order, no step
/// disturbs an earlier one.
type Step = (usize, usize, u32);
const FIVE_BIT_STEPS: [Step; 7] =
    [(5, 1, 0x03), (6, 1, 0x03), (7, 1, 0x01), (7, 2, 0x02), (5, 0, 0x1c), (6, 0, 0x1c), (7, 0, 0x1c)];
const SIX_BIT_STEPS: [Step; 3] = [(3, 0, 0x30), (3, 1, 0x0c), (3, 2, 0x03)];

/// `block` holds one of the file's blocks for each row, interleaved.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn recode(ty: TensorType, block: &mut [u8]) {
    let words = word_bytes(ty);
    let planes: &mut [Plane] = bytemuck::cast_slice_mut(&mut block[words.start * PANEL_ROWS..words.end * PANEL_ROWS]);
    match ty {
        Q5_0 | Q5_1 => rewrite::<5, 5>(planes, |file, _| {
            // Bit 4q + b of the first word is the fifth bit of byte b of quad q. The product moves bit b to bit 8b + 4.
            let fifth = |quad: usize| ((file(0) >> (4 * quad) & 15).wrapping_mul(0x0204_0810)) & (16 * EACH_BYTE);
            let quad = |quad: usize| field(file(1 + quad % 4), quad / 4 * 4, 15) | fifth(quad);
            splice(std::array::from_fn(quad), &FIVE_BIT_QUADS, &FIVE_BIT_STEPS)
        }),
        Q4_K => rewrite::<{ 4 * GROUP_BLOCKS }, 4>(&mut planes[SCALE_PLANES..], |file, block| {
            let quad = |quad: usize| field(file(block / 2 * 8 + quad), block % 2 * 4, 15);
            std::array::from_fn(|word| quad(word) | quad(word + 4) << 4)
        }),
        Q5_K => rewrite::<{ 5 * GROUP_BLOCKS }, 5>(&mut planes[SCALE_PLANES..], |file, block| {
            let low = |quad: usize| field(file(8 + block / 2 * 8 + quad), block % 2 * 4, 15);
            let quad = |quad: usize| low(quad) | field(file(quad), block, 1) << 4;
            splice(std::array::from_fn(quad), &FIVE_BIT_QUADS, &FIVE_BIT_STEPS)
        }),
        Q6_K => rewrite::<{ 6 * GROUP_BLOCKS }, 3>(planes, |file, half| {
            let (block, first) = (half / 2, half % 2 * 4);
            let low = |quad: usize| field(file(block / 4 * 16 + block % 2 * 8 + quad), block % 4 / 2 * 4, 15);
            let high = |quad: usize| field(file(32 + block / 4 * 8 + quad), block % 4 * 2, 3);
            let quad = |quad: usize| low(first + quad) | high(first + quad) << 4;
            splice(std::array::from_fn(quad), &SIX_BIT_QUADS, &SIX_BIT_STEPS)
        }),
        _ => unreachable!("{ty} keeps the file's form"),
    }
}

#[inline(always)]
fn field(word: u32, shift: usize, mask: u32) -> u32 {
    word >> shift & (mask * EACH_BYTE)
}

/// Replaces the first `PLANES`, in runs of `WORDS`, by what `run` makes of a row's old words and the run's number.
#[inline(always)]
fn rewrite<const PLANES: usize, const WORDS: usize>(
    planes: &mut [Plane],
    run: impl Fn(&dyn Fn(usize) -> u32, usize) -> [u32; WORDS],
) {
    let file: [Plane; PLANES] = *planes.first_chunk().expect("the type has these planes");
    for (index, out) in planes[..PLANES].as_chunks_mut::<WORDS>().0.iter_mut().enumerate() {
        for row in 0..PANEL_ROWS {
            for (plane, word) in out.iter_mut().zip(run(&|word| file[word][row], index)) {
                plane[row] = word;
            }
        }
    }
}

/// The words from which `layout` gives back `quads`.
#[inline(always)]
fn splice<const QUADS: usize, const WORDS: usize>(
    quads: [u32; QUADS],
    layout: &[Splice; QUADS],
    steps: &[Step],
) -> [u32; WORDS] {
    let mut words: [u32; WORDS] = std::array::from_fn(|word| quads[word]);
    for &(quad, part, bits) in steps {
        let wrong = layout[quad].iter().fold(quads[quad], |wrong, &(word, shift)| wrong ^ words[word] >> shift);
        let (word, shift) = layout[quad][part];
        words[word] ^= field(wrong, 0, bits) << shift;
    }
    words
}
