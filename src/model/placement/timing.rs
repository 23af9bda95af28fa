//! The timings that a placement rests on. None of them changes a result.

use std::time::Instant;

use super::{Placement, apply_head};
use crate::Result;
use crate::cpu::{Cpu, Matrix, Write};
use crate::model::network::{Network, Owner};
use crate::model::pass::Memory;
use crate::offload::{Device, Place};

const WARM_UPS: usize = 2;
const TIMINGS: usize = 7;
/// Shorter passes are answers and their guesses, for which the host's products wait on memory and not on arithmetic.
const FEWEST_STREAMED_ROWS: usize = 16;
const TIMED_ROWS: usize = 64;

fn median_after_warm_up(mut times: Vec<f64>) -> f64 {
    times[WARM_UPS..].sort_by(f64::total_cmp);
    times[WARM_UPS + TIMINGS / 2]
}

/// One token's head on the host and on the device. Runs differ by more than the two sides may, so the sides take turns.
pub fn head_milliseconds(network: &Network, device: &Device, cpu: &mut Cpu) -> Result<[f64; 2]> {
    let (mut memory, mut logits) = (Memory::new(network.width), vec![0.0; network.vocabulary()]);
    network.embedding.read_row(0, memory.residual.resized(network.width))?;
    cpu.begin_pass(1);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..WARM_UPS + TIMINGS {
        for (side, times) in [None, Some(device)].into_iter().zip(&mut times) {
            let started = Instant::now();
            apply_head(network, side, cpu, &mut memory, &mut logits)?;
            times.push(1e3 * started.elapsed().as_secs_f64());
        }
    }
    Ok(times.map(median_after_warm_up))
}

/// The rows that the host multiplies by a visitor's matrix in the time that it takes to send it, if there are visitors.
pub fn rows_worth_streaming(network: &Network, placement: &Placement, device: &Device, cpu: &mut Cpu) -> Option<usize> {
    let visits = |owner| matches!(owner, Owner::Sublayer(_)) && placement.place_of(owner) == Some(Place::Visitor);
    let matrices = network.matrices_by_owner().filter(|&(owner, _)| visits(owner)).map(|(_, matrix)| matrix);
    let matrix = matrices.max_by_key(|matrix| matrix.packed_bytes())?;
    let Memory { input, mixed, .. } = &mut Memory::default();
    cpu.begin_pass(TIMED_ROWS);
    cpu.fill(input.reset(matrix.depth(), TIMED_ROWS, Matrix::forms([matrix])), |_, row| row.fill(1.0));
    let seconds = |_| {
        let started = Instant::now();
        cpu.project(input, Write::Replace, [(Some(matrix), &mut *mixed)]);
        started.elapsed().as_secs_f64()
    };
    let for_a_row = median_after_warm_up((0..WARM_UPS + TIMINGS).map(seconds).collect()) / TIMED_ROWS as f64;
    let to_send = matrix.packed_bytes() as f64 / device.link_bytes_per_second?;
    Some(((to_send / for_a_row) as usize).max(FEWEST_STREAMED_ROWS))
}
