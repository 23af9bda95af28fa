//! How a pass of one row reads some of its misses straight from the host's memory, while the host runs the others.

use super::Mixture;
use crate::arguments::{Fetch, GROUP, Stack};
use crate::driver::Address;
use crate::kernel::{Kernel, Launch};
use crate::memory::Locked;
use crate::sublayer::Experts;

#[derive(Clone, Copy)]
pub struct Fetching {
    /// Bit k is for the kth miss.
    pub misses: u32,
    /// Where the experts are put.
    pub room: Address,
    /// The host's gate, up and down, as the device addresses them.
    panels: [Address; 3],
}

impl Fetching {
    /// For `count` misses if all of a token's picks miss. `None` if the host's panels are not pinned.
    pub fn new(mixture: &Mixture, count: usize, room: Address) -> Option<Self> {
        let [gate, up, down] = as_three(mixture.sources.as_ref()?).map(|source| Locked::address_of(source.panels));
        Some(Self { misses: spread(count.min(mixture.used), mixture.used), room, panels: [gate?, up?, down?] })
    }

    /// Fetches the experts whose numbers are `listed` there.
    pub fn launch(&self, experts: &Experts, listed: Address) -> Launch {
        let (matrices, mut blocks) = (as_three(&experts.routed.matrices()), 0);
        let stacks = std::array::from_fn(|index| {
            let (matrix, first_block) = (matrices[index], blocks as u32);
            if index > 0 || experts.routed.inputs.len() > 1 {
                blocks += matrix.panels() * matrix.depth.div_ceil(GROUP);
            }
            let (panels, panels_in_expert, depth) = (self.panels[index], matrix.panels() as u32, matrix.depth as u32);
            Stack { panels, offset: matrix.tiles, panels_in_expert, depth, first_block, padding: 0 }
        });
        let job = Fetch { stacks, experts: listed, room: self.room, expert_bytes: experts.expert_bytes as u64 };
        let (types, places) = (matrices.map(|matrix| matrix.ty), self.misses.count_ones() as usize);
        let group_bytes = types.iter().map(|ty| ty.panel_bytes(GROUP)).max().unwrap_or(0);
        Launch::new(Kernel::Fetch(types), [blocks, places, 1], 32, &job).sharing(group_bytes)
    }
}

/// An expert's gate, up and down. Where it has no gate, the up matrix stands in.
fn as_three<T: Copy>(parts: &[T]) -> [T; 3] {
    [parts[0], parts[parts.len() - 2], parts[parts.len() - 1]]
}

/// `chosen` of the lowest `all` bits, so placed that any number of low bits has about that share set.
fn spread(chosen: usize, all: usize) -> u32 {
    let among = |first: usize| (first * chosen + all / 2) / all;
    (0..all).map(|bit| u32::from(among(bit + 1) > among(bit)) << bit).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fetches_are_spread_over_a_tokens_misses() {
        assert_eq!([0, 3, 4, 8].map(|chosen| spread(chosen, 8)), [0, 0b0100_1010, 0b0101_0101, 255]);
        assert_eq!(spread(32, 32), u32::MAX);
    }
}
