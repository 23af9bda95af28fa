//! The threads, their scratch memory, and the parallel loops over rows. Other files add the larger drivers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::dispatch::Operation;
use crate::drivers::attention::{AttentionPlan, AttentionScratch};
use crate::drivers::floats::Floats;
use crate::drivers::recurrence::RecurrentRun;
use crate::drivers::selection::{IndexedRun, SelectionScratch};
use crate::measure::profile::Profile;
use crate::memory::activations::{Activations, SEGMENT_TOKENS};
use crate::memory::buffer::{Buffer, SharedPtr};
use crate::threads::nodes::Nodes;
use crate::threads::pool::Pool;
use crate::threads::{STREAMED_TOKENS, Threads};
use widelane_base::{Error, Result};
use widelane_kernels::Isa;
use widelane_kernels::{PanelRow, Staging, set_up_thread};

/// About as many values as are worth handing to another thread.
const VALUES_IN_ITEM: usize = 8192;

/// One thread's working memory.
pub struct Scratch {
    pub staging: Box<Staging>,
    /// The outputs of one kernel call, and of a second one for gated products.
    pub tiles: [Buffer<PanelRow>; 2],
    /// Panels of a matrix that is packed anew at each use.
    pub panels: Buffer<u8>,
    pub row: Buffer,
    pub attention: AttentionScratch,
    pub selection: SelectionScratch,
}

impl Default for Scratch {
    fn default() -> Self {
        Self {
            staging: bytemuck::zeroed_box(),
            tiles: std::array::from_fn(|_| Buffer::zeroed(SEGMENT_TOKENS)),
            panels: Buffer::default(),
            row: Buffer::default(),
            attention: AttentionScratch::default(),
            selection: SelectionScratch::default(),
        }
    }
}

/// How often each instruction set's kernel said that it ran.
#[derive(Default)]
pub struct Tally([AtomicU64; Isa::ALL.len()]);

impl Tally {
    pub fn add(&self, isa: Isa) {
        self.0[isa as usize].fetch_add(1, Relaxed);
    }

    /// The counts that are not zero; counting then starts again.
    pub fn take(&self) -> impl Iterator<Item = (Isa, u64)> {
        Isa::ALL.into_iter().map(|isa| (isa, self.0[isa as usize].swap(0, Relaxed))).filter(|&(_, calls)| calls > 0)
    }
}

pub struct Cpu {
    pub(crate) pool: Pool<Scratch>,
    pub(crate) floats: Floats,
    pub(crate) attention: AttentionPlan,
    pub(crate) recurrent_runs: Vec<RecurrentRun>,
    pub(crate) indexed_runs: Vec<IndexedRun>,
    pub(crate) loop_calls: [Tally; Operation::ALL.len()],
    threads: Threads,
    profile: Option<Profile>,
    batch: usize,
}

impl Cpu {
    pub fn new(threads: Threads, floats: Floats) -> Result<Self> {
        Self::on_nodes(threads, floats, Nodes::detect(threads.prefill.min(threads.decode)))
    }

    pub(crate) fn on_nodes(threads: Threads, floats: Floats, nodes: Nodes) -> Result<Self> {
        let count = threads.prefill.max(threads.decode);
        let cannot_start = |source| Error::Io { context: format!("cannot start {count} threads"), source };
        Ok(Self {
            pool: Pool::new(count, set_up_thread, nodes.count(), move |node| nodes.enter(node))
                .map_err(cannot_start)?,
            floats,
            attention: AttentionPlan::default(),
            recurrent_runs: Vec::new(),
            indexed_runs: Vec::new(),
            loop_calls: Default::default(),
            threads,
            profile: None,
            batch: 0,
        })
    }

    pub fn floats(&self) -> Floats {
        self.floats
    }

    pub fn threads(&self) -> Threads {
        self.threads
    }

    /// A few tokens, such as a short draft or one for each of a few users, wait for memory and at barriers just as one
    /// does. So they take decode's threads, though they take prefill's kernels.
    pub fn begin_pass(&mut self, tokens: usize) {
        self.pool.set_active(if tokens <= STREAMED_TOKENS { self.threads.decode } else { self.threads.prefill });
        self.batch = tokens;
    }

