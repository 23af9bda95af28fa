//! Opens a plugin's device, and loads a plan there.

use std::sync::Arc;

use super::plan::{Plan, Planner};
use super::trip::HostExperts;
use super::{Placement, described, summary, timing};
use crate::cpu::{Cpu, Matrix};
use crate::model::memory::{self, Budget};
use crate::model::network::{Network, Owner};
use crate::model::options::LoadOptions;
use crate::model::pass::Memory;
use crate::model::routing::RoutedWork;
use crate::offload::{Candidate, Device, HeadPlacement, Place, PluginRow, Refusal, Survey};
use crate::{Error, Result};

/// What the default batch may grow to where weights are streamed, the longest first.
const STREAMED_BATCHES: [usize; 3] = [4096, 2048, 1024];
/// A grown batch's buffers take at most one part in this many of the device's memory.
const PARTS_FOR_A_GROWN_BATCH: u64 = 6;

/// Loads the device, if one is used, and may grow the batch. Most of the host's matrices are left to be packed, within
/// the budget.
pub fn place(network: &mut Network, options: &mut LoadOptions, cpu: &mut Cpu) -> Result<(Placement, Budget)> {
    let (free, mut survey) = (options.memory_limit.or_else(crate::os::free_memory), Survey::default());
    let mut placer = Placer { network, cpu, free };
    let placed = survey.choose(&options.offload, |plugin, row| placer.offload(plugin, options.clone(), row))?;
    let (placement, budget) = match placed {
        Some(placed) => placed,
        None => (Placement::default(), memory::budget(network, &Placement::default(), options, free)?),
    };
    options.batch = placement.device.as_ref().map_or(options.batch, |device| device.batch);
    Ok((Placement { survey, ..placement }, budget))
}

struct Placer<'a> {
    network: &'a mut Network,
    cpu: &'a mut Cpu,
    /// Host memory.
    free: Option<u64>,
}

/// Why a plan was not loaded.
enum Setback {
    Refused(Refusal),
    Failed(Error),
}

impl From<Refusal> for Setback {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Placer<'_> {
    fn offload(
        &mut self,
        plugin: &Candidate<'_>,
        mut options: LoadOptions,
        row: &mut PluginRow,
    ) -> Result<(Placement, Budget)> {
        let mut ceiling = u64::MAX;
        loop {
            let mut device = open(plugin, &options, self.network.width)?;
            let free = device.free_bytes.min(ceiling);
            let mut plan = self.plan(&device, &options, free)?;
            if let Some(batch) = self.longer_batch(&plan, &options, free) {
                options.batch = batch;
                continue;
            }
            let budget = self.budget(&plan, &device, &options, free)?;
            let loaded = self.load(&mut device, &mut plan, &budget, options.offload.head);
            if loaded.is_err() {
                self.network.matrices_by_owner_mut().for_each(|(_, matrix)| matrix.unpack());
            }
            match loaded {
                Ok(()) => {
                    let mut placement = plan.placement;
                    summary::announce(self.network, &placement, &device, row);
                    placement.device = (placement.head || !placement.lodgers.is_empty()).then(|| Arc::new(device));
                    return Ok((placement, budget));
                }
                // The plugin's estimate was low, or another program took memory meanwhile.
                Err(Setback::Refused(refusal)) if refusal.is_lack_of_memory() => {
                    tracing::debug!("{}: {}; trying with less", device.name, refusal.reason);
                    ceiling = plan.load.bytes(budget.context).min(free).checked_sub(1).ok_or(refusal)? / 8 * 7;
                }
                Err(Setback::Refused(refusal)) => return Err(refusal.into()),
                Err(Setback::Failed(error)) => return Err(error),
            }
        }
    }

    fn plan(&self, device: &Device, options: &LoadOptions, free: u64) -> Result<Plan> {
        let planner = Planner::new(self.network, options, device)?;
        let plan = planner.plan(free, true)?;
        if self.host_holds(&plan, options) { Ok(plan) } else { planner.plan(free, false) }
    }

    /// Whether the host has room for all that the plan leaves there, packed.
    fn host_holds(&self, plan: &Plan, options: &LoadOptions) -> bool {
        self.free.is_none_or(|free| memory::need(self.network, &plan.placement, options, plan.context).total() <= free)
    }

    fn budget(&self, plan: &Plan, device: &Device, options: &LoadOptions, free: u64) -> Result<Budget> {
        let mut budget = memory::budget(self.network, &plan.placement, options, self.free)?;
        if !plan.placement.lodgers.is_empty() {
            // Sequences take their memory from a cache of experts, which should keep half even when one is full.
            let share = if plan.placement.count(Place::Shared) > 0 { 2 } else { 1 };
            let longest = (plan.load.context_within(free) / share).max(plan.context);
            budget.context = budget.context.min(longest).min(device.longest_context);
        }
        Ok(budget)
    }

