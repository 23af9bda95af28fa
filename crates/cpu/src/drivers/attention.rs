//! Attention in parallel: by KV head and tile of queries, and by block when that gives too few items.

use std::ops::Range;

use crate::dispatch::Operation;
use crate::drivers::cpu::Cpu;
use crate::drivers::floats::Floats;
use crate::drivers::selection::Selection;
use crate::memory::buffer::{Buffer, SharedPtr};
use crate::memory::kv::KvCache;
use crate::memory::mask::Mask;
use widelane_base::Result;
use widelane_kernels::Isa;
use widelane_kernels::attention::{BlockJob, Partials, Scores, TILE_ROWS};
use widelane_kernels::layout::{CACHE_LINE, KV_BLOCK, PANEL_ROWS};
use widelane_kernels::prefetch;

/// Blocks in one item, when a tile is split.
const SPLIT_BLOCKS: usize = 4;
/// Beyond this many query rows, keeping each block's result costs more than splitting gains.
const SPLIT_ROWS: usize = 256;

/// Consecutive tokens of one sequence within a batch.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub first_row: usize,
    pub first_position: usize,
    pub tokens: usize,
}

impl Run {
    /// The positions that the run's token number `token` sees.
    fn visible(self, cache: &KvCache, token: usize) -> Range<usize> {
        cache.mask().visible(self.first_position + token, self.first_position + self.tokens)
    }
}

#[derive(Clone, Copy)]
pub struct AttentionShape<'a> {
    pub heads: usize,
    /// The length of a query. The output has a value for each head, which in a latent cache is shorter.
    pub size: usize,
    /// For each head, the score of a position that every query sees, and whose value is zero.
    pub sinks: Option<&'a [f32]>,
    /// From one query head to the next; more than `size` where each is followed by its gate.
    pub query_stride: usize,
    /// Where a causal cache is seen only in part.
    pub selection: Option<Selection<'a>>,
}

/// One KV head of one run, and some query rows. Row `i` of a run is token `i / group`, and head `i % group` of those
/// that share the KV head.
#[derive(Clone)]
struct Tile {
    cache: SharedPtr<KvCache>,
    run: Run,
    kv_head: usize,
    group: usize,
    rows: Range<usize>,
    blocks: Range<usize>,
    /// When split, where its blocks' results start.
    results: usize,
    /// The position of a token that sees only a selection. It is then the whole of `run`, in which it stands last among
    /// the positions that it sees.
    sparse_at: Option<usize>,
}

/// Lists that are kept between passes so as not to allocate.
#[derive(Default)]
pub struct AttentionPlan {
    tiles: Vec<Tile>,
    /// A tile and its first block.
    splits: Vec<(usize, usize)>,
    results: Buffer,
}

#[derive(Default)]
pub struct AttentionScratch {
    inputs: BlockScratch,
    block: Buffer,
    total: Buffer,
}

struct BlockScratch {
    scores: Box<Scores>,
    queries: Buffer,
    /// A block of selected positions.
    gathered: Buffer<u8>,
}

impl Default for BlockScratch {
    fn default() -> Self {
        Self { scores: bytemuck::zeroed_box(), queries: Buffer::default(), gathered: Buffer::default() }
    }
}

/// Floats in the [`Partials`] of `rows`, rounded to cache lines.
fn partials_len(rows: usize, width: usize) -> usize {
    (rows * (width + 2)).next_multiple_of(CACHE_LINE / size_of::<f32>())
}

/// Some of the rows of the partials in `buffer`, which holds `of` rows.
fn partials(buffer: &mut [f32], of: usize, width: usize, rows: Range<usize>) -> Partials<'_> {
    let (values, rest) = buffer.split_at_mut(of * width);
    let (peaks, totals) = rest.split_at_mut(of);
    let values = &mut values[rows.start * width..rows.end * width];
    Partials { values, peaks: &mut peaks[rows.clone()], totals: &mut totals[rows] }
}

/// What the items of one attention call share.
struct Work<'a> {
    floats: Floats,
    operation: Operation,
    shape: AttentionShape<'a>,
    queries: &'a [f32],
    out: SharedPtr<f32>,
}

impl Tile {
    fn cache(&self) -> &KvCache {
        // SAFETY: tiles are used only within the call that borrowed their caches.
        unsafe { &*self.cache.at(0) }
    }

    fn width(&self) -> usize {
        self.cache().layout().padded_size()
    }

    /// The index of a row among all the batch's query heads.
    fn head_index(&self, row: usize) -> usize {
        let token = self.run.first_row + row / self.group;
        (token * self.cache().heads() + self.kv_head) * self.group + row % self.group
    }

    fn visible(&self, row: usize) -> Range<usize> {
        self.run.visible(self.cache(), row / self.group)
    }

