//! Attention over one block of 64 positions, and the merge of blocks.
//!
//! A block's result depends on nothing outside the block, and results are merged in the order of their positions. So
//! blocks can be shared among threads, and queries among batches, with no effect on the bits.

use std::ops::Range;

use super::ahead::{Ahead, Prefetching, STREAMS};
use super::float_matmul::{Product, UNROLLED};
use super::lanes::{Lanes, PARTIAL_SUMS, fold_partial_sums};
use super::math::{exp_below_ceiling, exps_below_ceiling};
use crate::Isa;
use crate::formats::{Element, F16, F32, I8};
use crate::layout::{HeadLayout, KV_BLOCK, KvType, PANEL_ROWS};

/// The most query rows that meet a block at once.
pub const TILE_ROWS: usize = 48;

/// The longest key that a latent cache may have.
pub const LONGEST_LATENT: usize = 1024;
/// The positions of a latent cache that are widened to f32 at a time: a whole tile of the product, within L1.
const WIDENED_POSITIONS: usize = 8;

/// A tile's scores, which become its weights.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Scores([[f32; KV_BLOCK]; TILE_ROWS]);

/// Query rows that share a KV head, and one block of that head.
pub struct BlockJob<'a> {
    pub layout: HeadLayout,
    /// The head's block, as `layout` describes it.
    pub block: &'a [u8],
    /// The blocks that will be read next, in order; only prefetched.
    pub next_blocks: [*const u8; STREAMS],
    /// `layout.size` values for each row, already scaled. For a latent cache they are one panel, in which the rows are
    /// those from `first_row` on.
    pub queries: &'a [f32],
    pub first_row: usize,
    /// For each row, the keys of this block that it sees; never empty.
    pub visible: &'a [Range<u8>],
}

/// Unnormalised attention for some rows: the largest score, the sum of e^(score - largest), and the values under
/// those weights, [`HeadLayout::padded_size`] for each row.
pub struct Partials<'a> {
    pub peaks: &'a mut [f32],
    pub totals: &'a mut [f32],
    pub values: &'a mut [f32],
}

#[inline(always)]
pub fn attend_block<L: Lanes>(lanes: L, job: &BlockJob<'_>, scores: &mut Scores, out: Partials<'_>) -> Isa {
    match job.layout.ty {
        KvType::F16 => attend::<L, F16>(lanes, job, scores, out),
        KvType::Q8 => attend::<L, I8>(lanes, job, scores, out),
    }
    L::ISA
}

#[inline(always)]
fn attend<L: Lanes, E: Element>(lanes: L, job: &BlockJob<'_>, scores: &mut Scores, out: Partials<'_>) {
    let (layout, rows) = (job.layout, job.visible.len());
    let width = layout.padded_size();
    let seen = job.visible.iter().map(|keys| usize::from(keys.end)).max().unwrap_or(0);
    assert!(rows <= TILE_ROWS && seen <= KV_BLOCK && job.block.len() == layout.bytes());
    assert!(out.values.len() == rows * width);

    let [first, second, third, fourth] = job.next_blocks;
    let quarter = |block: *const u8, index: usize| block.wrapping_add(index * layout.bytes() / STREAMS);
    let ahead = if L::PREFETCHING == Prefetching::OneStream {
        Ahead::repeated([first, second, third])
    } else {
        // A quarter of each of the next four blocks: the last of the nearest, and the first of the furthest.
        Ahead::of_each([quarter(first, 3), quarter(second, 2), quarter(third, 1), fourth])
    };
    let values = job.block[layout.values_offset()..].as_ptr();
    if layout.latent.is_some() {
        score_latents::<L, E>(lanes, job, seen, scores);
    } else {
        score_keys::<L, E>(lanes, job, seen, ahead, scores);
    }

    let scales = (E::BYTES == 1).then(|| bytemuck::cast_slice::<u8, f32>(&job.block[layout.scales_offset()..]));
    // Apart, each loop has short chains, so the processor overlaps the rows.
    for ((scores, visible), peak) in scores.0.iter_mut().zip(job.visible).zip(&mut *out.peaks) {
        *peak = mask_and_find_peak(lanes, scores, visible, scales);
    }
    for ((scores, &peak), total) in scores.0.iter_mut().zip(&*out.peaks).zip(&mut out.totals[..rows]) {
        *total = weigh(lanes, scores, peak, scales);
    }

    // Keys past a row's own weigh exactly 0, so its sums do not depend on how far the other rows see.
    for panel in 0..width / PANEL_ROWS {
        let offset = panel * KV_BLOCK * PANEL_ROWS * E::BYTES;
        let product = Product {
            panel: values.wrapping_add(offset),
            depth: seen.next_multiple_of(UNROLLED),
            inputs: scores.0.as_ptr().cast(),
            input_stride: KV_BLOCK,
            out: out.values.as_mut_ptr().wrapping_add(panel * PANEL_ROWS),
            out_stride: width,
            accumulate: false,
            ahead: ahead.after(layout.values_offset() + offset),
        };
        // SAFETY: the assertions above bound the block, the scores and the output.
        unsafe { product.run::<L, E>(lanes, rows) };
    }
}

