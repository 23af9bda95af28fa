//! Decides what goes to a plugin's device, and loads it there.

use std::sync::Arc;
use std::time::Instant;

use super::for_plugins;
use super::forward::apply_head;
use super::memory::{self, Budget, LEAST_DEFAULT_CONTEXT};
use super::network::Network;
use super::options::LoadOptions;
use super::pass::Memory;
use super::placement::Placement;
use crate::cpu::{Cpu, Dispatch, Matrix, pack_matrices};
use crate::offload::abi::Cost;
use crate::offload::{Candidate, Device, HeadPlacement, PluginRow, Refusal, Survey};
use crate::{Error, Result};

/// Alternating timings of the head on each side, after two that warm up.
const HEAD_TIMINGS: usize = 7;
const NO_ROOM: &str = "the device has too little memory";

/// Loads the device, if one is used. The host's matrices are left to be packed, within the budget.
pub fn place(
    network: &mut Network,
    options: &LoadOptions,
    cpu: &mut Cpu,
    dispatch: &mut Dispatch,
) -> Result<(Placement, Budget)> {
    let (free, mut survey) = (options.memory_limit.or_else(crate::os::free_memory), Survey::default());
    let mut placer = Placer { network, placement: Placement::default(), options, cpu, dispatch, free };
    let (placement, budget) = match survey.choose(&options.offload, |plugin, row| placer.offload(plugin, row))? {
        Some(budget) => (placer.placement, budget),
        None => (Placement::default(), memory::budget(network, &Placement::default(), options, free)?),
    };
    Ok((Placement { survey, ..placement }, budget))
}

struct Placer<'a> {
    network: &'a mut Network,
    /// The latest plan.
    placement: Placement,
    options: &'a LoadOptions,
    cpu: &'a mut Cpu,
    dispatch: &'a mut Dispatch,
    /// Host memory.
    free: Option<u64>,
}

/// What a plan takes of the device's memory.
#[derive(Clone, Copy, Default)]
struct Load(Cost);

impl Load {
    fn with(self, cost: Cost) -> Self {
        Self(Cost {
            fixed_bytes: self.0.fixed_bytes.saturating_add(cost.fixed_bytes),
            token_bytes: self.0.token_bytes.saturating_add(cost.token_bytes),
            working_bytes: self.0.working_bytes.max(cost.working_bytes),
        })
    }

    /// The longest context that fits in `free` bytes.
    fn context_within(self, free: u64) -> usize {
        let left = free.checked_sub(self.0.fixed_bytes.saturating_add(self.0.working_bytes));
        left.map_or(0, |left| left.checked_div(self.0.token_bytes).unwrap_or(u64::MAX).try_into().unwrap_or(usize::MAX))
    }
}