    fn longer_batch(&self, plan: &Plan, options: &LoadOptions, free: u64) -> Option<usize> {
        let may_grow = options.offload.grows_batch && options.batch == LoadOptions::default().batch;
        let fits = |&batch: &usize| {
            let working = plan.load.0.working_bytes.saturating_mul(batch.div_ceil(options.batch) as u64);
            batch / 2 < plan.context
                && working <= free / PARTS_FOR_A_GROWN_BATCH
                && self.host_holds(plan, &LoadOptions { batch, ..options.clone() })
        };
        STREAMED_BATCHES.into_iter().filter(|_| may_grow && plan.placement.streams()).find(fits)
    }

    fn load(
        &mut self,
        device: &mut Device,
        plan: &mut Plan,
        budget: &Budget,
        head: HeadPlacement,
    ) -> Result<(), Setback> {
        let placement = &mut plan.placement;
        if device.takes_sublayers() {
            self.load_sublayers(device, placement, budget)?;
        } else {
            self.load_runs(device, placement, budget.context)?;
        }
        if plan.head_fits {
            self.load_head(device, placement, head == HeadPlacement::Auto)?;
        }
        placement.streams_from = timing::rows_worth_streaming(self.network, placement, device, self.cpu);
        let Memory { input, hidden, routing, .. } = &mut Memory::new(self.network.width);
        let work = RoutedWork { cpu: self.cpu, input, hidden, routing };
        Ok(device.finish_load(budget.context, &mut HostExperts { network: self.network, work, is_in_a_pass: false })?)
    }

    fn load_runs(&self, device: &mut Device, placement: &Placement, context: usize) -> Result<(), Refusal> {
        let network = &*self.network;
        let mut layers = Vec::from_iter(placement.lodgers.keys().map(|&sublayer| network.layer_of(sublayer)));
        layers.dedup();
        for run in layers.chunk_by(|before, after| before + 1 == *after) {
            device.load_run(
                run[0],
                &Vec::from_iter(run.iter().flat_map(|&layer| described::layer(network, layer))),
                context,
            )?;
            let sublayers = run.iter().flat_map(|&layer| &network.layers[layer]);
            sublayers.flat_map(|sublayer| sublayer.body.matrices()).for_each(release_from_file);
        }
        Ok(())
    }

    /// Packs one sublayer at a time, so that the host never holds much that is only passing through.
    fn load_sublayers(&mut self, device: &mut Device, placement: &Placement, budget: &Budget) -> Result<(), Setback> {
        let on_host = self.network.matrices_by_owner().filter(|&(owner, _)| !placement.is_on_device(owner));
        let others = on_host.filter(|&(owner, _)| placement.place_of(owner) != Some(Place::Shared));
        let mut for_experts = budget.for_weights.saturating_sub(others.map(|(_, it)| it.packed_bytes() as u64).sum());
        for (&index, lodger) in &placement.lodgers {
            let sublayer = self.network.sublayer_mut(index);
            let owners = Vec::from_iter(sublayer.owners());
            let mut passing = sublayer.body.matrices_mut();
            let mut kept = passing.split_off(owners.partition_point(|&owner| placement.is_on_device(owner)));
            let place = if kept.is_empty() { Place::Resident } else { lodger.place };
            if place == Place::Shared {
                match for_experts.checked_sub(kept.iter().map(|matrix| matrix.packed_bytes() as u64).sum()) {
                    Some(left) => for_experts = left,
                    None => kept.clear(),
                }
            }
            for matrices in [&mut passing, &mut kept].into_iter().filter(|matrices| !matrices.is_empty()) {
                self.cpu.pack_for_device(matrices)?;
            }
            let (kept, passing) = (kept.first().and_then(|matrix| matrix.packed().cloned()), passing.len());

            let lent = described::sublayer(self.network, self.network.sublayer(index));
            device.load_sublayer(&lent.expect("it has been checked"), place, kept.as_ref())?;
            self.network.sublayer_mut(index).body.matrices_mut().into_iter().take(passing).for_each(Matrix::unpack);
        }
        Ok(())
    }

    fn load_head(&mut self, device: &mut Device, placement: &mut Placement, by_timing: bool) -> Result<(), Setback> {
        if by_timing || device.takes_sublayers() {
            self.cpu.pack_for_device(&mut [self.network.head_matrix_mut()])?;
        }
        device.load_head(&described::head(self.network).expect("the device was offered this head"))?;
        release_from_file(&self.network.head().matrix);
        placement.head = true;
        if by_timing {
            let [host, away] = timing::head_milliseconds(self.network, device, self.cpu)?;
            placement.head = away < host;
            placement.head_reason = format!("timed at {away:.3} ms on {} and {host:.3} ms on the CPU", device.name);
        }
        if placement.is_on_device(Owner::Head) {
            self.network.head_matrix_mut().unpack();
        } else {
            device.unload_head();
        }
        Ok(())
    }
}

fn open(plugin: &Candidate<'_>, options: &LoadOptions, width: usize) -> Result<Device> {
    let device = Device::open(plugin, &options.opening(width))?;
    if !device.exact && options.offload.plugin == "auto" {
        let remedy = format!("only --offload {} uses it", plugin.name);
        return Err(Error::Device(format!("the results of {} are not the CPU's, so {remedy}", device.name)));
    }
    Ok(device)
}

fn release_from_file(matrix: &Matrix) {
    matrix.tensor().release(0..matrix.tensor().bytes().len());
}
