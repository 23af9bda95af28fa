//! Dividing a server's memory among all that requests can fill.
//!
//! A request borrows from `bodies`, then from `preparing`, and then waits for room among the contexts. Whoever holds a
//! later part never waits for an earlier one, and the oldest answer always has room, so there is no deadlock. The parts
//! are fixed because memory that the heap frees cannot be relied on for the KV cache's slabs, nor the reverse.

mod account;
mod share;

pub(crate) use self::account::{Account, Lanes, Lease};
pub(crate) use self::share::Share;
use super::scheduler::{Footprint, logits_bytes};
use crate::report::MemoryNeed;
use crate::{Model, Result, heap};

const MEGABYTE: u64 = 1_000_000;
/// Requests have this much even where one context takes all the rest. The model's own plan has the slack for it.
const LEAST_FOR_REQUESTS: u64 = 32 * MEGABYTE;
/// Neither preparing nor replies can make use of more.
const LARGEST_PART: u64 = 1_000 * MEGABYTE;
/// More of the largest bodies than this would only wait to be prepared.
const MOST_LARGE_BODIES: usize = 16;
/// A context that the user did not choose is shortened to make room for requests, but not below this.
const LEAST_CONTEXT: usize = 4096;
/// The stacks of the threads for HTTP, the model, the log and the disk.
const STACK_BYTES: u64 = 12 * MEGABYTE;
/// The stacks of a thread that prepares requests, of the one that it starts for a template, and of one that draws.
const HELPER_STACK_BYTES: u64 = 32 * MEGABYTE;
/// For a grammar while it is compiled.
const GRAMMAR_BYTES: u64 = 8 * MEGABYTE;
/// The vocabulary as grammars need it, for each token.
const TRIE_BYTES: u64 = 256;

/// The limits that say how much requests can ask for.
pub(crate) struct RequestLimits {
    /// How many answers are written at once.
    pub parallel: usize,
    /// How many requests are taken, waiting or not.
    pub places: usize,
    pub body_bytes: usize,
}

/// The memory for one model's sequences.
#[derive(Clone, Copy)]
pub(crate) struct Contexts {
    /// For the sequences of answers. Caches have what those leave.
    pub bytes: u64,
    /// The most tokens in one of them.
    pub longest: usize,
}

/// The memory for requests, whichever model they are for.
pub(crate) struct Budget {
    /// The sum of the parts, or `None` where the system does not tell what is free.
    pub total: Option<u64>,
    /// For connections' buffers.
    pub connections: u64,
    /// For bodies, from their arrival until they are parsed.
    pub bodies: Lanes,
    /// For parsing, rendering and tokenizing, and then for what a request keeps of that.
    pub preparing: Lanes,
    /// For what has been written and not yet sent.
    pub replies: Account,
    /// How many threads may prepare requests, and how many may draw under grammars.
    pub helpers: usize,
}

impl Budget {
    /// Divides what is left beside a server's only model.
    pub fn beside(model: &Model, draft: Option<&Model>, limits: &RequestLimits) -> Result<(Self, Contexts)> {
        let (known, footprint) = (usable_bytes(model, draft)?, Footprint { model, draft });
        let usable = known.unwrap_or(u64::MAX);
        let helpers = helpers_within(usable);
        let grammars = helpers * GRAMMAR_BYTES + model.vocabulary() as u64 * TRIE_BYTES;
        let logits = logits_bytes(model.vocabulary(), limits.parallel);
        let usable = usable.saturating_sub(grammars + stack_bytes(helpers)).saturating_sub(logits);

        let promised = model.options().context.unwrap_or(LEAST_CONTEXT).min(model.context());
        let left_by = |context| usable.saturating_sub(footprint.of_sequence(context));
        let for_requests = left_by(model.context()).clamp(usable / 8, usable / 4).min(left_by(promised));
        let budget = Self::of_parts(for_requests, known.is_some(), helpers, limits);
        let bytes = usable.saturating_sub(budget.total.unwrap_or(0)).max(footprint.of_sequence(promised));
        Ok((budget, Contexts { bytes, longest: footprint.longest_within(bytes) }))
    }

    /// Takes the requests' part of `memory` before any model is loaded, and returns it with the room left for models.
    pub fn before_models(memory: Option<u64>, limits: &RequestLimits) -> (Self, u64) {
        let usable = memory.unwrap_or(u64::MAX);
        let helpers = helpers_within(usable);
        let budget = Self::of_parts(usable / 16, memory.is_some(), helpers, limits);
        let taken = budget.total.unwrap_or(0) + helpers * GRAMMAR_BYTES + stack_bytes(helpers);
        (budget, usable.saturating_sub(taken))
    }

    fn of_parts(bytes: u64, is_known: bool, helpers: u64, limits: &RequestLimits) -> Self {
        let sixteenth = bytes.max(LEAST_FOR_REQUESTS) / 16;
        let large_bodies = limits.body_bytes.saturating_mul(limits.places.min(MOST_LARGE_BODIES) + 1) as u64;
        let bodies = (3 * sixteenth).min(large_bodies.max(MEGABYTE));
        let [connections, preparing, replies] = [1, 8, 4].map(|parts| (parts * sixteenth).min(LARGEST_PART));
        Self {
            total: is_known.then_some(connections + bodies + preparing + replies),
            connections,
            bodies: Lanes::new(bodies),
            preparing: Lanes::new(preparing),
            replies: Account::new(replies),
            helpers: helpers as usize,
        }
    }
}

fn helpers_within(usable: u64) -> u64 {
    (usable / (400 * MEGABYTE)).clamp(2, 8)
}

/// Stacks are hardly touched, so they count only where address space does.
fn stack_bytes(helpers: u64) -> u64 {
    if heap::has_address_limit() { STACK_BYTES + helpers * HELPER_STACK_BYTES } else { 0 }
}

/// What the model's plan left, or what is free now that the tokenizer and any draft model are loaded, if that is less.
fn usable_bytes(model: &Model, draft: Option<&Model>) -> Result<Option<u64>> {
    let need = |model: &Model| MemoryNeed::of(model.file(), model.options());
    let (draft_weights, draft_working) =
        draft.map(need).transpose()?.map_or((0, 0), |need| (need.weights, need.working));
    let working = need(model)?.working + draft_working;
    let planned = model.spare_bytes().map(|spare| spare.saturating_sub(draft_weights + draft_working));
    let free = crate::os::free_memory().map(|free| free.saturating_sub(working));
    Ok(planned.into_iter().chain(free).min())
}
