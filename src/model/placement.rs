//! Which layers, and whether the head, are on a plugin's device.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use super::network::{Network, Owner};
use super::state::{Blanks, Rewind, State};
use super::sublayer::Sublayer;
use crate::cpu::{KV_BLOCK, Matrix};
use crate::offload::abi::Cost;
use crate::offload::{Device, Survey};

/// By default, everything is on the host.
#[derive(Default)]
pub struct Placement {
    pub device: Option<Arc<Device>>,
    /// The layers on the device.
    pub layers: BTreeMap<usize, Cost>,
    /// The same layers, as runs of consecutive ones.
    pub runs: Vec<Range<usize>>,
    pub head: bool,
    /// Why a layer stayed on the host.
    pub kept: BTreeMap<usize, String>,
    /// Why the head is where it is.
    pub head_reason: String,
    pub survey: Survey,
}

impl Placement {
    pub fn is_on_device(&self, owner: Owner) -> bool {
        match owner {
            Owner::Embedding => false,
            Owner::Layer(layer) => self.layers.contains_key(&layer),
            Owner::Head => self.head,
        }
    }

    /// Why `owner` is where it is; empty if no plugin was tried, or a layer was taken.
    pub fn reason(&self, owner: Owner) -> &str {
        match owner {
            Owner::Embedding => "",
            Owner::Layer(layer) => self.kept.get(&layer).map_or("", String::as_str),
            Owner::Head => &self.head_reason,
        }
    }

    pub fn host_matrices<'a>(&self, network: &'a Network) -> impl Iterator<Item = &'a Matrix> {
        network.matrices_by_owner().filter(|&(owner, _)| !self.is_on_device(owner)).map(|(_, matrix)| matrix)
    }

    pub fn host_sublayers<'a>(&self, network: &'a Network) -> impl Iterator<Item = &'a Sublayer> {
        let layers = network.layers.iter().enumerate();
        layers.filter(|(index, _)| !self.layers.contains_key(index)).flat_map(|(_, layer)| layer)
    }

    /// Each sublayer's state in an empty sequence.
    pub fn empty_states(&self, network: &Network, mut blanks: Blanks) -> Vec<Option<Box<dyn State>>> {
        let mut states = Vec::new();
        for (index, layer) in network.layers.iter().enumerate() {
            states.extend(layer.iter().map(|Sublayer { body, .. }| match self.layers.get(&index) {
                None => body.empty_state(&mut blanks),
                Some(cost) => Some(Box::new(OnDevice {
                    rewind: body.rewind()?,
                    fixed_bytes: body.state_bytes(0, 0, blanks.kv_type) as usize,
                    token_bytes: cost.token_bytes as usize,
                }) as _),
            }));
        }
        states
    }
}

/// Stands for a state that the device holds, where it takes about these bytes.
#[derive(Clone)]
struct OnDevice {
    rewind: Rewind,
    fixed_bytes: usize,
    token_bytes: usize,
}

impl State for OnDevice {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    /// The interface has a plugin keep every position of a window too.
    fn can_go_back(&self, _len: usize) -> bool {
        self.rewind != Rewind::Never
    }

    /// The device learns of it from the position of the next pass.
    fn go_back(&mut self, _len: usize) {}

    fn bytes_held(&self, tokens: usize, _: &mut dyn FnMut(usize) -> bool) -> usize {
        self.fixed_bytes + self.token_bytes * tokens.next_multiple_of(KV_BLOCK)
    }

    fn store(&self, _: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        Err(not_storable())
    }

    fn restore(&mut self, _tokens: usize, _: &mut dyn Read) -> io::Result<()> {
        Err(not_storable())
    }
}

fn not_storable() -> io::Error {
    io::Error::other("layers on a device cannot be kept on disk; --offload-layers 0 keeps them on the host")
}
