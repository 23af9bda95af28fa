//! The NUMA nodes among which threads, and the rows of each matrix, are shared.

use std::sync::Arc;

use widelane_base::os::{self, CpuSet};

/// Each node's CPUs; none where threads are left to the system.
#[derive(Clone, Default)]
pub struct Nodes(Arc<[CpuSet]>);

impl Nodes {
    pub fn detect(threads: usize) -> Self {
        Self::among(os::numa_nodes(), threads)
    }

    /// Each node gets as many threads and rows as any other, so all must have as many CPUs, and a thread at least.
    pub fn among(nodes: Vec<CpuSet>, threads: usize) -> Self {
        if nodes.len() < 2 {
            return Self::default();
        }
        if threads < nodes.len() || nodes.iter().any(|cpus| cpus.len() != nodes[0].len()) {
            tracing::info!("threads are not pinned, since {} NUMA nodes could not have equal shares", nodes.len());
            return Self::default();
        }
        tracing::debug!("threads and weights are shared among {} NUMA nodes", nodes.len());
        Self(nodes.into())
    }

    pub fn count(&self) -> usize {
        self.0.len().max(1)
    }

    /// Keeps the calling thread on `node`, within which the system still moves it.
    pub fn enter(&self, node: usize) {
        if let Some(Err(error)) = self.0.get(node).map(|cpus| os::pin_thread(cpus)) {
            tracing::warn!("cannot keep a thread on its NUMA node: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equal_nodes_with_a_thread_each_are_used() {
        let count =
            |sizes: &[usize], threads| Nodes::among(sizes.iter().map(|&n| vec![0; n]).collect(), threads).count();
        assert_eq!([count(&[8, 8], 16), count(&[4; 4], 5)], [2, 4]);
        assert_eq!([count(&[], 4), count(&[8], 8), count(&[8, 2], 10), count(&[4; 4], 3)], [1; 4]);
    }
}
