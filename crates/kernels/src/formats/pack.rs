//! Turns rows of a file into a panel, as [`layout`](crate::layout) describes and each type's record directs.

use std::ops::Range;

use multiversion::multiversion;
use multiversion::target::target_cfg_f;
use widelane_quant::TensorType;

use super::{Recorded, is_float, panel_bytes};
use crate::layout::{CACHE_LINE, PANEL_ROWS};
use crate::{STREAMS, prefetch};

/// Rearranges the codes among the words of one block, for all rows, once they are interleaved. The files' own forms
/// put several blocks' codes in one byte, and take up to six instructions for a register of them.
pub type Recode = fn(&mut [Plane]);
/// One word of each row.
pub type Plane = [u32; PANEL_ROWS];

pub const EACH_BYTE: u32 = 0x0101_0101;
/// Four words.
const QUAD_BYTES: usize = 16;
/// The rows whose words are moved together.
const BAND_ROWS: usize = 8;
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
#[multiversion(targets("x86_64+avx2"))]
fn interleave<T: Recorded>(stride: usize, rows: &[u8], panel: &mut [u8]) {
    const HAS_AVX2: bool = target_cfg_f!(target_feature = "avx2");
    let block_bytes = const { T::RECORD.ty.block_bytes() };
    let blocks_in_step = if const { is_float(T::RECORD.ty) } { FLOATS_IN_STEP } else { 1 };
    let step_bytes = blocks_in_step * block_bytes;
    let mut next_panel = NextPanel::after(rows);
    for (step, out) in panel.chunks_exact_mut(blocks_in_step * PANEL_ROWS * block_bytes).enumerate() {
        let mut done = 0;
        if const { T::RECORD.words.end - T::RECORD.words.start >= QUAD_BYTES } {
            while done < PANEL_ROWS && (done + BAND_ROWS) * stride <= rows.len() {
                let block = |row: usize| &rows[(done + row) * stride + step * block_bytes..][..block_bytes];
                // SAFETY: `multiversion` calls a version that has AVX2 only on a host that has it.
                unsafe { scatter_band::<T, HAS_AVX2>(std::array::from_fn(block), done, out, &mut next_panel) };
                done += BAND_ROWS;
            }
        }
        for (row, bytes) in (done..PANEL_ROWS).zip(rows[done * stride..].chunks_exact(stride)) {
            next_panel.fetch(step_bytes);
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

/// Prefetches the rows that follow a panel's in the file. The hardware does not follow 32 short streams, so they are
/// asked for as [`STREAMS`] long ones.
struct NextPanel([*const u8; STREAMS]);

impl NextPanel {
    #[inline(always)]
    fn after(rows: &[u8]) -> Self {
        Self(std::array::from_fn(|stream| rows.as_ptr_range().end.wrapping_add(stream * rows.len() / STREAMS)))
    }

    /// Keeps pace with the reading of `bytes` more. The streams take turns.
    #[inline(always)]
    fn fetch(&mut self, bytes: usize) {
        let lines = bytes.div_ceil(CACHE_LINE);
        for _ in 0..lines {
            let [first, second, third, fourth] = self.0;
            prefetch(first);
            self.0 = [second, third, fourth, first.wrapping_add(bytes.div_ceil(lines))];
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

/// Scatters the whole `blocks` of a band, from `row` on. Their words move four at a time, which matters where experts
/// are packed at each use.
///
/// # Safety
/// With `AVX2`, the host must have it.
#[inline(always)]
unsafe fn scatter_band<T: Recorded, const AVX2: bool>(
    blocks: [&[u8]; BAND_ROWS],
    row: usize,
    out: &mut [u8],
    next_panel: &mut NextPanel,
) {
    let words = T::RECORD.words;
    let quads = words.len().div_ceil(QUAD_BYTES);
    for quad in 0..quads {
        next_panel.fetch((BAND_ROWS * const { T::RECORD.ty.block_bytes() }).div_ceil(quads));
        // The last four words overlap those before them, if their number is no multiple of four.
        let at = (words.start + quad * QUAD_BYTES).min(words.end - QUAD_BYTES);
        let of_rows = std::array::from_fn(|row| bytemuck::pod_read_unaligned(&blocks[row][at..][..QUAD_BYTES]));
        for (word, of_band) in transposed::<AVX2>(of_rows).iter().enumerate() {
            out[(at + 4 * word) * PANEL_ROWS + 4 * row..][..4 * BAND_ROWS].copy_from_slice(bytemuck::bytes_of(of_band));
        }
    }
    unroll!(index in [0 1 2 3 4 5 6 7] { scatter_others::<T>(blocks[index], row + index, out) });
}

/// Compilers make single moves of the plain form, so x86 has its shuffles written out.
///
/// # Safety
/// With `AVX2`, the host must have it.
#[inline(always)]
unsafe fn transposed<const AVX2: bool>(rows: [[u32; 4]; BAND_ROWS]) -> [[u32; BAND_ROWS]; 4] {
    #[cfg(target_arch = "x86_64")]
    if AVX2 {
        use std::arch::x86_64::*;
        // The shuffles keep within each half of a register, so rows that are four apart share one.
        let [a, b, c, d, e, f, g, h]: [__m128i; BAND_ROWS] = bytemuck::cast(rows);
        let (a, b) = (_mm256_set_m128i(e, a), _mm256_set_m128i(f, b));
        let (c, d) = (_mm256_set_m128i(g, c), _mm256_set_m128i(h, d));
        let (ab_low, cd_low) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
        let (ab_high, cd_high) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
        return bytemuck::cast([
            _mm256_unpacklo_epi64(ab_low, cd_low),
            _mm256_unpackhi_epi64(ab_low, cd_low),
            _mm256_unpacklo_epi64(ab_high, cd_high),
            _mm256_unpackhi_epi64(ab_high, cd_high),
        ]);
    }
    std::array::from_fn(|word| std::array::from_fn(|row| rows[row][word]))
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
    /// Otherwise half of the reads would straddle cache lines.
    #[repr(align(64))]
    struct Aligned<T>(T);
    let file = &Aligned(*planes.first_chunk::<PLANES>().expect("the type has these planes")).0;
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
