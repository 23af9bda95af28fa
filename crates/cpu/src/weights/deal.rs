//! Which of a matrix's panels each item of a parallel loop takes.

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

/// A thread's share of consecutive panels is cut into [`STREAMS`] parts, and an item takes the next panel of each. So
/// each part is read front to back, as one stream. Panels that are left over go one to an item.
#[derive(Clone, Copy)]
pub struct Deal {
    panels: usize,
    /// The items that have several panels, and how many of those are in a share.
    bundles: usize,
    in_share: usize,
}

impl Deal {
    /// `share` is the panels that one thread has in the whole loop, or 0 to give each panel an item.
    pub fn new(panels: usize, share: usize) -> Self {
        let in_share = panels.min(share) / STREAMS;
        Self { panels, bundles: if in_share >= LEAST_ITEMS_IN_SHARE { panels / STREAMS } else { 0 }, in_share }
    }

    pub fn items(self) -> usize {
        self.panels - self.bundles * (STREAMS - 1)
    }

    pub fn panels(self, item: usize) -> Panels {
        if item >= self.bundles {
            return Panels::only(item + self.bundles * (STREAMS - 1));
        }
        let (before, within) = (item - item % self.in_share, item % self.in_share);
        Panels { first: before * STREAMS + within, stride: self.in_share.min(self.bundles - before), count: STREAMS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_panel_is_dealt_once() {
        for (panels, share) in (1..70).flat_map(|panels| (0..80).map(move |share| (panels, share))) {
            let deal = Deal::new(panels, share);
            let mut dealt: Vec<_> = (0..deal.items()).flat_map(|item| deal.panels(item).iter()).collect();
            dealt.sort_unstable();
            assert_eq!(dealt, Vec::from_iter(0..panels), "{panels} panels, {share} in a share");
        }
        assert_eq!(Vec::from_iter(Deal::new(64, 32).panels(9).iter()), [33, 41, 49, 57]);
    }
}
