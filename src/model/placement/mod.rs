//! Which sublayers, and whether the head, are on a plugin's device; and how they get there and run.

mod described;
mod on_device;
mod placer;
mod plan;
mod summary;
mod timing;
mod trip;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub use placer::place;
pub use trip::{apply_head, run_on};

use self::on_device::OnDevice;
use super::network::{Network, Owner};
use super::state::{Blanks, State};
use super::sublayer::Sublayer;
use crate::cpu::Matrix;
use crate::offload::{Device, Place, Survey};

/// By default, everything is on the host.
#[derive(Default)]
pub struct Placement {
    pub device: Option<Arc<Device>>,
    /// The sublayers that the device runs in some or all passes.
    lodgers: BTreeMap<usize, Lodger>,
    /// A pass of at least this many rows takes the visitors to the device.
    pub streams_from: Option<usize>,
    pub head: bool,
    /// Why a sublayer stayed on the host, or only visits.
    kept: BTreeMap<usize, String>,
    /// Why the head is where it is.
    head_reason: String,
    pub survey: Survey,
}

#[derive(Clone, Copy)]
struct Lodger {
    place: Place,
    /// What the plugin says that each token's state takes.
    token_bytes: u64,
}

impl Placement {
    /// `None` if the device never runs it.
    pub fn place_of(&self, owner: Owner) -> Option<Place> {
        match owner {
            Owner::Embedding => None,
            Owner::Sublayer(index) => {
                self.lodgers.get(&index).map(|it| if it.place == Place::Visitor { it.place } else { Place::Resident })
            }
            Owner::Experts(index) => self.lodgers.get(&index).map(|it| it.place),
            Owner::Head => self.head.then_some(Place::Resident),
        }
    }

    /// Whether the device alone has its weights.
    pub fn is_on_device(&self, owner: Owner) -> bool {
        self.place_of(owner) == Some(Place::Resident)
    }

    pub fn keeps_state_on_host(&self, sublayer: usize) -> bool {
        !self.is_on_device(Owner::Sublayer(sublayer))
    }

    /// Whether the host has the sublayer's state, or can get a copy of it.
    pub fn lets_host_read(&self, sublayer: usize) -> bool {
        self.keeps_state_on_host(sublayer) || self.device.as_ref().is_some_and(|device| device.takes_sublayers())
    }

    fn count(&self, place: Place) -> usize {
        self.lodgers.values().filter(|lodger| lodger.place == place).count()
    }

    /// Whether long passes send weights to the device.
    pub fn streams(&self) -> bool {
        self.count(Place::Resident) < self.lodgers.len()
    }

    /// Whether a pass of `rows` takes the sublayer to the device.
    fn goes(&self, sublayer: usize, rows: usize) -> bool {
        let visitors_go = self.streams_from.is_some_and(|least| rows >= least);
        self.lodgers.get(&sublayer).is_some_and(|it| visitors_go || it.place != Place::Visitor)
    }

    /// The sublayers from `first` on that a pass of `rows` takes to the device in one trip, which may be none.
    pub fn run_from(&self, first: usize, rows: usize) -> Range<usize> {
        first..first + (first..).take_while(|&sublayer| self.goes(sublayer, rows)).count()
    }

    /// The last sublayer that a pass of `rows` takes to the device.
    pub fn last_to_go(&self, rows: usize) -> Option<usize> {
        self.lodgers.keys().copied().rfind(|&sublayer| self.goes(sublayer, rows))
    }

    /// Why `owner` is where it is; empty if no plugin was tried, or a sublayer was taken.
    pub fn reason(&self, owner: Owner) -> &str {
        match owner {
            Owner::Embedding => "",
            Owner::Experts(_) if self.place_of(owner) == Some(Place::Shared) => "shared by the device and the CPU",
            Owner::Sublayer(index) | Owner::Experts(index) => self.kept.get(&index).map_or("", String::as_str),
            Owner::Head => &self.head_reason,
        }
    }

    pub fn host_matrices<'a>(&self, network: &'a Network) -> impl Iterator<Item = &'a Matrix> {
        network.matrices_by_owner().filter(|&(owner, _)| !self.is_on_device(owner)).map(|(_, matrix)| matrix)
    }

    /// Those whose states the host keeps.
    pub fn host_sublayers<'a>(&self, network: &'a Network) -> impl Iterator<Item = &'a Sublayer> {
        network.sublayers().filter(|sublayer| self.keeps_state_on_host(sublayer.index))
    }

    /// Each sublayer's state in an empty sequence.
    pub fn empty_states(&self, network: &Network, blanks: &mut Blanks) -> Vec<Option<Box<dyn State>>> {
        let state =
            |sublayer: &Sublayer| match self.device.as_ref().filter(|_| !self.keeps_state_on_host(sublayer.index)) {
                None => sublayer.body.empty_state(blanks),
                Some(device) => {
                    Some(Box::new(OnDevice::new(device, sublayer, self.lodgers[&sublayer.index].token_bytes, blanks)?)
                        as _)
                }
            };
        network.sublayers().map(state).collect()
    }
}