impl Placer<'_> {
    fn offload(&mut self, plugin: &Candidate<'_>, row: &mut PluginRow) -> Result<Budget> {
        let LoadOptions { offload, batch, kv_type, .. } = self.options;
        let mut ceiling = u64::MAX;
        let (mut device, budget) = loop {
            let mut device = Device::open(plugin, offload.device.as_deref(), self.network.width, *batch, *kv_type)?;
            if !device.exact && offload.plugin == "auto" {
                let remedy = format!("only --offload {} uses it", plugin.name);
                return Err(Error::Device(format!("the results of {} are not the CPU's, so {remedy}", device.name)));
            }
            let free = device.free_bytes.min(ceiling);
            let (load, head_planned) = self.plan(&device, free)?;
            let mut budget = memory::budget(self.network, &self.placement, self.options, self.free)?;
            if !self.placement.layers.is_empty() {
                budget.context = budget.context.min(load.context_within(free)).min(device.longest_context);
            }
            match self.load(&mut device, budget.context, head_planned) {
                Ok(()) => break (device, budget),
                // The plugin's estimate was low, or another program took memory meanwhile.
                Err(refusal) if refusal.is_lack_of_memory() => {
                    tracing::debug!("{}: {}; trying with less", device.name, refusal.reason);
                    let state = load.0.token_bytes.saturating_mul(budget.context as u64);
                    let planned = state.saturating_add(load.0.fixed_bytes).saturating_add(load.0.working_bytes);
                    ceiling = planned.min(free).checked_sub(1).ok_or(refusal)? / 8 * 7;
                }
                Err(refusal) => return Err(refusal.into()),
            }
        };
        if self.placement.head && offload.head == HeadPlacement::Auto {
            self.place_head_by_timing(&mut device)?;
        }
        self.announce(&device, row);
        let placement = &mut self.placement;
        placement.device = (placement.head || !placement.runs.is_empty()).then(|| Arc::new(device));
        Ok(budget)
    }

    /// Takes layers from the last one back, so that they and the head make one trip. Also says if the head fits.
    fn plan(&mut self, device: &Device, free: u64) -> Result<(Load, bool)> {
        let (network, offload) = (&*self.network, &self.options.offload);
        let usual = network.trained_context.min(LEAST_DEFAULT_CONTEXT).min(device.longest_context);
        let context = self.options.context.unwrap_or(usual);
        let (mut placement, mut load) = (Placement::default(), Load::default());
        let add = |load: &mut Load, cost: Cost| {
            let fits = load.with(cost).context_within(free) >= context;
            fits.then(|| *load = load.with(cost)).ok_or_else(|| NO_ROOM.to_owned())
        };
        let head = match offload.head {
            HeadPlacement::Host => Err("--offload-head is host".to_owned()),
            _ => device
                .check_head(&for_plugins::head(network))?
                .map_err(|why| format!("{} declined: {why}", device.plugin)),
        };
        if offload.head == HeadPlacement::Device {
            let added = head.clone().and_then(|cost| add(&mut load, cost));
            added.map_err(|why| {
                Error::Device(format!("the head cannot go to the device ({why}); try --offload-head auto"))
            })?;
            placement.head = true;
        }
        let mut full = false;
        for layer in (0..network.layers.len()).rev() {
            let verdict = match for_plugins::layer(network, layer) {
                _ if offload.layers == Some(placement.layers.len()) => {
                    Err(format!("--offload-layers is {}", placement.layers.len()))
                }
                Err(feature) => Err(format!("plugins take no layers with {feature}")),
                Ok(_) if context > device.longest_context => Err(format!(
                    "{} holds a context of at most {}; lower --context",
                    device.name, device.longest_context
                )),
                Ok(described) => match device.check_layer(&described)? {
                    Err(why) => Err(format!("{} declined: {why}", device.plugin)),
                    Ok(_) if full => Err(NO_ROOM.to_owned()),
                    Ok(cost) => add(&mut load, cost).map(|()| cost).inspect_err(|_| full = true),
                },
            };
            match verdict {
                Ok(cost) => drop(placement.layers.insert(layer, cost)),
                Err(reason) => drop(placement.kept.insert(layer, reason)),
            }
        }
        // A head that is placed by timing may stay on the host, so the host's budget keeps room for it.
        let head = if placement.head { Ok(()) } else { head.and_then(|cost| add(&mut load, cost)) };
        let indices: Vec<usize> = placement.layers.keys().copied().collect();
        placement.runs = indices.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
        placement.head_reason = head.clone().err().unwrap_or_default();
        self.placement = placement;
        Ok((load, head.is_ok()))
    }

    fn load(&mut self, device: &mut Device, context: usize, head: bool) -> Result<(), Refusal> {
        let network = &*self.network;
        let release = |matrix: &Matrix| matrix.tensor().release(0..matrix.tensor().bytes().len());
        for run in &self.placement.runs {
            let described: Vec<_> = run.clone().flat_map(|layer| for_plugins::layer(network, layer)).collect();
            device.load_layers(&described, context)?;
            network.layers[run.clone()]
                .iter()
                .flatten()
                .flat_map(|sublayer| sublayer.body.matrices())
                .for_each(release);
        }
        if head {
            device.load_head(&for_plugins::head(network))?;
            release(&network.head.matrix);
        }
        self.placement.head = head;
        Ok(())
    }

    /// Runs differ by more than the two sides may, so the sides take turns, a token each.
    fn place_head_by_timing(&mut self, device: &mut Device) -> Result<()> {
        let (network, cpu) = (&mut *self.network, &mut *self.cpu);
        pack_matrices(cpu, &mut [&mut network.head.matrix], |_| ())?;
        let (mut memory, mut logits) = (Memory::new(network.width), vec![0.0; network.vocabulary()]);
        network.embedding.read_row(0, memory.residual.resized(network.width))?;
        cpu.begin_pass(1);
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..2 + HEAD_TIMINGS {
            for (side, times) in [None, Some(&*device)].into_iter().zip(&mut times) {
                let started = Instant::now();
                apply_head(network, side, cpu, &mut memory, &mut logits)?;
                times.push(1e3 * started.elapsed().as_secs_f64());
            }
        }
        let [host, away] = times.map(|mut times| {
            times[2..].sort_by(f64::total_cmp);
            times[2 + HEAD_TIMINGS / 2]
        });
        self.placement.head = away < host;
        self.placement.head_reason = format!("timed at {away:.3} ms on {} and {host:.3} ms on the CPU", device.name);
        if self.placement.head {
            // This frees the packed copy.
            network.head.matrix =
                Matrix::new(network.head.matrix.tensor().clone(), 0..network.vocabulary(), self.dispatch);
        } else {
            device.unload_head();
        }
        Ok(())
    }

    /// Says in one line what the device holds, and why it does not hold more.
    fn announce(&self, device: &Device, row: &mut PluginRow) {
        let placement = &self.placement;
        let (taken, all) = (placement.layers.len(), self.network.layers.len());
        let mut reasons: Vec<&str> = placement.kept.values().map(String::as_str).collect();
        reasons.sort_unstable();
        reasons.dedup();
        let why = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
        let head = match placement.head {
            true => "and the head".to_owned(),
            false => format!("but not the head ({})", placement.head_reason),
        };
        let inexact = if device.exact { "" } else { "; its results differ a little from the CPU's" };
        row.note_opened(device);
        row.reason = format!("holds {taken} of {all} layers{why} {head}{inexact}");
        row.weight_bytes_loaded = device.weight_bytes_sent();
        if taken > 0 || placement.head {
            row.status = "used";
        }
        tracing::info!("{} ({}) {}", device.name, device.description, row.reason);
    }
}
