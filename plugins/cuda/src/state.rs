//! Sequences' KV pages and recurrent state. Copies of a sequence share them until one writes.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use crate::arguments::KV_BLOCK;
use crate::driver::{Address, Gpu};
use crate::pool::{Piece, Pool};
use crate::{Failure, Result, abi};

/// The pages of all the attention sublayers that have one window. A page is 64 positions of each of them.
pub struct Class {
    window: Option<usize>,
    pub pages: Pool,
}

pub struct Pools {
    /// The first has no window, and is there even if no sublayer uses it.
    pub classes: Vec<Class>,
    /// A piece is the state of every delta sublayer.
    pub recurrent: Pool,
}

impl Default for Pools {
    fn default() -> Self {
        Self { classes: vec![Class { window: None, pages: Pool::of_pages() }], recurrent: Pool::default() }
    }
}

impl Pools {
    pub fn class_for(&mut self, window: Option<usize>) -> usize {
        self.classes.iter().position(|class| class.window == window).unwrap_or_else(|| {
            self.classes.push(Class { window, pages: Pool::of_pages() });
            self.classes.len() - 1
        })
    }

    /// Gives back the memory that no sequence is using, and says whether there was any.
    pub fn free_spares(&self) -> bool {
        let pools = self.classes.iter().map(|class| &class.pages).chain([&self.recurrent]);
        pools.fold(false, |freed, pool| freed | pool.free_idle_slabs())
    }
}

/// One sequence's pages of one class.
#[derive(Clone, Default)]
pub struct Pages {
    /// The block of the first page. Those before it have left the window.
    pub first: usize,
    held: VecDeque<Rc<Piece>>,
}

impl Pages {
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = Address> {
        self.held.iter().map(|page| page.memory().start)
    }

    /// Holds exactly the `kept` blocks, of which those from `written` on are new or shared with no copy.
    fn prepare(&mut self, gpu: &Gpu, pool: &Pool, kept: Range<usize>, written: usize) -> Result<()> {
        self.held.drain(..(kept.start - self.first).min(self.held.len()));
        self.first = kept.start;
        self.held.truncate(kept.len());
        for index in written - self.first..kept.len() {
            match self.held.get_mut(index) {
                Some(page) => pool.unshare(gpu, page)?,
                None => self.held.push_back(pool.take(gpu)?),
            }
        }
        Ok(())
    }
}

/// If a method fails for lack of memory, it can be called again.
#[derive(Clone, Default)]
pub struct State {
    /// For each class.
    pub pages: Vec<Pages>,
    recurrent: Option<Rc<Piece>>,
}

impl State {
    /// Makes the state ready to be written at `positions`, and forgets what they cannot see.
    pub fn prepare(&mut self, gpu: &Gpu, pools: &Pools, positions: Range<usize>) -> Result<()> {
        self.pages.resize_with(pools.classes.len(), Pages::default);
        for (pages, class) in self.pages.iter_mut().zip(&pools.classes).filter(|(_, class)| class.pages.bytes > 0) {
            let first = class.window.map_or(0, |window| (positions.start + 1).saturating_sub(window)) / KV_BLOCK;
            if first < pages.first || pages.first + pages.held.len() < positions.start.div_ceil(KV_BLOCK) {
                return Err(Failure(
                    abi::FAILED,
                    format!("the sequence cannot go on from position {}", positions.start),
                ));
            }
            pages.prepare(gpu, &class.pages, first..positions.end.div_ceil(KV_BLOCK), positions.start / KV_BLOCK)?;
        }
        self.prepare_recurrent(gpu, pools)
    }

    /// Gives a new state the pages for `blocks` of one class, to be filled from the host.
    pub fn hold(&mut self, gpu: &Gpu, pools: &Pools, class: usize, blocks: Range<usize>) -> Result<()> {
        self.pages.resize_with(pools.classes.len(), Pages::default);
        let pages = &mut self.pages[class];
        if !pages.held.is_empty() && pages.first != blocks.start {
            return Err(Failure(abi::FAILED, "sublayers with one window hold different positions".to_owned()));
        }
        pages.prepare(gpu, &pools.classes[class].pages, blocks.clone(), blocks.start)
    }

    pub fn prepare_recurrent(&mut self, gpu: &Gpu, pools: &Pools) -> Result<()> {
        match &mut self.recurrent {
            Some(piece) => pools.recurrent.unshare(gpu, piece),
            None if pools.recurrent.bytes > 0 => {
                gpu.main.zero(self.recurrent.insert(pools.recurrent.take(gpu)?).memory())
            }
            None => Ok(()),
        }
    }

    pub fn recurrent(&self) -> Address {
        self.recurrent.as_ref().map_or(0, |piece| piece.memory().start)
    }
}