    fn gather_queries(&self, work: &Work<'_>, into: &mut Buffer) {
        let size = work.shape.size;
        let query = |row: usize| &work.queries[self.head_index(row) * work.shape.query_stride..][..size];
        if self.cache().layout().latent.is_none() {
            let into = into.resized(self.rows.len() * size).chunks_exact_mut(size);
            return self.rows.clone().zip(into).for_each(|(row, into)| into.copy_from_slice(query(row)));
        }
        let panel = into.resized(PANEL_ROWS * size).as_chunks_mut::<PANEL_ROWS>().0;
        panel.fill([0.0; PANEL_ROWS]);
        for (lane, row) in self.rows.clone().enumerate() {
            panel.iter_mut().zip(query(row)).for_each(|(line, value)| line[lane] = *value);
        }
    }

    /// The rows that see any of `block`, counted from the tile's first.
    fn rows_that_see(&self, block: usize) -> Range<usize> {
        let seeing = self.cache().mask().seeing(block);
        let row = |position: usize| {
            let row = position.saturating_sub(self.run.first_position).saturating_mul(self.group);
            row.clamp(self.rows.start, self.rows.end) - self.rows.start
        };
        row(seeing.start)..row(seeing.end)
    }

    /// Works out one block for the rows that see any of it.
    fn attend(&self, work: &Work<'_>, block: usize, scratch: &mut BlockScratch, out: &mut [f32]) -> Isa {
        let BlockScratch { scores, queries, gathered } = scratch;
        let (cache, rows) = (self.cache(), self.rows_that_see(block));
        let keys_of = |row: usize| {
            let within = |position: usize| position.saturating_sub(block * KV_BLOCK).min(KV_BLOCK) as u8;
            let all = self.visible(self.rows.start + row);
            within(all.start)..within(all.end)
        };
        let mut visible = [const { 0..KV_BLOCK as u8 }; TILE_ROWS];
        if keys_of(rows.start).len() < KV_BLOCK || keys_of(rows.end - 1).len() < KV_BLOCK {
            rows.clone().for_each(|row| visible[row] = keys_of(row));
        }
        let layout = cache.layout();
        let bytes = match work.shape.selection.zip(self.sparse_at) {
            Some((selection, position)) => {
                let gathered = gathered.resized(layout.bytes());
                selection.gather((self.run.first_row, position), (cache, self.kv_head), block, gathered);
                gathered
            }
            None => cache.block(self.kv_head, block).expect("a visible block is held"),
        };
        let job = BlockJob {
            layout,
            block: bytes,
            next_blocks: std::array::from_fn(|index| self.block_or_later(block + 1 + index).unwrap_or(bytes).as_ptr()),
            queries: match layout.latent {
                Some(_) => queries,
                None => &queries[rows.start * layout.size..rows.end * layout.size],
            },
            first_row: rows.start,
            visible: &visible[rows.clone()],
        };
        let out = partials(out, self.rows.len(), self.width(), rows);
        // SAFETY: `Floats` holds only loops that this host can run.
        unsafe { (work.floats.entries().attend_block)(&job, scores, out) }
    }

    /// This head's `block`; past the tile's last, those of the heads that follow. `None` if the tile reads a selection.
    fn block_or_later(&self, block: usize) -> Option<&[u8]> {
        if self.sparse_at.is_some() {
            return None;
        }
        let (later, within) =
            ((block - self.blocks.start) / self.blocks.len(), (block - self.blocks.start) % self.blocks.len());
        self.cache().block((self.kv_head + later) % self.cache().heads(), self.blocks.start + within)
    }

    fn start_total<'a>(&self, work: &Work<'_>, total: &'a mut Buffer) -> &'a mut [f32] {
        let total = total.resized(partials_len(self.rows.len(), self.width()));
        total.fill(0.0);
        let Partials { peaks, totals, .. } = partials(total, self.rows.len(), self.width(), 0..self.rows.len());
        peaks.fill(f32::NEG_INFINITY);
        if let Some(sinks) = work.shape.sinks {
            totals.fill(1.0);
            for (row, peak) in self.rows.clone().zip(peaks) {
                *peak = sinks[self.head_index(row) % work.shape.heads];
            }
        }
        total
    }

    fn merge(&self, floats: Floats, total: &mut [f32], result: &mut [f32], block: usize) {
        let rows = self.rows_that_see(block);
        let [total, result] = [total, result].map(|part| partials(part, self.rows.len(), self.width(), rows.clone()));
        // SAFETY: `Floats` holds only loops that this host can run.
        unsafe { (floats.entries().merge_block)(total, result, self.width()) };
    }

