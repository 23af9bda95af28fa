//! A recurrent layer's state: advancing it, and taking back the guesses of its last pass.

use std::any::Any;
use std::io::{self, Read};
use std::sync::Arc;

use super::Site;
use crate::Result;
use crate::cpu::{Buffer, Cpu, Recurrence, RecurrenceInputs, Run};
use crate::model::pass::{Memory, Pass};
use crate::model::state::{Access, Blanks, State};
use crate::offload::Pieces;

/// A state of a fixed size, which each token overwrites. Its stored form is its floats.
struct FixedState {
    now: Arc<Buffer>,
    /// Kept while passes have guesses, so that those do not allocate.
    trail: Option<Trail>,
}

/// What the last pass started from and took in. Running its first tokens again costs the recurrence alone, and reads no
/// weights.
#[derive(Default)]
struct Trail {
    before: Buffer,
    first_position: usize,
    tokens: usize,
    /// Its rows of `memory.wide`, and of both `memory.narrow`.
    inputs: [Buffer; 3],
}

pub fn empty_state(recurrence: &Recurrence, blanks: &mut Blanks) -> Box<dyn State> {
    Box::new(FixedState { now: blanks.zeros(recurrence.state_len()), trail: None })
}

fn inputs_of<'a>(recurrence: &Recurrence, [channels, first, second]: [&'a mut [f32]; 3]) -> RecurrenceInputs<'a> {
    match recurrence.heads {
        Some(_) => RecurrenceInputs { channels, factors: &[], decays: first, strengths: second },
        None => RecurrenceInputs { channels, factors: first, decays: &[], strengths: &[] },
    }
}

/// Takes in the channels in `memory.wide`. With heads, γ and β are in `memory.narrow`, and the result is left in
/// `memory.mixed`. Without, the first of those has the channels' factors or nothing, and the result stays where it is.
pub fn advance(recurrence: &Recurrence, pass: &mut Pass<'_, '_>, site: Site<'_>) {
    let (rows, Memory { wide, narrow: [first, second], mixed, .. }) = (pass.batch.rows(), &mut *pass.memory);
    for (run, guesses, state) in pass.batch.states_with_guesses::<FixedState>(site.sublayer) {
        if guesses == 0 {
            state.trail = None;
            continue;
        }
        let trail = state.trail.get_or_insert_default();
        (trail.first_position, trail.tokens) = (run.first_position, run.tokens);
        pass.cpu.copy(&state.now, trail.before.resized(state.now.len()));
        for (kept, all) in trail.inputs.iter_mut().zip([&*wide, &*first, &*second]) {
            let width = all.len() / rows;
            kept.resized(run.tokens * width).copy_from_slice(&all[run.first_row * width..][..run.tokens * width]);
        }
    }
    let states = pass.batch.states_mut::<FixedState>(site.sublayer).map(|(run, state)| (run, state.to_mut()));
    pass.cpu.recur(recurrence, states, inputs_of(recurrence, [wide, first, second]), mixed);
}

/// Needs [`State::can_take_back`].
pub fn take_back(recurrence: &Recurrence, cpu: &mut Cpu, memory: &mut Memory, state: &mut dyn State, len: usize) {
    let FixedState { now, trail } = (state as &mut dyn Any).downcast_mut().expect("the body made this state");
    let (now, trail) = (Arc::make_mut(now), trail.as_mut().expect("the last pass had guesses"));
    std::mem::swap(now, &mut trail.before);
    let run = Run { first_row: 0, first_position: trail.first_position, tokens: len - trail.first_position };
    let inputs = trail.inputs.each_mut().map(|rows| rows.resized(rows.len() / trail.tokens * run.tokens));
    cpu.recur(recurrence, [(run, now)].into_iter(), inputs_of(recurrence, inputs), &mut memory.mixed);
    trail.tokens = 0;
}

impl FixedState {
    /// Copies the state first if a fork shares it.
    fn to_mut(&mut self) -> &mut Buffer {
        Arc::make_mut(&mut self.now)
    }
}

impl State for FixedState {
    fn fork(&self) -> Box<dyn State> {
        Box::new(Self { now: Arc::clone(&self.now), trail: None })
    }

    fn can_go_back(&self, _len: usize) -> bool {
        false
    }

    fn go_back(&mut self, _len: usize) {
        unreachable!("a recurrent state cannot go back");
    }

    fn can_take_back(&self, len: usize) -> bool {
        self.trail.as_ref().is_some_and(|trail| trail.tokens > 0 && len > trail.first_position)
    }

    fn bytes_held(&self, _tokens: usize, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize {
        let copies = usize::from(is_unseen(Arc::as_ptr(&self.now).addr())) + usize::from(self.trail.is_some());
        copies * size_of_val::<[f32]>(&self.now)
    }

    fn pieces(&mut self, _: Access) -> Result<Pieces<'_>> {
        self.trail = None;
        // SAFETY: the one piece is the floats, which have just been made this state's alone.
        Ok(unsafe { Pieces::new(0, [self.to_mut().as_mut_ptr().cast()]) })
    }

    fn store(&self, put: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        put(bytemuck::cast_slice(&self.now[..]))
    }

    fn restore(&mut self, _tokens: usize, source: &mut dyn Read) -> io::Result<()> {
        source.read_exact(bytemuck::cast_slice_mut(&mut self.to_mut()[..]))
    }
}