/// Scores the first `seen` positions. A lane is a position.
#[inline(always)]
fn score_keys<L: Lanes, E: Element>(lanes: L, job: &BlockJob<'_>, seen: usize, ahead: Ahead, scores: &mut Scores) {
    let (size, rows) = (job.layout.size, job.visible.len());
    assert!(job.queries.len() == rows * size);
    for panel in 0..seen.div_ceil(PANEL_ROWS) {
        let offset = panel * size * PANEL_ROWS * E::BYTES;
        let product = Product {
            panel: job.block[offset..].as_ptr(),
            depth: size,
            inputs: job.queries.as_ptr(),
            input_stride: size,
            out: scores.0.as_mut_ptr().cast::<f32>().wrapping_add(panel * PANEL_ROWS),
            out_stride: KV_BLOCK,
            accumulate: false,
            ahead: ahead.after(offset),
        };
        // SAFETY: the assertions here and in `attend` bound the block, the queries and the scores.
        unsafe { product.run::<L, E>(lanes, rows) };
    }
}

/// Gives the scores that [`score_keys`] would. A latent's channels lie side by side, so here a lane is a query, of which
/// there are many for each token, and the keys are the product's inputs.
#[inline(always)]
fn score_latents<L: Lanes, E: Element>(lanes: L, job: &BlockJob<'_>, seen: usize, scores: &mut Scores) {
    let (size, rows) = (job.layout.size, job.visible.len());
    assert!(size <= LONGEST_LATENT && job.queries.len() == size * PANEL_ROWS && job.first_row + rows <= PANEL_ROWS);
    let mut keys = std::mem::MaybeUninit::<[f32; WIDENED_POSITIONS * LONGEST_LATENT]>::uninit();
    let keys = keys.as_mut_ptr().cast::<f32>();
    let mut by_position = [[0.0; PANEL_ROWS]; WIDENED_POSITIONS];
    for first in (0..seen).step_by(WIDENED_POSITIONS) {
        for channel in (0..size).step_by(L::COUNT) {
            for position in 0..WIDENED_POSITIONS {
                let at = (channel / PANEL_ROWS * KV_BLOCK + first + position) * PANEL_ROWS + channel % PANEL_ROWS;
                // SAFETY: `attend` checked that the block is whole, and `size` is whole registers within `keys`.
                unsafe {
                    let widened = E::read(lanes, job.block.as_ptr().add(at * E::BYTES));
                    lanes.write_f32(keys.add(position * size + channel), widened);
                }
            }
        }
        let product = Product {
            panel: job.queries.as_ptr().cast(),
            depth: size,
            inputs: keys,
            input_stride: size,
            out: by_position.as_mut_ptr().cast(),
            out_stride: PANEL_ROWS,
            accumulate: false,
            ahead: Ahead::of_each([job.queries.as_ptr().cast(); STREAMS]),
        };
        // SAFETY: the queries are one whole panel by the assertion, and the keys have just been written.
        unsafe { product.run::<L, F32>(lanes, WIDENED_POSITIONS) };
        for (position, found) in by_position.iter().enumerate() {
            for (scores, score) in scores.0.iter_mut().zip(&found[job.first_row..][..rows]) {
                scores[first + position] = *score;
            }
        }
    }
}

