//! Where a matrix's packed panels lie.
//!
//! An arena has a region for each NUMA node, and a matrix has the same place in each. A *slot* holds one expert: in each
//! region, that node's run of its panels. With one node and a slot for every expert, the panels are simply in order.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::memory::buffer::Arena;
use crate::weights::deal::{Panels, Split};
use widelane_kernels::layout::CACHE_LINE;

/// The start of a matrix's panels. They stay there for as long as this or a clone of it lives.
#[derive(Clone)]
pub struct Packed {
    pub(super) arena: Arc<Arena>,
    pub(super) offset: usize,
}

impl Packed {
    pub fn start(&self) -> *const u8 {
        self.arena.start().wrapping_add(self.offset)
    }

    /// The start and the length of the whole pages that hold all the matrices that were packed together.
    pub fn pages(&self) -> (*const u8, usize) {
        (self.arena.start(), self.arena.len().next_multiple_of(Arena::LEAST_PAGE))
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub split: Split,
    pub panel_bytes: usize,
    pub slots: usize,
}

impl Shape {
    pub fn bytes_in_region(self) -> usize {
        (self.slots * self.split.longest() * self.panel_bytes).next_multiple_of(CACHE_LINE)
    }
}

/// For each expert, the slot that it has now.
type Tenancy = Vec<Option<usize>>;

pub struct Store {
    packed: Packed,
    shape: Shape,
    /// Where there are fewer slots than experts. Whoever reads or writes a slot's panels holds the lock likewise.
    tenancy: Option<RwLock<Tenancy>>,
}

/// Panels that nothing overwrites while this lives.
pub struct Held<'a> {
    pub first: *const u8,
    _lock: Option<RwLockReadGuard<'a, Tenancy>>,
}

impl Store {
    /// The slots are for the first of the `experts`.
    pub fn new(packed: Packed, shape: Shape, experts: usize) -> Self {
        let first_ones = || (0..experts).map(|expert| (expert < shape.slots).then_some(expert)).collect();
        Self { packed, shape, tenancy: (shape.slots < experts).then(|| RwLock::new(first_ones())) }
    }

    pub fn arena(&self) -> &Arena {
        &self.packed.arena
    }

    pub fn slots(&self) -> usize {
        self.shape.slots
    }

    pub fn split(&self) -> Split {
        self.shape.split
    }

    pub fn in_one_piece(&self) -> Option<&Packed> {
        (self.shape.split.nodes == 1 && self.tenancy.is_none()).then_some(&self.packed)
    }

    pub fn address(&self, slot: usize, panel: usize) -> *mut u8 {
        let Shape { split, panel_bytes, slots } = self.shape;
        assert!(slot < slots && panel < split.panels);
        let node = split.node_of(panel);
        let within = (slot * split.longest() + panel - split.of_node(node).start) * panel_bytes;
        self.arena().start().wrapping_add(node * (self.arena().len() / split.nodes) + self.packed.offset + within)
    }

    /// The panels of `expert`, which must be those of one node, if it has a slot.
    pub fn find(&self, expert: usize, panels: Panels) -> Option<Held<'_>> {
        let split = self.shape.split;
        assert!(panels.count == 1 || panels.iter().all(|panel| split.node_of(panel) == split.node_of(panels.first)));
        let lock = self.tenancy.as_ref().map(|tenancy| tenancy.read().unwrap_or_else(PoisonError::into_inner));
        let slot = lock.as_ref().map_or(Some(expert), |tenancy| tenancy[expert])?;
        Some(Held { first: self.address(slot, panels.first), _lock: lock })
    }

    /// The right to give slots to other experts, if some have none.
    pub fn lock_tenancy(&self) -> Option<RwLockWriteGuard<'_, Tenancy>> {
        self.tenancy.as_ref().map(|tenancy| tenancy.write().unwrap_or_else(PoisonError::into_inner))
    }
}
