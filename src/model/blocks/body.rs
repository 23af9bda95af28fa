//! What the network asks of a sublayer's body.

use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::Result;
use crate::cpu::{Cpu, Forms, KvType, Matrix, Operation};
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::Norm;
use crate::model::pass::{Memory, Pass};
use crate::model::routing::RoutedWork;
use crate::model::state::{Blanks, Rewind, State};

/// The methods that have defaults are for bodies that keep state.
pub trait Body: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Its matrices, in the order in which a pass reads them.
    fn matrices(&self) -> Vec<&Matrix>;

    /// The same, in the same order.
    fn matrices_mut(&mut self) -> Vec<&mut Matrix>;

    /// The forms in which it needs its input, which it finds in `memory.input`.
    fn input_forms(&self) -> Forms;

    /// Takes every row into the sequences' states. Some rows may then be dropped, so what [`emit`](Self::emit) needs
    /// must be left in the buffers that [`Pass::keep_wanted_rows`] keeps in step.
    fn absorb(&self, _pass: &mut Pass<'_, '_>, _site: Site<'_>) -> Result<()> {
        Ok(())
    }

    /// Works out what is to be added to each row of the residual.
    fn emit(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Output<'_>;

    /// The body as the plugin interface describes it. Each implementation takes itself apart with no `..`, so that a
    /// new field does not compile until it is passed on or declined.
    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined>;

    /// How far back its state can go, or `None` if it keeps none.
    fn rewind(&self) -> Option<Rewind> {
        None
    }

    /// The state of an empty sequence.
    fn empty_state(&self, _blanks: &mut Blanks) -> Option<Box<dyn State>> {
        None
    }

    /// The most that one sequence's state takes after `tokens`, which come in passes of at most `batch`.
    fn state_bytes(&self, _tokens: usize, _batch: usize, _kv_type: KvType) -> u64 {
        0
    }

    /// Makes its state what it was after `len` tokens. Needs [`State::can_take_back`].
    fn take_back(&self, _cpu: &mut Cpu, _memory: &mut Memory, state: &mut dyn State, len: usize) {
        state.go_back(len);
    }

    /// Another sublayer whose state it reads.
    fn borrowed_state(&self) -> Option<usize> {
        None
    }

    /// Whether a token's result depends on later tokens, so that a sequence must be read in one pass.
    fn looks_ahead(&self) -> bool {
        false
    }

    /// A loop that only long sequences reach.
    fn late_operation(&self) -> Option<Operation> {
        None
    }

    /// Its routed experts, if it has any.
    fn routed(&self) -> Option<&dyn Routed> {
        None
    }
}

/// Experts that a router chooses among. A device may leave some of them to the host.
pub trait Routed {
    /// How many there are, and how many each token goes through.
    fn count_and_used(&self) -> (usize, usize);

    /// The length of their input and their output.
    fn width(&self) -> usize;

    /// How many of the body's last matrices they are.
    fn matrix_count(&self) -> usize;

    /// Gives each slot of the routing its expert's output. `rows` are the residual's, unless they have been narrowed, and
    /// `norm` is the sublayer's.
    fn run(&self, work: &mut RoutedWork<'_>, rows: &[f32], norm: Option<&Norm>);
}

/// What a body is told of the sublayer around it.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    /// The place of its state in a sequence.
    pub sublayer: usize,
    /// What made its input out of the residual.
    pub norm: Option<&'a Norm>,
}

#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// This matrix times `memory.hidden`. The sublayer multiplies, since it can often add the product as it is made.
    Product(&'a Matrix),
    /// The rows of `memory.mixed`.
    Rows,
    /// Nothing: it has added to the streams itself.
    Added,
}