/// An 8-bit cache has `scales`: the keys', which multiply the scores, and then the values'.
#[inline(always)]
fn mask_and_find_peak<L: Lanes>(
    lanes: L,
    scores: &mut [f32; KV_BLOCK],
    visible: &Range<u8>,
    scales: Option<&[f32]>,
) -> f32 {
    if let Some(scales) = scales {
        multiply(lanes, scores, &scales[..KV_BLOCK]);
    }
    if visible.len() < KV_BLOCK {
        scores[..usize::from(visible.start)].fill(f32::NEG_INFINITY);
        scores[usize::from(visible.end)..].fill(f32::NEG_INFINITY);
    }
    let mut peak = lanes.load(scores);
    for scores in scores.chunks_exact(L::COUNT).skip(1) {
        peak = lanes.max(peak, lanes.load(scores));
    }
    lanes.largest(peak)
}

/// Turns a row's scores into weights, and returns their total. The values' scales multiply them after it is taken.
#[inline(always)]
fn weigh<L: Lanes>(lanes: L, scores: &mut [f32; KV_BLOCK], peak: f32, scales: Option<&[f32]>) -> f32 {
    for scores in scores.chunks_exact_mut(4 * L::COUNT) {
        let mut four = [lanes.float(0.0); 4];
        unroll!(i in [0 1 2 3] { four[i] = lanes.sub(lanes.load(&scores[i * L::COUNT..]), lanes.float(peak)) });
        let four = exps_below_ceiling(lanes, four);
        unroll!(i in [0 1 2 3] { lanes.store(&mut scores[i * L::COUNT..], four[i]) });
    }
    let mut sums = [lanes.float(0.0); PARTIAL_SUMS];
    for i in 0..PARTIAL_SUMS / L::COUNT {
        sums[i] = lanes.add(lanes.load(&scores[i * L::COUNT..]), lanes.load(&scores[PARTIAL_SUMS + i * L::COUNT..]));
    }
    if let Some(scales) = scales {
        multiply(lanes, scores, &scales[KV_BLOCK..]);
    }
    fold_partial_sums(lanes, sums)
}

#[inline(always)]
fn multiply<L: Lanes>(lanes: L, scores: &mut [f32; KV_BLOCK], scales: &[f32]) {
    for (scores, scales) in scores.chunks_exact_mut(L::COUNT).zip(scales[..KV_BLOCK].chunks_exact(L::COUNT)) {
        lanes.store(scores, lanes.mul(lanes.load(scores), lanes.load(scales)));
    }
}

/// Merges the next block into `total`, which starts with peaks of minus infinity and zero sums. With
/// `a = e^(old peak - new peak)` and `b = e^(block's peak - new peak)`, each sum becomes `fma(block's, b, sum * a)`.
#[inline(always)]
pub fn merge_block<L: Lanes>(lanes: L, total: Partials<'_>, block: Partials<'_>, width: usize) {
    let rows = block.peaks.len();
    let mut factors = [0.0; 2 * TILE_ROWS];
    for row in 0..rows {
        let peak = if total.peaks[row] < block.peaks[row] { block.peaks[row] } else { total.peaks[row] };
        factors[2 * row] = total.peaks[row] - peak;
        factors[2 * row + 1] = block.peaks[row] - peak;
        total.peaks[row] = peak;
    }
    for factors in factors[..(2 * rows).next_multiple_of(L::COUNT)].chunks_exact_mut(L::COUNT) {
        lanes.store(factors, exp_below_ceiling(lanes, lanes.load(factors)));
    }
    for row in 0..rows {
        let (old, new) = (factors[2 * row], factors[2 * row + 1]);
        total.totals[row] = block.totals[row].mul_add(new, total.totals[row] * old);
        let sums = total.values[row * width..][..width].chunks_exact_mut(L::COUNT);
        for (sums, values) in sums.zip(block.values[row * width..][..width].chunks_exact(L::COUNT)) {
            let kept = lanes.mul(lanes.load(sums), lanes.float(old));
            lanes.store(sums, lanes.fma(lanes.load(values), lanes.float(new), kept));
        }
    }
}