    /// Names the work that follows, for the profile.
    pub fn enter(&mut self, role: &'static str) {
        self.lap(Some(role));
    }

    pub fn end_pass(&mut self) {
        self.lap(None);
    }

    fn lap(&mut self, next: Option<&'static str>) {
        if let Some(profile) = &mut self.profile {
            profile.lap(self.pool.take_time(), next, self.batch);
        }
    }

    /// Counts bytes read and multiply-adds, if a profile is being kept.
    pub(crate) fn count_work(&mut self, work: impl FnOnce() -> (usize, usize)) {
        if let Some(profile) = &mut self.profile {
            let (bytes, multiply_adds) = work();
            profile.add_work(bytes, multiply_adds);
        }
    }

    /// Starts or stops keeping a profile, and returns the one that was being kept.
    pub fn replace_profile(&mut self, profile: Option<Profile>) -> Option<Profile> {
        self.pool.keep_time(profile.is_some());
        std::mem::replace(&mut self.profile, profile)
    }

    /// Which loops have run `operation` since this was last asked.
    pub fn take_calls(&self, operation: Operation) -> impl Iterator<Item = (Isa, u64)> {
        self.loop_calls[operation as usize].take()
    }

    fn for_rows(&mut self, rows: usize, width: usize, body: impl Fn(usize, &mut Scratch) + Sync) {
        let step = VALUES_IN_ITEM.div_ceil(width.max(1));
        self.pool.run(rows.div_ceil(step), &|item, scratch| {
            (item * step..rows.min((item + 1) * step)).for_each(|row| body(row, scratch));
        });
    }

    /// Calls `body` with the index of each row of `values`, and the row.
    pub fn map_rows(&mut self, values: &mut [f32], width: usize, body: impl Fn(usize, &mut [f32]) + Sync) {
        let shared = SharedPtr::new(values.as_mut_ptr());
        self.for_rows(values.len() / width, width, |row, _| {
            // SAFETY: each row lies within `values` and is visited once.
            body(row, unsafe { shared.slice(row * width, width) });
        });
    }

    /// Copies with every thread, since one alone has only a part of the memory's bandwidth.
    pub fn copy(&mut self, source: &[f32], target: &mut [f32]) {
        const PART: usize = 2 * VALUES_IN_ITEM;
        self.map_rows(target, PART, |part, target| target.copy_from_slice(&source[part * PART..][..PART]));
        let rest = source.len() / PART * PART;
        target[rest..].copy_from_slice(&source[rest..]);
    }

    /// Fills each token of `input` with what `body` writes into the row that it is given.
    pub fn fill(&mut self, input: &mut Activations, body: impl Fn(usize, &mut [f32]) + Sync) {
        let (tokens, width) = (input.tokens(), input.width());
        let filler = input.filler(self.floats);
        self.for_rows(tokens, width, |token, scratch| {
            let row = scratch.row.resized(width);
            body(token, row);
            // SAFETY: each token is visited once.
            unsafe { filler.store(token, 0, row) };
        });
    }

    /// Applies the soft cap, and says whether all logits were finite.
    pub fn finish_logits(&mut self, logits: &mut [f32], cap: Option<f32>) -> bool {
        let (shared, len) = (SharedPtr::new(logits.as_mut_ptr()), logits.len());
        let (floats, calls) = (self.floats, &self.loop_calls[Operation::Elementwise as usize]);
        let finite = AtomicBool::new(true);
        self.pool.run(len.div_ceil(VALUES_IN_ITEM), &|item, _| {
            let start = item * VALUES_IN_ITEM;
            // SAFETY: the items are disjoint parts of `logits`.
            let part = unsafe { shared.slice(start, VALUES_IN_ITEM.min(len - start)) };
            let (all_finite, isa) = floats.finish_logits(part, cap);
            if !all_finite {
                finite.store(false, Relaxed);
            }
            if item == 0 {
                calls.add(isa);
            }
        });
        finite.into_inner()
    }
}