    fn finish(&self, work: &Work<'_>, total: &mut [f32]) {
        let size = self.cache().layout().value_size();
        let total = partials(total, self.rows.len(), self.width(), 0..self.rows.len());
        for ((row, values), sum) in self.rows.clone().zip(total.values.chunks_exact(self.width())).zip(total.totals) {
            // SAFETY: `attend` checked that the runs are disjoint and within the output, and a row is in one tile.
            let out = unsafe { work.out.slice(self.head_index(row) * size, size) };
            out.copy_from_slice(&values[..size]);
            work.floats.scale(out, 1.0 / *sum);
        }
    }
}

impl Cpu {
    /// Appends each run's keys and values to its cache. `adjust` gets each head's key and value first, with the row
    /// and the head, to normalise and rotate them.
    pub fn store_kv<'a>(
        &mut self,
        runs: impl Iterator<Item = (Run, &'a mut KvCache)>,
        [keys, values]: [&[f32]; 2],
        adjust: impl Fn(usize, usize, &mut [f32], &mut [f32]) + Sync,
    ) -> Result<()> {
        let tiles = &mut self.attention.tiles;
        tiles.clear();
        for (run, cache) in runs {
            let end = run.first_position + run.tokens;
            cache.prepare(run.first_position..end)?;
            let (heads, cache) = (cache.heads(), SharedPtr::new(cache));
            for kv_head in 0..heads {
                for block in run.first_position / KV_BLOCK..end.div_ceil(KV_BLOCK) {
                    let token = |position: usize| position.clamp(run.first_position, end) - run.first_position;
                    let rows = token(block * KV_BLOCK)..token((block + 1) * KV_BLOCK);
                    tiles.push(Tile {
                        cache,
                        run,
                        kv_head,
                        group: 1,
                        rows,
                        blocks: block..block + 1,
                        results: 0,
                        sparse_at: None,
                    });
                }
            }
        }
        self.pool.run(tiles.len(), &|item, scratch| {
            let tile = &tiles[item];
            let (cache, size) = (tile.cache(), tile.cache().layout().size);
            let (key, value) = scratch.row.resized(2 * size).split_at_mut(size);
            for token in tile.rows.clone() {
                let row = tile.run.first_row + token;
                let start = (row * cache.heads() + tile.kv_head) * size;
                for ahead in (start + 4 * cache.heads() * size..).step_by(16).take(size / 16) {
                    prefetch(keys.as_ptr().wrapping_add(ahead).cast());
                    prefetch(values.as_ptr().wrapping_add(ahead).cast());
                }
                key.copy_from_slice(&keys[start..][..size]);
                value.copy_from_slice(&values[start..][..size]);
                adjust(row, tile.kv_head, key, value);
                // SAFETY: prepared above under an exclusive borrow, and this item alone has this head's block.
                unsafe { cache.store(tile.kv_head, tile.run.first_position + token, key, value) };
            }
        });
        Ok(())
    }

    /// Attention of each run's queries, which are already rotated and scaled, over what its cache's mask lets them see.
    pub fn attend<'a>(
        &mut self,
        shape: AttentionShape<'_>,
        runs: impl Iterator<Item = (Run, &'a KvCache)>,
        queries: &[f32],
        out: &mut Buffer,
    ) {
        let mut plan = std::mem::take(&mut self.attention);
        let tokens = plan.list_tiles(shape, runs);
        let value_size = plan.tiles.first().map_or(0, |tile| tile.cache().layout().value_size());
        assert!(plan.tiles.iter().all(|tile| tile.cache().layout().value_size() == value_size));
        let out = SharedPtr::new(out.resized(tokens * shape.heads * value_size).as_mut_ptr());
        let operation = if value_size < shape.size { Operation::LatentAttention } else { Operation::Attention };
        let work = Work { floats: self.floats, operation, shape, queries, out };
        self.count_work(|| plan.work(shape));
        let few_items = plan.tiles.len() < 4 * self.pool.active() && tokens * shape.heads <= SPLIT_ROWS;
        if self.pool.active() > 1 && few_items && plan.tiles.iter().any(|tile| tile.blocks.len() > SPLIT_BLOCKS) {
            self.attend_by_block(&work, &mut plan);
        } else {
            self.attend_by_tile(&work, &plan.tiles);
        }
        self.attention = plan;
    }

    fn attend_by_tile(&mut self, work: &Work<'_>, tiles: &[Tile]) {
        let calls = &self.loop_calls[work.operation as usize];
        self.pool.run(tiles.len(), &|item, scratch| {
            let (tile, scratch) = (&tiles[item], &mut scratch.attention);
            tile.gather_queries(work, &mut scratch.inputs.queries);
            let total = tile.start_total(work, &mut scratch.total);
            let result = scratch.block.resized(total.len());
            for block in tile.blocks.clone() {
                let isa = tile.attend(work, block, &mut scratch.inputs, result);
                tile.merge(work.floats, total, result, block);
                if item == 0 && block == tile.blocks.start {
                    calls.add(isa);
                }
            }
            tile.finish(work, total);
        });
    }

