//! An indexer's keys: one in f32 for each group of positions, in panels that clones share until one writes.

use std::sync::Arc;

use super::buffer::Buffer;
use widelane_kernels::layout::PANEL_ROWS;

#[derive(Clone)]
pub struct PooledKeys {
    size: usize,
    /// Each has the first value of 32 keys, then their second, and so on. Keys past the last hold anything.
    panels: Vec<Arc<Buffer>>,
}

impl PooledKeys {
    /// For keys of `size` values.
    pub fn new(size: usize) -> Self {
        Self { size, panels: Vec::new() }
    }

    /// The memory that so many keys take.
    pub fn bytes_for(size: usize, keys: usize) -> usize {
        keys.next_multiple_of(PANEL_ROWS) * size * size_of::<f32>()
    }

    /// Sets the key of `group`, which must not be past the first that is lacking, and forgets later ones.
    pub fn set(&mut self, group: usize, key: &[f32]) {
        assert!(key.len() == self.size && group / PANEL_ROWS <= self.panels.len());
        self.panels.resize_with(group / PANEL_ROWS + 1, || Arc::new(Buffer::zeroed(PANEL_ROWS * key.len())));
        let lines = Arc::make_mut(&mut self.panels[group / PANEL_ROWS]).as_chunks_mut::<PANEL_ROWS>().0;
        lines.iter_mut().zip(key).for_each(|(line, value)| line[group % PANEL_ROWS] = *value);
    }

    pub fn get(&self, group: usize) -> impl Iterator<Item = f32> {
        self.panels[group / PANEL_ROWS][group % PANEL_ROWS..].iter().step_by(PANEL_ROWS).copied()
    }

    /// The panels, each with an identity that clones share.
    pub fn panels(&self) -> impl ExactSizeIterator<Item = (usize, &[f32])> {
        self.panels.iter().map(|panel| (Arc::as_ptr(panel).addr(), &panel[..]))
    }
}
