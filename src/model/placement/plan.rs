//! Decides what a device's memory is spent on.
//!
//! What every token reads comes first: layers without their routed experts, from the last one back, so that they and
//! the head make one trip. Experts stay there only if all of them fit, and otherwise share what is left as a cache. The
//! layers that did not fit visit the device in long passes.

use std::ops::Range;

use super::{Lodger, Placement, described};
use crate::model::memory::LEAST_DEFAULT_CONTEXT;
use crate::model::network::Network;
use crate::model::options::LoadOptions;
use crate::offload::abi::Cost;
use crate::offload::{Device, HeadPlacement, LayerCost, Place};
use crate::{Error, Result};

const NO_ROOM: &str = "the device has too little memory";

/// What some part of a plan takes of the device's memory.
#[derive(Clone, Copy, Default)]
pub struct Load(pub Cost);

impl Load {
    fn with(self, cost: Cost) -> Self {
        Self(Cost {
            fixed_bytes: self.0.fixed_bytes.saturating_add(cost.fixed_bytes),
            token_bytes: self.0.token_bytes.saturating_add(cost.token_bytes),
            working_bytes: self.0.working_bytes.max(cost.working_bytes),
        })
    }

    /// The longest context that fits in `free` bytes.
    pub fn context_within(self, free: u64) -> usize {
        let left = free.checked_sub(self.0.fixed_bytes.saturating_add(self.0.working_bytes));
        left.map_or(0, |left| left.checked_div(self.0.token_bytes).unwrap_or(u64::MAX).try_into().unwrap_or(usize::MAX))
    }

    pub fn bytes(self, context: usize) -> u64 {
        let state = self.0.token_bytes.saturating_mul(context as u64);
        state.saturating_add(self.0.fixed_bytes).saturating_add(self.0.working_bytes)
    }
}

pub struct Plan {
    /// A head that is placed by timing may stay on the host, so here it does, and the host's budget keeps room for it.
    pub placement: Placement,
    pub load: Load,
    pub head_fits: bool,
    /// The context that was planned for.
    pub context: usize,
}

/// Layers that go to the device together or not at all, since the later ones read the earlier ones' caches.
struct Unit {
    layers: Range<usize>,
    /// For each layer; or why the device cannot have one of them.
    costs: Result<Vec<LayerCost>, String>,
}

pub struct Planner<'a> {
    options: &'a LoadOptions,
    /// From the last one back.
    units: Vec<Unit>,
    head: Result<Cost, String>,
    can_share: bool,
    context: usize,
}

impl<'a> Planner<'a> {
    pub fn new(network: &Network, options: &'a LoadOptions, device: &Device) -> Result<Self> {
        let usual = network.trained_context.min(LEAST_DEFAULT_CONTEXT).min(device.longest_context);
        let context = options.context.unwrap_or(usual);
        let check = |layer: usize| match described::layer(network, layer) {
            Err(feature) => Ok(Err(format!("plugins take no layers with {feature}"))),
            Ok(_) if context > device.longest_context => Ok(Err(format!(
                "{} holds a context of at most {}; lower --context",
                device.name, device.longest_context
            ))),
            Ok(parts) => device.check_layer(layer, &parts),
        };
        let unit = |layers: Range<usize>| Ok(Unit { costs: layers.clone().map(check).collect::<Result<_>>()?, layers });
        let units = tied_layers(network).into_iter().map(unit).collect::<Result<_>>()?;
        let head = match options.offload.head {
            HeadPlacement::Host => Err("--offload-head is host".to_owned()),
            _ => match described::head(network) {
                Ok(head) => device.check_head(&head)?,
                Err(feature) => Err(format!("the plugin interface cannot describe a head with {feature}")),
            },
        };
        Ok(Self { options, units, head, can_share: device.link_bytes_per_second.is_some(), context })
    }

    /// Visitors need `visitors_allowed`, which says that the host has room to keep them packed.
    pub fn plan(&self, free: u64, visitors_allowed: bool) -> Result<Plan> {
        let mut place = Place::Resident;
        let mut plan = self.fill(free, place, Load::default())?;
        if !self.can_share {
            return Ok(plan);
        }
        if plan.placement.kept.values().any(|reason| reason == NO_ROOM) || plan.placement.head_reason == NO_ROOM {
            place = Place::Shared;
            plan = self.fill(free, place, Load::default())?;
        }
        if !visitors_allowed || self.options.offload.layers == Some(0) || self.left_over(&plan).next().is_none() {
            return Ok(plan);
        }
        // Their room may push out a layer or two, so it is enough for any layer.
        let room = Load::default().with(self.room_for_visitors());
        if room.context_within(free) >= self.context
            && let Ok(mut with_visitors) = self.fill(free, place, room)
        {
            let visitors = Vec::from_iter(self.left_over(&with_visitors));
            let visitor = Lodger { place: Place::Visitor, token_bytes: 0 };
            with_visitors.placement.layers.extend(visitors.into_iter().map(|layer| (layer, visitor)));
            return Ok(with_visitors);
        }
        Ok(plan)
    }

