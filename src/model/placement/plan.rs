//! Decides what a device's memory is spent on.
//!
//! What every token reads comes first: layers without their routed experts, from the last one back, so that they and
//! the head make one trip. Experts stay there only if all of them fit, and otherwise share what is left as a cache. The
//! layers that did not fit visit the device in long passes. Of a layer that the device knows only in part, it takes that part.

use std::ops::Range;

use super::{Lodger, Placement, described};
use crate::model::memory::LEAST_DEFAULT_CONTEXT;
use crate::model::network::Network;
use crate::model::options::LoadOptions;
use crate::offload::abi::Cost;
use crate::offload::{Device, HeadPlacement, Place, sublayers};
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

/// A sublayer's cost, or why the device cannot have it.
type Verdict = Result<sublayers::Cost, String>;

/// Layers that go to the device together or not at all, since the later ones read the earlier ones' caches.
struct Unit {
    layers: usize,
    /// By sublayer.
    verdicts: Vec<(usize, Verdict)>,
}

impl Unit {
    fn new(network: &Network, layers: Range<usize>, check: impl Fn(usize) -> Result<Vec<Verdict>>) -> Result<Self> {
        let mut verdicts = layers.clone().map(check).collect::<Result<Vec<_>>>()?.concat();
        if let Some(refusal) = verdicts.iter().find(|verdict| verdict.is_err() && layers.len() > 1).cloned() {
            verdicts.fill(refusal);
        }
        Ok(Self { layers: layers.len(), verdicts: (network.layers[layers.start][0].index..).zip(verdicts).collect() })
    }

    /// The sublayers that the device would take.
    fn accepted(&self) -> impl Iterator<Item = (usize, &sublayers::Cost)> {
        self.verdicts.iter().filter_map(|(index, verdict)| Some((*index, verdict.as_ref().ok()?)))
    }

    /// `mixtures` is the place of the sublayers that have experts.
    fn cost(&self, mixtures: Place) -> Cost {
        let experts =
            |bytes: u64| Cost { fixed_bytes: if mixtures == Place::Resident { bytes } else { 0 }, ..Cost::default() };
        self.accepted()
            .fold(Load::default(), |load, (_, cost)| load.with(cost.common).with(experts(cost.expert_bytes)))
            .0
    }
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
        let unit = |layers| Unit::new(network, layers, |layer| check_layer(network, layer, device, context));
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
            with_visitors.placement.lodgers.extend(visitors.into_iter().map(|index| (index, visitor)));
            return Ok(with_visitors);
        }
        Ok(plan)
    }

    /// A visitor's state is on the device only while it runs, so it can share no cache.
    fn possible_visitors(&self) -> impl Iterator<Item = (usize, &sublayers::Cost)> {
        self.units.iter().filter(|unit| unit.layers == 1).flat_map(Unit::accepted)
    }

    fn left_over(&self, plan: &Plan) -> impl Iterator<Item = usize> {
        self.possible_visitors().map(|(index, _)| index).filter(|index| !plan.placement.lodgers.contains_key(index))
    }

    /// One sublayer's weights arrive while another's are read.
    fn room_for_visitors(&self) -> Cost {
        let largest =
            |part: fn(&Cost) -> u64| self.possible_visitors().map(|(_, cost)| part(&cost.common)).max().unwrap_or(0);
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
        let (mut layers, mut full) = (0, false);
        for unit in &self.units {
            let room = match offload.layers {
                Some(most) if layers + unit.layers > most => Err(format!("--offload-layers is {most}")),
                _ if full => Err(NO_ROOM.to_owned()),
                // Where many layers did not fit as one, single ones still may.
                _ => add(&mut load, unit.cost(mixtures)).inspect_err(|_| full = unit.layers == 1),
            };
            layers += if room.is_ok() && unit.accepted().next().is_some() { unit.layers } else { 0 };
            for (index, verdict) in &unit.verdicts {
                match verdict.as_ref().and_then(|cost| room.as_ref().map(|()| cost)) {
                    Ok(cost) => _ = placement.lodgers.insert(*index, lodger(cost, mixtures)),
                    Err(reason) => _ = placement.kept.insert(*index, reason.clone()),
                }
            }
        }
        let head = if placement.head { Ok(()) } else { self.head.clone().and_then(|cost| add(&mut load, cost)) };
        placement.head_reason = head.clone().err().unwrap_or_default();
        Ok(Plan { placement, load, head_fits: head.is_ok(), context })
    }
}

/// A verdict for each sublayer. Version 1 of the interface judges the whole layer, whose first sublayer gets the cost.
fn check_layer(network: &Network, layer: usize, device: &Device, context: usize) -> Result<Vec<Verdict>> {
    let (parts, undescribed) =
        (&network.layers[layer], |feature| Err(format!("plugins take no layers with {feature}")));
    if context > device.longest_context {
        let refusal = format!("{} holds a context of at most {}; lower --context", device.name, device.longest_context);
        return Ok(vec![Err(refusal); parts.len()]);
    }
    if device.takes_sublayers() {
        let check = |part| match described::sublayer(network, part) {
            Ok(lent) => device.check_sublayer(&lent),
            Err(feature) => Ok(undescribed(feature)),
        };
        return parts.iter().map(check).collect();
    }
    let whole = match described::layer(network, layer) {
        Ok(lent) => device.check_layer(layer, &lent)?.map(|common| sublayers::Cost { common, expert_bytes: 0 }),
        Err(feature) => undescribed(feature),
    };
    let rest = vec![whole.clone().map(|_| sublayers::Cost::default()); parts.len() - 1];
    Ok([vec![whole], rest].concat())
}

fn lodger(cost: &sublayers::Cost, mixtures: Place) -> Lodger {
    Lodger {
        place: if cost.expert_bytes > 0 { mixtures } else { Place::Resident },
        token_bytes: cost.common.token_bytes,
    }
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
