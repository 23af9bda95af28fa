//! The KV cache: pages of 64 positions, taken as it fills and shared between clones until one writes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::{MmapOptions, MmapRaw};

use super::mask::Mask;
use crate::memory::buffer::{Arena, SharedPtr};
use widelane_base::{Error, Result};
use widelane_kernels::layout::{HeadLayout, KV_BLOCK};

/// A slab counts in full against a limit on address space, so it is small.
const LEAST_SLAB_BYTES: usize = 4 * Arena::HUGE_PAGE;
/// With this many pages in a slab, little of it is left over after the last.
const LEAST_PAGES_IN_A_SLAB: usize = 16;
/// How many empty slabs are kept, so that short sequences can come and go without new mappings.
const SPARE_SLABS: usize = 2;

/// Hands out pages from huge-page slabs, and gives a slab back to the system once it is empty.
///
/// A page names its slab by its index here, so a slab that is given back leaves a gap.
#[derive(Default)]
pub struct PagePool(Mutex<Vec<Option<Slab>>>);

/// One mapping, cut into pages of one size.
struct Slab {
    map: MmapRaw,
    page_bytes: usize,
    /// How many pages have ever been handed out. Those after them are still zeros.
    touched: usize,
    returned: Vec<SharedPtr<u8>>,
}

impl Slab {
    fn new(page_bytes: usize) -> Result<Self> {
        // Linux aligns a mapping of whole huge pages, or else joins it to the one before, so it needs no padding.
        let len = (page_bytes * LEAST_PAGES_IN_A_SLAB).max(LEAST_SLAB_BYTES).next_multiple_of(Arena::HUGE_PAGE);
        let map = MmapRaw::from(MmapOptions::new().len(len).map_anon().map_err(|source| Error::Io {
            context: format!("cannot reserve {} MB of memory", len.div_ceil(1_000_000)),
            source,
        })?);
        widelane_base::os::prefer_huge_pages(&map);
        Ok(Self { map, page_bytes, touched: 0, returned: Vec::new() })
    }

    fn has_page_of(&self, bytes: usize) -> bool {
        self.page_bytes == bytes && (!self.returned.is_empty() || (self.touched + 1) * bytes <= self.map.len())
    }

    fn is_empty(&self) -> bool {
        self.returned.len() == self.touched
    }

    /// A page's start, and whether it has been used before. [`has_page_of`](Self::has_page_of) must hold.
    fn take_page(&mut self) -> (SharedPtr<u8>, bool) {
        if let Some(start) = self.returned.pop() {
            return (start, true);
        }
        let offset = self.touched * self.page_bytes;
        self.touched += 1;
        (SharedPtr::new(self.map.as_mut_ptr().wrapping_add(offset)), false)
    }
}

impl PagePool {
    fn lock(&self) -> MutexGuard<'_, Vec<Option<Slab>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn zeroed_page(self: &Arc<Self>, len: usize) -> Result<Page> {
        let mut slabs = self.lock();
        // Taking from the first slab that has room lets the later ones become empty.
        let slab = match slabs.iter().position(|slab| slab.as_ref().is_some_and(|slab| slab.has_page_of(len))) {
            Some(index) => index,
            None => add_slab(&mut slabs, len)?,
        };
        let (start, used_before) = slabs[slab].as_mut().expect("the slab was just found or added").take_page();
        drop(slabs);
        let mut page = Page { start, len, slab, pool: Arc::clone(self) };
        if used_before {
            page.bytes_mut().fill(0);
        }
        Ok(page)
    }

    fn take_back(&self, page: &Page) {
        let mut slabs = self.lock();
        let slab = slabs[page.slab].as_mut().expect("a slab stays until its pages are back");
        slab.returned.push(page.start);
        if slab.is_empty() {
            release_empty_slabs(&mut slabs, SPARE_SLABS);
        }
    }
}

/// Maps a slab in place of any that are empty, which are cut for another size, and returns its index.
fn add_slab(slabs: &mut Vec<Option<Slab>>, page_bytes: usize) -> Result<usize> {
    release_empty_slabs(slabs, 0);
    let index = slabs.iter().position(Option::is_none).unwrap_or(slabs.len());
    slabs.resize_with(slabs.len().max(index + 1), || None);
    slabs[index] = Some(Slab::new(page_bytes)?);
    Ok(index)
}

fn release_empty_slabs(slabs: &mut [Option<Slab>], kept: usize) {
    slabs.iter_mut().filter(|slab| slab.as_ref().is_some_and(Slab::is_empty)).skip(kept).for_each(|slab| *slab = None);
}

/// One block of every KV head of one layer.
struct Page {
    start: SharedPtr<u8>,
    len: usize,
    slab: usize,
    pool: Arc<PagePool>,
}

impl Page {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the pool gave this range to this page alone, and keeps the slab until the page is back.
        unsafe { std::slice::from_raw_parts(self.start.at(0), self.len) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `self` is exclusive.
        unsafe { self.start.slice(0, self.len) }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.pool.take_back(self);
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

    /// Where the same pages start. Those that [`prepare`](Self::prepare) or [`restore`](Self::restore) has covered since
    /// the last clone may be written through these.
    pub fn page_starts(&mut self) -> impl Iterator<Item = *mut u8> {
        self.pages.iter().map(|page| page.start.at(0))
    }

    pub fn first_block(&self) -> usize {
        self.first_block
    }

    /// The first block that the query at `position` sees.
    pub fn first_block_seen_from(&self, position: usize) -> usize {
        self.mask.first_seen_from(position) / KV_BLOCK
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
        self.mask != Mask::TwoWay && self.first_block_seen_from(position) >= self.first_block
    }

    pub fn truncate(&mut self, positions: usize) {
        self.pages.truncate(positions.div_ceil(KV_BLOCK).saturating_sub(self.first_block));
    }

    /// Gives `positions` pages that no clone shares, and lets go of those that the first of them cannot see.
    pub fn prepare(&mut self, positions: Range<usize>) -> Result<()> {
        while self.first_block < self.first_block_seen_from(positions.start) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_zeroed_and_distinct_and_empty_slabs_go_back() {
        const BYTES: usize = 192 << 10;
        let pool = Arc::<PagePool>::default();
        let slabs = || pool.lock().iter().flatten().count();
        let filled = |mark: u8| {
            let mut page = pool.zeroed_page(BYTES).unwrap();
            assert!(page.bytes() == [0; BYTES]);
            page.bytes_mut().fill(mark);
            (mark, page)
        };
        let mut pages: Vec<_> = (1..=200).map(filled).collect();
        assert_eq!(slabs(), 5);
        pages.retain(|(mark, _)| mark % 2 == 0);
        pages.extend((201..=255).map(filled));
        assert_eq!(slabs(), 5);
        assert!(pages.iter().all(|(mark, page)| page.bytes() == [*mark; BYTES]));

        pages.truncate(1);
        assert_eq!(slabs(), 1 + SPARE_SLABS);
        let _of_another_size = pool.zeroed_page(BYTES / 3).unwrap();
        assert_eq!(slabs(), 2);
        assert!(pages[0].1.bytes() == [2; BYTES]);
    }
}