    /// A visitor's state is on the device only while it runs, so it can share no cache.
    fn possible_visitors(&self) -> impl Iterator<Item = (usize, &LayerCost)> {
        let single = self.units.iter().filter(|unit| unit.layers.len() == 1);
        single.filter_map(|unit| Some((unit.layers.start, &unit.costs.as_ref().ok()?[0])))
    }

    fn left_over(&self, plan: &Plan) -> impl Iterator<Item = usize> {
        self.possible_visitors().map(|(layer, _)| layer).filter(|layer| !plan.placement.layers.contains_key(layer))
    }

    /// One sublayer's weights arrive while another's are read.
    fn room_for_visitors(&self) -> Cost {
        let largest = |part: fn(&Cost) -> u64| {
            self.possible_visitors().flat_map(|(_, costs)| costs).map(|cost| part(&cost.common)).max().unwrap_or(0)
        };
        Cost {
            fixed_bytes: largest(|cost| cost.fixed_bytes).saturating_mul(2),
            token_bytes: largest(|cost| cost.token_bytes),
            working_bytes: largest(|cost| cost.working_bytes),
        }
    }

    /// Adds what fits to `load`. Layers with experts get `mixtures` as their place.
    fn fill(&self, free: u64, mixtures: Place, mut load: Load) -> Result<Plan> {
        let (offload, context, mut placement) = (&self.options.offload, self.context, Placement::default());
        let add = |load: &mut Load, cost: Cost| {
            let fits = load.with(cost).context_within(free) >= context;
            fits.then(|| *load = load.with(cost)).ok_or_else(|| NO_ROOM.to_owned())
        };
        if offload.head == HeadPlacement::Device {
            self.head.clone().and_then(|cost| add(&mut load, cost)).map_err(|why| {
                Error::Device(format!("the head cannot go to the device ({why}); try --offload-head auto"))
            })?;
            placement.head = true;
        }
        let mut full = false;
        for Unit { layers, costs } in &self.units {
            let verdict = match costs {
                _ if let Some(most) = offload.layers.filter(|&most| placement.layers.len() + layers.len() > most) => {
                    Err(format!("--offload-layers is {most}"))
                }
                Err(why) => Err(why.clone()),
                Ok(_) if full => Err(NO_ROOM.to_owned()),
                // Where many layers did not fit as one, single ones still may.
                Ok(costs) => {
                    add(&mut load, total(costs, mixtures)).map(|()| costs).inspect_err(|_| full = layers.len() == 1)
                }
            };
            match verdict {
                Ok(costs) => {
                    placement.layers.extend(layers.clone().zip(costs.iter().map(|cost| lodger(cost, mixtures))))
                }
                Err(reason) => placement.kept.extend(layers.clone().map(|layer| (layer, reason.clone()))),
            }
        }
        let head = if placement.head { Ok(()) } else { self.head.clone().and_then(|cost| add(&mut load, cost)) };
        placement.head_reason = head.clone().err().unwrap_or_default();
        Ok(Plan { placement, load, head_fits: head.is_ok(), context })
    }
}

fn total(layers: &[LayerCost], mixtures: Place) -> Cost {
    let experts =
        |bytes: u64| Cost { fixed_bytes: if mixtures == Place::Resident { bytes } else { 0 }, ..Cost::default() };
    layers
        .iter()
        .flatten()
        .fold(Load::default(), |load, cost| load.with(cost.common).with(experts(cost.expert_bytes)))
        .0
}

fn lodger(layer: &LayerCost, mixtures: Place) -> Lodger {
    let place = if layer.iter().any(|cost| cost.expert_bytes > 0) { mixtures } else { Place::Resident };
    Lodger { place, token_bytes: layer.iter().map(|cost| cost.common.token_bytes).sum() }
}

/// All the layers, from the last one back, in the shortest ranges that no shared cache crosses.
fn tied_layers(network: &Network) -> Vec<Range<usize>> {
    let mut units: Vec<Range<usize>> = Vec::new();
    for (layer, sublayers) in network.layers.iter().enumerate().rev() {
        let lenders = sublayers.iter().filter_map(|sublayer| sublayer.body.borrowed_state());
        let first = lenders.map(|lender| network.layer_of(lender)).min().unwrap_or(layer);
        match units.last_mut().filter(|unit| unit.contains(&layer)) {
            Some(unit) => unit.start = unit.start.min(first),
            None => units.push(first..layer + 1),
        }
    }
    units
}
