//! Which of a matrix's panels each item of a parallel loop takes.

use std::ops::Range;

use widelane_kernels::STREAMS;

/// With fewer items than this for each thread, one late thread would hold up the rest.
const LEAST_ITEMS_IN_SHARE: usize = 2;

/// The panels of one kernel call.
#[derive(Clone, Copy)]
pub struct Panels {
    pub first: usize,
    pub stride: usize,
    /// One, or [`STREAMS`].
    pub count: usize,
}

impl Panels {
    pub fn only(first: usize) -> Self {
        Self { first, stride: 0, count: 1 }
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| self.first + index * self.stride)
    }
}

/// A matrix's panels, in one run for each NUMA node. Packing and dealing both go by it.
#[derive(Clone, Copy)]
pub struct Split {
    pub panels: usize,
    pub nodes: usize,
}

impl Split {
    pub fn of_node(self, node: usize) -> Range<usize> {
        node * self.panels / self.nodes..(node + 1) * self.panels / self.nodes
    }

    pub fn node_of(self, panel: usize) -> usize {
        ((panel + 1) * self.nodes - 1) / self.panels
    }

    /// The length of the longest run. The others are at most one shorter.
    pub fn longest(self) -> usize {
        self.panels.div_ceil(self.nodes)
    }
}

/// A thread's share of a node's panels is cut into [`STREAMS`] parts, and an item takes the next panel of each. So
/// each part is read front to back, as one stream. Panels that are left over go one to an item.
#[derive(Clone, Copy)]
pub struct Deal {
    split: Split,
    /// A node's items that have several panels, and how many of those are in a share.
    bundles: usize,
    in_share: usize,
}

impl Deal {
    /// `share` is the panels that one thread has in the whole loop, or 0 to give each panel an item.
    pub fn new(split: Split, share: usize) -> Self {
        let shortest = split.panels / split.nodes;
        let in_share = shortest.min(share) / STREAMS;
        Self { split, bundles: if in_share >= LEAST_ITEMS_IN_SHARE { shortest / STREAMS } else { 0 }, in_share }
    }

    /// The items of each node.
    pub fn items(self) -> usize {
        self.split.longest() - self.bundles * (STREAMS - 1)
    }

    /// The last item of a node with a shorter run has none.
    pub fn panels(self, node: usize, item: usize) -> Option<Panels> {
        let run = self.split.of_node(node);
        if item >= self.bundles {
            let panel = run.start + item + self.bundles * (STREAMS - 1);
            return run.contains(&panel).then_some(Panels::only(panel));
        }
        let (before, within) = (item - item % self.in_share, item % self.in_share);
        let stride = self.in_share.min(self.bundles - before);
        Some(Panels { first: run.start + before * STREAMS + within, stride, count: STREAMS })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_panel_is_dealt_once_to_the_node_that_holds_it() {
        for split in (1..70).flat_map(|panels| (1..=4).map(move |nodes| Split { panels, nodes })) {
            for deal in (0..80).map(|share| Deal::new(split, share)) {
                let items = (0..split.nodes).flat_map(|node| (0..deal.items()).map(move |item| (node, item)));
                let with_node = |(node, item)| Some(deal.panels(node, item)?.iter().map(move |panel| (panel, node)));
                let mut dealt = Vec::from_iter(items.filter_map(with_node).flatten());
                dealt.sort_unstable();
                assert_eq!(dealt, Vec::from_iter((0..split.panels).map(|panel| (panel, split.node_of(panel)))));
            }
        }
        let ninth = Deal::new(Split { panels: 64, nodes: 1 }, 32).panels(0, 9).unwrap();
        assert_eq!(Vec::from_iter(ninth.iter()), [33, 41, 49, 57]);
    }
}
