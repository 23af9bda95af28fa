//! The one forward pass that every family goes through, on the host and on a device.

use std::sync::OnceLock;

use super::drafting::Draft;
use super::loader::{Table, copy_row};
use super::network::Network;
use super::pass::Pass;
use super::placement::{Placement, apply_head, run_on};
use crate::cpu::Cpu;
use crate::{Error, Result};

/// What a pass gives for each wanted row.
#[derive(Clone, Copy, PartialEq)]
pub enum Yield {
    Logits,
    /// The residual after the last layer and the final norm.
    HiddenRows,
}

/// A network, and where its parts run.
#[derive(Clone, Copy)]
pub struct Forward<'a> {
    pub network: &'a Network,
    pub placement: &'a Placement,
    pub draft: Option<&'a Draft>,
}

impl Forward<'_> {
    pub fn row_len(self, wanted: Yield) -> usize {
        match wanted {
            Yield::Logits => self.network.vocabulary(),
            Yield::HiddenRows => self.network.width,
        }
    }

    /// Advances the batch's sequences, and writes the wanted rows to `out`. Each sequence's rows must then be given to
    /// [`finish`](Self::finish).
    pub fn run(self, pass: &mut Pass<'_, '_>, wanted: Yield, out: &mut [f32]) -> Result<()> {
        let (network, placement) = (self.network, self.placement);
        self.embed(pass)?;
        let last_state = network.sublayers().rfind(|sublayer| sublayer.body.rewind().is_some()).map(|last| last.index);
        let draft = self.draft.filter(|_| pass.batch.steps.iter().any(|step| step.sequence.lookahead.is_some()));
        // Draft blocks that read every token are like a state after the last layer.
        let last_state = if draft.is_some_and(Draft::reads_every_token) { Some(usize::MAX) } else { last_state };
        // A device takes the rows of every trip to follow on from its state, so none is dropped before the last.
        let last_state = last_state.max(placement.last_to_go(pass.batch.rows()));
        let (mut next, end) = (0, network.sublayer_count());
        while next < end && pass.batch.rows() > 0 {
            let run = placement.run_from(next, pass.batch.rows());
            let Some(device) = placement.device.as_ref().filter(|_| !run.is_empty()) else {
                network.sublayer(next).forward(pass, Some(next) == last_state)?;
                next += 1;
                continue;
            };
            next = run.end;
            let ends_states = last_state < Some(next);
            if placement.head && next == end && wanted == Yield::Logits && !out.is_empty() && draft.is_none() {
                // The head follows in the same trip.
                return run_on((network, placement, device), run, pass, ends_states, Some(out));
            }
            run_on((network, placement, device), run, pass, ends_states, None)?;
            if ends_states {
                pass.keep_wanted_rows();
            }
        }
        if draft.is_some() {
            self.leave_rows_for_draft(pass);
        }
        pass.keep_wanted_rows();
        if out.is_empty() {
            return Ok(());
        }
        if let Some(gate) = &network.final_gate {
            gate.read(pass.cpu, pass.memory);
        }
        match wanted {
            Yield::Logits => {
                let device = placement.device.as_deref().filter(|_| placement.head);
                apply_head(network, device, pass.cpu, pass.memory, out)
            }
            Yield::HiddenRows => {
                let (floats, residual) = (pass.cpu.floats(), &pass.memory.residual);
                let norm = network.head.as_ref().and_then(|head| head.norm.as_ref());
                pass.cpu.enter("norm");
                pass.cpu.map_rows(out, network.width, |row, out| copy_row(floats, residual, row, norm, out));
                Ok(())
            }
        }
    }

    fn leave_rows_for_draft(self, pass: &mut Pass<'_, '_>) {
        let (floats, norm) = (pass.cpu.floats(), self.network.head().norm.as_ref());
        for (step, part) in pass.batch.steps.iter_mut().zip(&*pass.batch.parts) {
            let Some(ahead) = &mut step.sequence.lookahead else { continue };
            for (row, position) in (part.run.first_row..).zip(part.run.first_position..).take(part.run.tokens) {
                if let Some(room) = ahead.room_for(position) {
                    copy_row(floats, &pass.memory.residual, row, norm, room);
                }
            }
        }
    }

    /// Scales and caps one sequence's logits, and fails if its rows are not all finite.
    pub fn finish(self, cpu: &mut Cpu, wanted: Yield, rows: &mut [f32]) -> Result<()> {
        let (head, floats) = (self.network.head.as_ref().filter(|_| wanted == Yield::Logits), cpu.floats());
        let (scale, cap) = head.map_or((None, None), |head| (head.scale, head.cap));
        if let Some(scale) = scale {
            cpu.map_rows(rows, self.network.vocabulary(), |_, row| floats.scale(row, scale));
        }
        // The threads have gone to sleep while a device worked, and waking them costs more than checking one row.
        let finite = if self.placement.head && cap.is_none() && rows.len() == self.row_len(wanted) {
            rows.iter().fold(true, |finite, value| finite & value.is_finite())
        } else {
            cpu.finish_logits(rows, cap)
        };
        let what = if wanted == Yield::Logits { "logits" } else { "hidden rows" };
        match &self.placement.device {
            _ if finite => Ok(()),
            Some(device) => Err(Error::Device(format!(
                "the {what} are NaN or infinite, so the weights are damaged or {} is at fault; --offload none tells which",
                device.name
            ))),
            None => Err(Error::BadModel(format!(
                "the model gave {what} that are NaN or infinite, so its weights are damaged; download or convert it again"
            ))),
        }
    }

    /// Starts the residual, and makes all else that the layers need of each row.
    fn embed(self, pass: &mut Pass<'_, '_>) -> Result<()> {
        let (network, Pass { cpu, memory, batch }) = (self.network, pass);
        let (floats, rows) = (cpu.floats(), batch.rows());
        cpu.enter("embedding");
        let failure = OnceLock::new();
        let look_up = |table: &Table, row: usize, out: &mut [f32]| {
            if let Err(error) = table.read_row(batch.token(row), out) {
                let _ = failure.set(error);
            }
        };
        cpu.map_rows(memory.residual.resized(rows * network.width), network.width, |row, out| {
            if let Some(given) = batch.embedding(row, network.width) {
                return out.copy_from_slice(given);
            }
            look_up(&network.embedding, row, out);
            if let Some(scale) = network.embedding_scale {
                floats.scale(out, scale);
            }
        });
        if let Some(places) = &network.places {
            cpu.map_rows(&mut memory.residual, network.width, |row, out| places.add(floats, batch.before(row), out));
        }
        if let Some(gate) = &network.final_gate {
            gate.start_streams(cpu, memory);
        }
        if let Some(per_layer) = &network.per_layer {
            let width = per_layer.projection.rows();
            cpu.map_rows(memory.per_layer.resized(rows * width), width, |row, out| look_up(&per_layer.table, row, out));
            per_layer.mix(cpu, memory);
        }
        memory.angles.resize_with(network.ropes.len(), Default::default);
        for (rope, angles) in network.ropes.iter().zip(&mut memory.angles) {
            angles.width = rope.width();
            let values = angles.values.resized(rows * rope.width());
            cpu.map_rows(values, rope.width(), |row, out| rope.angles(batch.position(row) + network.rope_lead, out));
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}