    fn attend_by_block(&mut self, work: &Work<'_>, plan: &mut AttentionPlan) {
        let AttentionPlan { tiles, splits, results } = plan;
        splits.clear();
        let mut len = 0;
        for (index, tile) in tiles.iter_mut().enumerate() {
            splits.extend(tile.blocks.clone().step_by(SPLIT_BLOCKS).map(|block| (index, block)));
            tile.results = len;
            len += tile.blocks.len() * partials_len(tile.rows.len(), tile.width());
        }
        let results = SharedPtr::new(results.resized(len).as_mut_ptr());
        let result_of = |tile: &Tile, block: usize| {
            let len = partials_len(tile.rows.len(), tile.width());
            // SAFETY: within the room counted above; in each loop below, one item has a given block of a given tile.
            unsafe { results.slice(tile.results + (block - tile.blocks.start) * len, len) }
        };
        let calls = &self.loop_calls[work.operation as usize];
        self.pool.run(splits.len(), &|item, scratch| {
            let (tile, first, scratch) = (&tiles[splits[item].0], splits[item].1, &mut scratch.attention);
            tile.gather_queries(work, &mut scratch.inputs.queries);
            for block in first..tile.blocks.end.min(first + SPLIT_BLOCKS) {
                let result = result_of(tile, block);
                let isa = tile.attend(work, block, &mut scratch.inputs, result);
                if item == 0 && block == first {
                    calls.add(isa);
                }
            }
        });
        self.pool.run(tiles.len(), &|item, scratch| {
            let tile = &tiles[item];
            let total = tile.start_total(work, &mut scratch.attention.total);
            for block in tile.blocks.clone() {
                tile.merge(work.floats, total, result_of(tile, block), block);
            }
            tile.finish(work, total);
        });
    }
}

impl AttentionPlan {
    /// Returns the number of tokens.
    fn list_tiles<'a>(&mut self, shape: AttentionShape<'_>, runs: impl Iterator<Item = (Run, &'a KvCache)>) -> usize {
        self.tiles.clear();
        let mut tokens = 0;
        for (run, cache) in runs {
            assert!(run.first_row == tokens && cache.layout().size == shape.size);
            assert!(shape.heads.is_multiple_of(cache.heads()));
            tokens += run.tokens;
            let first_sparse = shape.selection.map_or(usize::MAX, |selection| selection.sparsity.first_sparse());
            let dense = run.tokens.min(first_sparse.saturating_sub(run.first_position));
            for kv_head in 0..cache.heads() {
                self.add_tiles(shape, (cache, kv_head), Run { tokens: dense, ..run }, None);
                let Some(selection) = shape.selection else { continue };
                assert!(cache.mask() == Mask::Causal);
                for (first_row, position) in (run.first_row..tokens).zip(run.first_position..).skip(dense) {
                    let alone = Run { first_row, first_position: selection.seen_from(position) - 1, tokens: 1 };
                    self.add_tiles(shape, (cache, kv_head), alone, Some(position));
                }
            }
        }
        tokens
    }

    fn add_tiles(
        &mut self,
        shape: AttentionShape<'_>,
        (cache, kv_head): (&KvCache, usize),
        run: Run,
        sparse_at: Option<usize>,
    ) {
        let group = shape.heads / cache.heads();
        let visible = |row: usize| run.visible(cache, row / group);
        let tile_rows = if cache.layout().latent.is_some() { PANEL_ROWS } else { TILE_ROWS };
        for first in (0..run.tokens * group).step_by(tile_rows) {
            let rows = first..(first + tile_rows).min(run.tokens * group);
            let blocks = visible(first).start / KV_BLOCK..visible(rows.end - 1).end.div_ceil(KV_BLOCK);
            let cache = SharedPtr::new(std::ptr::from_ref(cache).cast_mut());
            self.tiles.push(Tile { cache, run, kv_head, group, rows, blocks, results: 0, sparse_at });
        }
    }

    /// Bytes read and multiply-adds.
    fn work(&self, shape: AttentionShape<'_>) -> (usize, usize) {
        self.tiles.iter().fold((0, 0), |(bytes, multiply_adds), tile| {
            let keys = tile.rows.clone().map(|row| tile.visible(row).len());
            let layout = tile.cache().layout();
            let read = tile.blocks.len() * layout.bytes();
            (bytes + read, multiply_adds + (shape.size + layout.value_size()) * keys.sum::<usize>())
        })
    }
}
