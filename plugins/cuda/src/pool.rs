//! Device memory in pieces of one size, for sequences' state.
//!
//! The driver rounds each allocation up to a granule, which could add more than half to a page of the KV cache. So pages
//! are cut from slabs, each the fewest pages that waste no more than the host is told to plan for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::Result;
use crate::driver::Gpu;
use crate::memory::{GRANULE, Memory, footprint};

/// A slab wastes at most one byte for this many.
const BYTES_FOR_WASTED_BYTE: usize = 16;
/// What the pages that no sequence has taken yet may hold, in the last slabs of two pools: one with a window, and one without.
pub const UNTAKEN_BYTES: usize = 2 * BYTES_FOR_WASTED_BYTE * GRANULE;

/// The most that pages of this size take, with their share of the waste.
pub fn with_waste(page_bytes: usize) -> usize {
    page_bytes + page_bytes.div_ceil(BYTES_FOR_WASTED_BYTE)
}

fn pages_in_slab(page_bytes: usize) -> usize {
    let wastes_little = |&count: &usize| footprint(count * page_bytes) <= count * with_waste(page_bytes);
    (1..usize::MAX).find(wastes_little).expect("the waste is under a granule")
}

/// A part of a slab, which it keeps allocated.
#[derive(Default)]
struct Room {
    memory: Memory,
    slab: Rc<Memory>,
}

/// Pieces that come back are kept, since allocating stalls the device.
#[derive(Default)]
pub struct Pool {
    pub bytes: usize,
    /// Whether a sequence takes many pieces. Otherwise each is a slab of its own.
    is_of_pages: bool,
    spare: Rc<RefCell<Vec<Room>>>,
}

pub struct Piece {
    room: Room,
    home: Rc<RefCell<Vec<Room>>>,
}

impl Piece {
    pub fn memory(&self) -> &Memory {
        &self.room.memory
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.home.borrow_mut().push(std::mem::take(&mut self.room));
    }
}

impl Pool {
    pub fn of_pages() -> Self {
        Self { is_of_pages: true, ..Self::default() }
    }

    /// It may hold what an earlier sequence left.
    pub fn take(&self, gpu: &Gpu) -> Result<Rc<Piece>> {
        let mut spare = self.spare.borrow_mut();
        if spare.is_empty() {
            let count = if self.is_of_pages { pages_in_slab(self.bytes) } else { 1 };
            let slab = Rc::new(gpu.zeroed(count * self.bytes)?);
            let room = |index| Room { memory: slab.part(index * self.bytes, self.bytes), slab: Rc::clone(&slab) };
            spare.extend((0..count).map(room));
        }
        Ok(Rc::new(Piece { room: spare.pop().expect("a slab has a piece"), home: Rc::clone(&self.spare) }))
    }

    pub fn unshare(&self, gpu: &Gpu, piece: &mut Rc<Piece>) -> Result<()> {
        if Rc::strong_count(piece) > 1 {
            let copy = self.take(gpu)?;
            gpu.main.copy(copy.memory(), piece.memory())?;
            *piece = copy;
        }
        Ok(())
    }

    /// Frees the slabs of which no piece is in use, and says whether there were any.
    pub fn free_idle_slabs(&self) -> bool {
        let mut spare = self.spare.borrow_mut();
        let mut in_use = HashMap::new();
        for Room { slab, .. } in spare.iter() {
            *in_use.entry(Rc::as_ptr(slab)).or_insert(Rc::strong_count(slab)) -= 1;
        }
        spare.retain(|room| in_use[&Rc::as_ptr(&room.slab)] > 0);
        in_use.values().any(|&pieces| pieces == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_of_pages_takes_no_more_than_is_planned() {
        for layer in [4 << 10, 48 << 10, 256 << 10] {
            for (layers, pages) in (1..100).flat_map(|layers| [1, 7, 512].map(|pages: usize| (layers, pages))) {
                let count = pages_in_slab(layers * layer);
                let taken = pages.div_ceil(count) * footprint(count * layers * layer);
                let planned = pages * layers * with_waste(layer) + UNTAKEN_BYTES / 2;
                assert!(taken <= planned, "{pages} pages of {layers} layers of {layer} bytes");
            }
        }
    }

    #[test]
    fn a_slab_that_is_in_use_keeps_its_spare_pieces() {
        let (pool, [busy, idle]) = (Pool::of_pages(), [(); 2].map(|()| Rc::new(Memory::default())));
        let room = |slab: &Rc<Memory>| Room { memory: Memory::default(), slab: Rc::clone(slab) };
        pool.spare.borrow_mut().extend([room(&busy), room(&idle), room(&idle)]);
        let piece = Piece { room: room(&busy), home: Rc::clone(&pool.spare) };
        drop((busy, idle));
        let sweep = || (pool.free_idle_slabs(), pool.spare.borrow().len());
        assert_eq!([sweep(), sweep()], [(true, 1), (false, 1)]);
        drop(piece);
        assert_eq!(sweep(), (true, 0));
    }
}
