//! Turns rows of a file into a panel, as [`layout`](crate::layout) describes and each type's record directs.

use std::ops::Range;

use widelane_quant::TensorType;

use super::{Recorded, is_float, panel_bytes};
use crate::layout::{CACHE_LINE, PANEL_ROWS};
use crate::prefetch;

/// Rearranges the codes among the words of one block, for all rows, once they are interleaved. The files' own forms
/// put several blocks' codes in one byte, and take up to six instructions for a register of them.
pub type Recode = fn(&mut [Plane]);
/// One word of each row.
pub type Plane = [u32; PANEL_ROWS];

pub const EACH_BYTE: u32 = 0x0101_0101;
/// Four words.
const QUAD_BYTES: usize = 16;
/// Floats are moved this many at a time, so that each row's cache line is used whole.
const FLOATS_IN_STEP: usize = 32;

/// Packs up to 32 whole `rows` into a `panel` that is aligned to 4 bytes. Missing rows become zeros.
pub fn pack_panel(ty: TensorType, depth: usize, rows: &[u8], panel: &mut [u8]) {
    assert_eq!(panel.len(), panel_bytes(ty, depth));
    let stride = ty.bytes_for(depth);
    if rows.len() < PANEL_ROWS * stride {
        panel.fill(0);
    }
    macro_rules! by_type {
        ($([$($name:ident)*])*) => {
            match ty {
                $($(TensorType::$name => interleave::<super::$name>(stride, rows, panel),)*)*
                _ => unreachable!("{ty} has no matrix kernel"),
            }
        };
    }
    with_matrix_types!(by_type!())
}

/// Compiled for each type, so that the copies have constant sizes and offsets.
fn interleave<T: Recorded>(stride: usize, rows: &[u8], panel: &mut [u8]) {
    let block_bytes = const { T::RECORD.ty.block_bytes() };
    let blocks_in_step = if const { is_float(T::RECORD.ty) } { FLOATS_IN_STEP } else { 1 };
    let step_bytes = blocks_in_step * block_bytes;
    // The hardware does not follow 32 short streams, so the next panel's rows are asked for in file order.
    let mut ahead = rows.as_ptr().wrapping_add(rows.len());
    for (step, out) in panel.chunks_exact_mut(blocks_in_step * PANEL_ROWS * block_bytes).enumerate() {
        let mut fetch_for = |rows: usize| {
            for line in 0..(rows * step_bytes).div_ceil(CACHE_LINE) {
                prefetch(ahead.wrapping_add(line * CACHE_LINE));
            }
            ahead = ahead.wrapping_add(rows * step_bytes);
        };
        let mut done = 0;
        if const { T::RECORD.words.end - T::RECORD.words.start >= QUAD_BYTES } {
            for four in rows.chunks_exact(4 * stride).take(PANEL_ROWS / 4) {
                fetch_for(4);
                let blocks = std::array::from_fn(|row| &four[row * stride + step * block_bytes..][..block_bytes]);
                scatter_four::<T>(blocks, done, out);
                done += 4;
            }
        }
        for (row, bytes) in (done..PANEL_ROWS).zip(rows[done * stride..].chunks_exact(stride)) {
            fetch_for(1);
            let blocks = bytes[step * step_bytes..][..step_bytes].chunks_exact(block_bytes);
            for (block, out) in blocks.zip(out.chunks_exact_mut(PANEL_ROWS * block_bytes)) {
                scatter_others::<T>(block, row, out);
                scatter(block, T::RECORD.words, 4, row, out);
            }
        }
        if let Some(recode) = T::RECORD.recode {
            let words = T::RECORD.words;
            recode(bytemuck::cast_slice_mut(&mut out[words.start * PANEL_ROWS..words.end * PANEL_ROWS]));
        }
    }
}

/// Writes each of the `fields` of one row's stored `block`, which have `size` bytes, beside the same field of the other rows.
#[inline(always)]
fn scatter(block: &[u8], fields: Range<usize>, size: usize, row: usize, out: &mut [u8]) {
    let lines = out[fields.start * PANEL_ROWS..fields.end * PANEL_ROWS].chunks_exact_mut(size * PANEL_ROWS);
    for (line, field) in lines.zip(block[fields].chunks_exact(size)) {
        line[row * size..][..size].copy_from_slice(field);
    }
}

/// [`scatter`] for the fields before and after the words.
#[inline(always)]
fn scatter_others<T: Recorded>(block: &[u8], row: usize, out: &mut [u8]) {
    let (words, size) = (T::RECORD.words, T::RECORD.other_field_bytes);
    scatter(block, 0..words.start, size, row, out);
    scatter(block, words.end..const { T::RECORD.ty.block_bytes() }, size, row, out);
}

/// Scatters the whole `blocks` of four rows, from `row` on. Their words move four at a time, which matters where experts
/// are packed at each use.
#[inline(always)]
fn scatter_four<T: Recorded>(blocks: [&[u8]; 4], row: usize, out: &mut [u8]) {
    let words = T::RECORD.words;
    for at in words.clone().step_by(QUAD_BYTES) {
        // The last four words overlap those before them, if their number is no multiple of four.
        let at = at.min(words.end - QUAD_BYTES);
        let quads = std::array::from_fn(|row| bytemuck::pod_read_unaligned(&blocks[row][at..][..QUAD_BYTES]));
        for (word, quad) in transposed(quads).iter().enumerate() {
            out[(at + 4 * word) * PANEL_ROWS + 4 * row..][..QUAD_BYTES].copy_from_slice(bytemuck::bytes_of(quad));
        }
    }
    unroll!(index in [0 1 2 3] { scatter_others::<T>(blocks[index], row + index, out) });
}

/// Compilers make single moves of the plain form, so x86 has its shuffles written out.
#[inline(always)]
fn transposed(rows: [[u32; 4]; 4]) -> [[u32; 4]; 4] {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::*;
            let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(rows);
            // SAFETY: SSE2 is part of x86-64.
            bytemuck::cast(unsafe {
                let (low, high) = ([_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d)], [_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)]);
                [low, high].map(|[ab, cd]| [_mm_unpacklo_epi64(ab, cd), _mm_unpackhi_epi64(ab, cd)])
            })
        }
        _ => std::array::from_fn(|word| std::array::from_fn(|row| rows[row][word])),
    }
}

/// The bits under `mask`, from `shift` up, of each byte of `word`.
#[inline(always)]
pub fn field(word: u32, shift: usize, mask: u32) -> u32 {
    word >> shift & (mask * EACH_BYTE)
}

/// Replaces the first `PLANES`, in runs of `WORDS`, by what `run` makes of a row's old words and the run's number.
#[inline(always)]
pub fn rewrite<const PLANES: usize, const WORDS: usize>(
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

/// Moves the bits of each row's word in `plane`: bit `from` goes to bit `to(from)`.
#[inline(always)]
pub fn move_bits(plane: &mut Plane, to: impl Fn(usize) -> usize) {
    let old = std::mem::take(plane);
    for from in 0..32 {
        plane.iter_mut().zip(&old).for_each(|(word, old)| *word |= (old >> from & 1) << to(from));
    }
}
