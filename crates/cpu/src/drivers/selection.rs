//! Sparse attention's choice: the groups of positions that each token attends to, and their keys and values side by side.

use crate::dispatch::Operation;
use crate::drivers::attention::Run;
use crate::drivers::cpu::Cpu;
use crate::memory::buffer::{Buffer, SharedPtr};
use crate::memory::kv::KvCache;
use crate::memory::pooled::PooledKeys;
use widelane_kernels::layout::{KV_BLOCK, PANEL_ROWS};

/// A token sees at most `groups` whole groups of `ratio` positions, and the unfinished group that it is in.
#[derive(Clone, Copy)]
pub struct Sparsity {
    pub ratio: usize,
    pub groups: usize,
}

impl Sparsity {
    /// The first position at which there are too many whole groups to see them all.
    pub(crate) fn first_sparse(self) -> usize {
        (self.groups + 1) * self.ratio - 1
    }
}

/// For each row of a batch, the groups that it sees, in rising order. Rows that see all have anything.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub sparsity: Sparsity,
    pub picks: &'a [u32],
}

impl Selection<'_> {
    /// How many positions the sparse token at `position` sees.
    pub(crate) fn seen_from(self, position: usize) -> usize {
        self.sparsity.groups * self.sparsity.ratio + (position + 1) % self.sparsity.ratio
    }

    /// Numbers from 0 the positions that a sparse token sees, and fills `out` with block number `block` of those.
    pub(crate) fn gather(
        self,
        (row, position): (usize, usize),
        (cache, head): (&KvCache, usize),
        block: usize,
        out: &mut [u8],
    ) {
        let (Sparsity { ratio, groups }, layout) = (self.sparsity, cache.layout());
        let picks = &self.picks[row * groups..][..groups];
        let (mut next, end) = (block * KV_BLOCK, self.seen_from(position).min((block + 1) * KV_BLOCK));
        if end - next < KV_BLOCK {
            // The rest is multiplied by zero, so it must be finite.
            out.fill(0);
        }
        while next < end {
            let group = picks.get(next / ratio).map_or((position + 1) / ratio, |&group| group as usize);
            let from = group * ratio + next % ratio;
            let in_panels = PANEL_ROWS - (from % PANEL_ROWS).max(next % PANEL_ROWS);
            let count = (ratio - next % ratio).min(end - next).min(in_panels);
            let source = cache.block(head, from / KV_BLOCK).expect("a visible block is held");
            layout.copy_positions((source, from % KV_BLOCK), (out, next % KV_BLOCK), count);
            next += count;
        }
    }
}

#[derive(Default)]
pub struct SelectionScratch {
    products: Buffer<[f32; PANEL_ROWS]>,
    ranks: Buffer<u64>,
}

pub struct IndexedRun(Run, SharedPtr<PooledKeys>);

/// Orders groups by score, and then the earlier first. A score is never negative, so its bits rise with it. A NaN wins.
fn rank(score: f32, group: usize) -> u64 {
    u64::from(if score.is_nan() { u32::MAX } else { score.to_bits() }) << 32 | u64::from(!(group as u32))
}

impl Cpu {
    /// Fills `picks` for a [`Selection`]. A token has `heads` queries, and a group's score is the sum of their products
    /// with its key, each raised to at least zero.
    pub fn select<'a>(
        &mut self,
        (sparsity, heads): (Sparsity, usize),
        runs: impl Iterator<Item = (Run, &'a PooledKeys)>,
        queries: &[f32],
        picks: &mut Buffer<u32>,
    ) {
        let mut listed = std::mem::take(&mut self.indexed_runs);
        listed.clear();
        listed.extend(runs.map(|(run, keys)| IndexedRun(run, SharedPtr::new(std::ptr::from_ref(keys).cast_mut()))));
        let rows = listed.last().map_or(0, |IndexedRun(run, _)| run.first_row + run.tokens);
        let (Sparsity { ratio, groups }, width) = (sparsity, queries.len() / rows.max(1));
        let picks = SharedPtr::new(picks.resized(rows * groups).as_mut_ptr());
        let (loops, calls) = (self.floats.entries(), &self.loop_calls[Operation::Indexer as usize]);
        let is_sparse = |IndexedRun(run, _): &IndexedRun| run.first_position + run.tokens > sparsity.first_sparse();
        self.pool.run(if listed.iter().any(is_sparse) { rows } else { 0 }, &|row, scratch| {
            let IndexedRun(run, keys) = &listed[listed.partition_point(|it| it.0.first_row + it.0.tokens <= row)];
            let whole = (run.first_position + row - run.first_row + 1) / ratio;
            if whole <= groups {
                return;
            }
            // SAFETY: the keys are borrowed for this call, and only read.
            let keys = unsafe { &*keys.at(0) };
            let SelectionScratch { products, ranks } = &mut scratch.selection;
            let (products, ranks) = (products.resized(heads), ranks.resized(whole));
            assert!(whole.div_ceil(PANEL_ROWS) <= keys.panels().len());
            for ((first, ranks), (_, panel)) in
                (0..).step_by(PANEL_ROWS).zip(ranks.chunks_mut(PANEL_ROWS)).zip(keys.panels())
            {
                // SAFETY: `Floats` holds only loops that this host can run.
                let isa = unsafe { (loops.score_panel)(panel, &queries[row * width..][..width], products) };
                if first == 0 && row + 1 == run.first_row + run.tokens {
                    calls.add(isa);
                }
                (first..).zip(ranks).zip(products[0]).for_each(|((group, out), score)| *out = rank(score, group));
            }
            // SAFETY: within the buffer as it was resized above, and each row is visited once.
            let picks = unsafe { picks.slice(row * groups, groups) };
            let best = ranks.select_nth_unstable(whole - groups - 1).2;
            picks.iter_mut().zip(best).for_each(|(pick, rank)| *pick = !(*rank as u32));
            picks.sort_unstable();
        });
        self.indexed_runs = listed;
    }
}
