//! The KV cache: pages of 64 positions, taken as it fills and shared between clones until one writes.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::mask::Mask;
use crate::memory::buffer::{Arena, SharedPtr};
use widelane_base::Result;
use widelane_kernels::layout::{HeadLayout, KV_BLOCK};

/// Hands out pages from huge-page slabs, and takes them back for reuse.
#[derive(Default)]
pub struct PagePool(Mutex<Slabs>);

#[derive(Default)]
struct Slabs {
    slabs: Vec<Arena>,
    /// Bytes of the last slab that have been handed out.
    used: usize,
    free_by_size: HashMap<usize, Vec<SharedPtr<u8>>>,
}

impl PagePool {
    /// Untouched memory costs nothing, so a slab is large enough to make new mappings rare.
    const SLAB_BYTES: usize = 32 * Arena::HUGE_PAGE;

    fn lock(&self) -> MutexGuard<'_, Slabs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn zeroed_page(self: &Arc<Self>, len: usize) -> Result<Page> {
        let mut slabs = self.lock();
        if let Some(start) = slabs.free_by_size.get_mut(&len).and_then(Vec::pop) {
            let mut page = Page { start, len, pool: Arc::clone(self) };
            page.bytes_mut().fill(0);
            return Ok(page);
        }
        if slabs.slabs.last().is_none_or(|slab| slabs.used + len > slab.len()) {
            slabs.slabs.push(Arena::new(len.max(Self::SLAB_BYTES))?);
            slabs.used = 0;
        }
        let start = SharedPtr::new(slabs.slabs[slabs.slabs.len() - 1].start().wrapping_add(slabs.used));
        slabs.used += len;
        Ok(Page { start, len, pool: Arc::clone(self) })
    }
}

/// One block of every KV head of one layer.
struct Page {
    start: SharedPtr<u8>,
    len: usize,
    pool: Arc<PagePool>,
}

impl Page {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the pool gave this range to this page alone, and lives as long as the page.
        unsafe { std::slice::from_raw_parts(self.start.at(0), self.len) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `self` is exclusive.
        unsafe { self.start.slice(0, self.len) }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.pool.lock().free_by_size.entry(self.len).or_default().push(self.start);
    }
}

/// One layer's keys and values for one sequence.
#[derive(Clone)]
pub struct KvCache {
    layout: HeadLayout,
    heads: usize,
    mask: Mask,
    pages: VecDeque<Arc<Page>>,
    /// The block of `pages[0]`. Those before it have left the window.
    first_block: usize,
    pool: Arc<PagePool>,
}

impl KvCache {
    pub fn new(layout: HeadLayout, heads: usize, mask: Mask, pool: Arc<PagePool>) -> Self {
        Self { layout, heads, mask, pages: VecDeque::new(), first_block: 0, pool }
    }

    pub(crate) fn layout(&self) -> HeadLayout {
        self.layout
    }

    pub(crate) fn heads(&self) -> usize {
        self.heads
    }

    pub(crate) fn mask(&self) -> Mask {
        self.mask
    }

    /// The pages that are held, each with an identity that clones share.
    pub fn pages(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.pages.iter().map(|page| (Arc::as_ptr(page).addr(), page.bytes()))
    }

    pub fn first_block(&self) -> usize {
        self.first_block
    }

    /// Replaces the contents by `blocks`, each filled by `read` with what [`pages`](Self::pages) gave.
    pub fn restore(&mut self, blocks: Range<usize>, mut read: impl FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.pages.clear();
        self.first_block = blocks.start;
        for _ in blocks {
            let mut page = self.pool.zeroed_page(self.heads * self.layout.bytes())?;
            read(page.bytes_mut())?;
            self.pages.push_back(Arc::new(page));
        }
        Ok(())
    }

    /// Whether all that a query at `position` sees before it is still held, and owes nothing to later positions.
    pub fn can_resume_at(&self, position: usize) -> bool {
        self.mask != Mask::TwoWay && self.mask.first_seen_from(position) / KV_BLOCK >= self.first_block
    }

    pub fn truncate(&mut self, positions: usize) {
        self.pages.truncate(positions.div_ceil(KV_BLOCK).saturating_sub(self.first_block));
    }

    /// Gives `positions` pages that no clone shares, and lets go of those that the first of them cannot see.
    pub(crate) fn prepare(&mut self, positions: Range<usize>) -> Result<()> {
        while self.first_block < self.mask.first_seen_from(positions.start) / KV_BLOCK {
            self.pages.pop_front();
            self.first_block += 1;
        }
        for block in positions.start / KV_BLOCK..positions.end.div_ceil(KV_BLOCK) {
            let fresh = || self.pool.zeroed_page(self.heads * self.layout.bytes());
            match self.pages.get_mut(block - self.first_block) {
                None => self.pages.push_back(Arc::new(fresh()?)),
                Some(shared) => {
                    if Arc::get_mut(shared).is_none() {
                        let mut copy = fresh()?;
                        copy.bytes_mut().copy_from_slice(shared.bytes());
                        *shared = Arc::new(copy);
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn block(&self, head: usize, block: usize) -> Option<&[u8]> {
        let page = self.pages.get(block.checked_sub(self.first_block)?)?;
        Some(&page.bytes()[head * self.layout.bytes()..][..self.layout.bytes()])
    }

    /// Stores one head's key and value, overwriting both slices.
    ///
    /// # Safety
    /// [`prepare`](Self::prepare) must have covered the position since the last clone, and no other thread may use
    /// this head's block.
    pub(crate) unsafe fn store(&self, head: usize, position: usize, key: &mut [f32], value: &mut [f32]) {
        let layout = self.layout;
        assert!(head < self.heads && key.len() == layout.size && value.len() == layout.size);
        let page = &self.pages[position / KV_BLOCK - self.first_block];
        // SAFETY: within the page by the assertion, and exclusive by the caller's promise.
        let block = unsafe { page.start.slice(head * layout.bytes(), layout.bytes()) };
        layout.store(block, position % KV_BLOCK, key, value);
    }
}
