//! Takes a pass through some sublayers on the device, or through the head.

use std::ops::Range;
use std::sync::Arc;

use super::Placement;
use crate::Result;
use crate::cpu::{Cpu, Matrix, Write};
use crate::model::Sequence;
use crate::model::network::Network;
use crate::model::pass::{Memory, Part, Pass};
use crate::model::routing::RoutedWork;
use crate::model::state::Access;
use crate::offload::{Device, DevicePass, DeviceState, ExpertHost, Pieces, Rows};

/// The host's side of the mixtures that it shares with a device.
pub struct HostExperts<'a> {
    pub network: &'a Network,
    pub work: RoutedWork<'a>,
    /// A device times the host while it is loaded, when no pass has chosen the threads.
    pub is_in_a_pass: bool,
}

impl ExpertHost for HostExperts<'_> {
    fn shape(&self, sublayer: usize) -> (usize, usize) {
        self.network
            .sublayer(sublayer)
            .body
            .routed()
            .map_or((0, 0), |routed| (routed.width(), routed.count_and_used().1))
    }

    fn run(&mut self, sublayer: usize, rows: &[f32], picks: &[u32], outputs: &mut [f32]) {
        let (sublayer, work) = (self.network.sublayer(sublayer), &mut self.work);
        let routed = sublayer.body.routed().expect("a plugin asks for experts only of a mixture");
        let ((count, used), width) = (routed.count_and_used(), routed.width());
        if !self.is_in_a_pass {
            work.cpu.begin_pass(rows.len() / width);
        }
        work.routing.adopt(picks, count, used);
        routed.run(work, rows, sublayer.norm.as_ref());
        let routing = &*work.routing;
        work.cpu.map_rows(outputs, width, |pick, out| {
            if (picks[pick] as usize) < count {
                out.copy_from_slice(routing.output_of(pick, width));
            }
        });
        work.cpu.enter("device");
    }
}

/// Turns each row of the residual into logits, on `device` or else on the host.
pub fn apply_head(
    network: &Network,
    device: Option<&Device>,
    cpu: &mut Cpu,
    memory: &mut Memory,
    logits: &mut [f32],
) -> Result<()> {
    if let Some(device) = device {
        cpu.enter("device_head");
        let Memory { residual, input, hidden, routing, .. } = memory;
        let experts =
            &mut HostExperts { network, work: RoutedWork { cpu, input, hidden, routing }, is_in_a_pass: true };
        let pass =
            DevicePass { sublayers: 0..0, residual, layer_inputs: &[], visits: &[], logits: Some(logits), experts };
        return device.forward(pass, [].into_iter(), [].into_iter());
    }
    memory.set_input(cpu, network.head().norm.as_ref(), Matrix::forms([&network.head().matrix]));
    cpu.enter("head");
    cpu.project_into(&memory.input, Write::Replace, [Some((&network.head().matrix, logits))]);
    Ok(())
}

/// Takes the pass through a run of the placement's sublayers. If it `ends_states`, only wanted rows need a result.
pub fn run_on(
    (network, placement, device): (&Network, &Placement, &Arc<Device>),
    sublayers: Range<usize>,
    pass: &mut Pass<'_, '_>,
    ends_states: bool,
    logits: Option<&mut [f32]>,
) -> Result<()> {
    let Pass { cpu, memory, batch } = pass;
    cpu.enter("device");
    let has_visitors = sublayers.clone().any(|sublayer| placement.keeps_state_on_host(sublayer));
    let parts = batch.parts.iter().filter(|part| part.run.tokens > 0).count();

    // The states are lent by part, and the plugin finds them by sublayer.
    let mut visits = Vec::new();
    visits.resize_with(if has_visitors { sublayers.len() * parts } else { 0 }, Pieces::default);
    let mut rows = Vec::with_capacity(parts);
    for (step, &Part { run, wanted, .. }) in
        batch.steps.iter_mut().zip(&*batch.parts).filter(|(_, part)| part.run.tokens > 0)
    {
        let Sequence { states, device: held, .. } = &mut *step.sequence;
        for (offset, state) in states[sublayers.clone()].iter_mut().enumerate() {
            let positions = run.first_position..run.first_position + run.tokens;
            let pieces = state.as_mut().map(|state| state.pieces(Access::Advance(positions))).transpose()?;
            if let Some((visit, pieces)) = visits.get_mut(offset * parts + rows.len()).zip(pieces) {
                *visit = pieces;
            }
        }
        let state = held.take().map_or_else(|| DeviceState::empty(device), Ok)?;
        let wanted = if ends_states { wanted } else { run.tokens };
        rows.push(Rows { state: held.insert(state), position: run.first_position, rows: run.tokens, wanted });
    }

    let Memory { residual, angles, per_layer, input, hidden, routing, .. } = &mut **memory;
    let experts = &mut HostExperts { network, work: RoutedWork { cpu, input, hidden, routing }, is_in_a_pass: true };
    let pass = DevicePass { sublayers, residual, layer_inputs: per_layer, visits: &visits, logits, experts };
    device.forward(pass, rows.into_iter(), angles.iter().map(|angles| &angles.values[..]))
}
