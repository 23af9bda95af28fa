//! Packs matrices from the file, in parallel.

use std::ops::Range;
use std::sync::Arc;

use crate::drivers::cpu::Cpu;
use crate::memory::buffer::Arena;
use crate::weights::deal::{Panels, Split};
use crate::weights::matrix::Matrix;
use crate::weights::store::{Packed, Shape, Store};
use widelane_base::Result;

/// The file's pages are released after about this much is packed, which bounds what is held twice.
const RELEASE_BYTES: usize = 4 << 20;

impl Cpu {
    /// Packs the matrices into one arena, with each NUMA node's rows apart. Of a stack of experts, only the first
    /// `share_of_experts` get panels. `progress` is told of the bytes as they are done.
    pub fn pack(
        &mut self,
        matrices: &mut [&mut Matrix],
        share_of_experts: f64,
        progress: impl FnMut(usize),
    ) -> Result<()> {
        self.pack_for_nodes(self.pool.nodes(), matrices, share_of_experts, progress)
    }

    /// Packs the matrices into one arena, each whole and in one piece.
    pub fn pack_for_device(&mut self, matrices: &mut [&mut Matrix]) -> Result<()> {
        self.pack_for_nodes(1, matrices, 1.0, |_| ())
    }

    fn pack_for_nodes(
        &mut self,
        nodes: usize,
        matrices: &mut [&mut Matrix],
        share_of_experts: f64,
        mut progress: impl FnMut(usize),
    ) -> Result<()> {
        let shape_of = |matrix: &Matrix| Shape {
            split: Split { panels: matrix.panels(), nodes },
            panel_bytes: matrix.panel_bytes(),
            slots: match matrix.experts() {
                all if !matrix.is_routed() => all,
                experts => experts.min((share_of_experts * experts as f64) as usize),
            },
        };
        let region: usize = matrices.iter().map(|matrix| shape_of(matrix).bytes_in_region()).sum();
        // A page lies on the node that first writes it, so regions share none.
        let region = if nodes > 1 { region.next_multiple_of(Arena::HUGE_PAGE) } else { region };
        let arena = Arc::new(Arena::new(nodes * region)?);
        let mut offset = 0;
        self.begin_pass(1);
        for matrix in matrices {
            let shape = shape_of(matrix);
            let store = Store::new(Packed { arena: Arc::clone(&arena), offset }, shape, matrix.experts());
            // SAFETY: the store is new, and its place in the arena is its own.
            unsafe { self.fill_slots(matrix, &store, 0..shape.slots, 0) };
            // Reading one page maps its neighbours, some of which another item had just released.
            matrix.tensor().release(0..matrix.tensor().bytes().len());
            matrix.store = Some(store);
            offset += shape.bytes_in_region();
            progress(matrix.packed_bytes());
        }
        Ok(())
    }

    /// Gives the slot of the expert `leaver` to `newcomer`. Panics unless the first has one and the second has none.
    pub fn replace_expert(&mut self, matrix: &Matrix, leaver: usize, newcomer: usize) {
        let store = matrix.store.as_ref().expect("some experts are packed");
        let mut tenancy = store.lock_tenancy().expect("not all experts are packed");
        assert!(tenancy[newcomer].is_none());
        let slot = tenancy[leaver].take().expect("the leaver is packed");
        // SAFETY: whoever else would use the slot must have the lock.
        unsafe { self.fill_slots(matrix, store, slot..slot + 1, newcomer) };
        tenancy[newcomer] = Some(slot);
    }

    /// Packs consecutive experts into `slots`, and releases the file's pages on the way. The items go node by node, as
    /// in a product, so that a region is first written by the threads that will read it.
    ///
    /// # Safety
    /// `store` must have the shape of `matrix`, and nothing else may use those slots meanwhile.
    unsafe fn fill_slots(&mut self, matrix: &Matrix, store: &Store, slots: Range<usize>, first_expert: usize) {
        let (split, bytes) = (store.split(), matrix.panel_bytes());
        let in_node = slots.len() * split.longest();
        let items = (in_node * bytes).div_ceil(RELEASE_BYTES).next_multiple_of(self.pool.active());
        self.pool.run(split.nodes * items, &|item, _| {
            let (run, item) = (split.of_node(item / items), item % items);
            let mut read: Option<Range<usize>> = None;
            for index in item * in_node / items..(item + 1) * in_node / items {
                let (nth, panel) = (index / split.longest(), run.start + index % split.longest());
                if run.contains(&panel) {
                    // SAFETY: the store has room for the panel, and it belongs to this item alone.
                    let room =
                        unsafe { std::slice::from_raw_parts_mut(store.address(slots.start + nth, panel), bytes) };
                    matrix.pack(first_expert + nth, panel, room);
                    let range = matrix.panel_range(first_expert + nth, panel);
                    read = Some(read.map_or(range.start, |read| read.start)..range.end);
                }
            }
            matrix.tensor().release(read.unwrap_or_default());
        });
    }

    /// Asks the system to start reading those experts of the matrices that have no panels, in the order of their use.
    pub fn request_experts(&mut self, matrices: &[&Matrix], experts: &[usize]) {
        self.pool.run(matrices.len() * experts.len(), &|item, _| {
            let (matrix, expert) = (matrices[item / experts.len()], experts[item % experts.len()]);
            if !matrix.has_panels(expert) {
                matrix.tensor().request(matrix.file_range(expert, 0..matrix.rows()));
            }
        });
    }
}

impl Matrix {
    pub fn has_panels(&self, expert: usize) -> bool {
        self.store.as_ref().is_some_and(|store| store.find(expert, Panels::only(0)).is_some())
    }
}
