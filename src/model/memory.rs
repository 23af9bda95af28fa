//! How much memory a run needs, and what to do when there is less.

use super::network::Network;
use super::options::LoadOptions;
use super::placement::Placement;
use crate::cpu::{Dispatch, Isa, Matrix};
use crate::gguf::Gguf;
use crate::{Error, Result};

/// The context that is kept room for, in preference to packed weights, when none is asked for.
pub const LEAST_DEFAULT_CONTEXT: usize = 4096;
/// The program, its tokenizer and the threads' scratch.
const FIXED_BYTES: u64 = 64 << 20;

/// What a model takes in host memory, in bytes.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryNeed {
    /// The packed matrices.
    pub weights: u64,
    /// An upper estimate of one pass's buffers and of the program itself.
    pub working: u64,
    /// One sequence's KV cache and recurrent state when the context is full.
    pub state: u64,
    /// The context that `state` is for.
    pub context: usize,
}

impl MemoryNeed {
    /// Works it out from the file's header. Fails for a file that could not be loaded.
    pub fn of(file: &Gguf, options: &LoadOptions) -> Result<Self> {
        options.check()?;
        let translated = super::ollama::translated(file);
        let file = translated.as_ref().unwrap_or(file);
        let network = Network::open(file, options.context, &mut Dispatch::new(Some(Isa::Scalar), false, None)?)?;
        let options = &network.fitted(options);
        Ok(need(&network, &Placement::default(), options, options.context.unwrap_or(network.trained_context)))
    }

    /// All of it.
    pub fn total(&self) -> u64 {
        self.weights + self.working + self.state
    }
}

pub fn need(network: &Network, placement: &Placement, options: &LoadOptions, context: usize) -> MemoryNeed {
    let matrices = network.matrices();
    let slots = network.experts_used().unwrap_or(0);
    let widest = matrices[..matrices.len() - 1].iter().map(|matrix| rows_for_each_token(matrix)).max().unwrap_or(0);
    let widest_copies = if network.final_gate.is_some() { 5 } else { 2 };
    let row_bytes = size_of::<f32>() * (widest_copies * widest + (6 + 2 * slots) * network.width);
    MemoryNeed {
        weights: placement.host_matrices(network).map(|matrix| matrix.packed_bytes() as u64).sum(),
        working: FIXED_BYTES + (options.batch.min(context) * row_bytes) as u64,
        state: state_bytes(network, placement, options, context),
        context,
    }
}

/// The slots of routed experts are counted apart.
fn rows_for_each_token(matrix: &Matrix) -> usize {
    matrix.rows() * if matrix.is_routed() { 1 } else { matrix.experts() }
}

/// One sequence's state on the host after `tokens` tokens.
pub fn state_bytes(network: &Network, placement: &Placement, options: &LoadOptions, tokens: usize) -> u64 {
    let bodies = placement.host_sublayers(network).map(|sublayer| &sublayer.body);
    bodies.map(|body| body.state_bytes(tokens, options.batch, options.kv_type)).sum()
}

/// The context to allow, and the bytes that may go to packed weights.
pub struct Budget {
    pub context: usize,
    pub for_weights: u64,
    /// What is left for sequences and all else, beside the weights and one pass; `None` if the system does not tell.
    pub spare: Option<u64>,
}

/// `free` is `None` where the system does not tell.
pub fn budget(network: &Network, placement: &Placement, options: &LoadOptions, free: Option<u64>) -> Result<Budget> {
    let most = options.context.unwrap_or(network.trained_context);
    let Some(free) = free else { return Ok(Budget { context: most, for_weights: u64::MAX, spare: None }) };
    let longest_within = |bytes: u64| {
        let (mut fits, mut too_long) = (0, most + 1);
        while too_long - fits > 1 {
            let middle = fits + (too_long - fits) / 2;
            let need = need(network, placement, options, middle);
            *(if need.working + need.state <= bytes { &mut fits } else { &mut too_long }) = middle;
        }
        fits
    };
    let least = need(network, placement, options, options.context.unwrap_or(most.min(LEAST_DEFAULT_CONTEXT)));
    let beside_weights = longest_within(free.saturating_sub(least.weights));
    let Some(for_weights) = free.checked_sub(least.working + least.state) else {
        let remedy = match if beside_weights > 0 { beside_weights } else { longest_within(free) } {
            0 => "free some memory".to_owned(),
            context => format!("--context {context} would fit, and --kv q8 nearly halves the cache"),
        };
        let (context, needed, free) = (least.context, megabytes(least.working + least.state), megabytes(free));
        return Err(Error::BadInput(format!(
            "a context of {context} needs {needed} MB besides the weights, and {free} MB of memory is free; {remedy}"
        )));
    };
    if for_weights < least.weights {
        let or_context = match beside_weights {
            0 => String::new(),
            context => format!(", or --context {context},"),
        };
        tracing::warn!(
            "this model needs {} MB and {} MB of memory is free, so weights will be read from the file as they are \
             used, which is slow; a file under {} MB{or_context} would run at full speed",
            megabytes(least.total()),
            megabytes(free),
            for_weights / 1_000_000
        );
        // The rest is left to the page cache, through which the other weights pass.
        return Ok(Budget { context: least.context, for_weights: for_weights / 4 * 3, spare: Some(least.state) });
    }
    let working = need(network, placement, options, beside_weights).working;
    Ok(Budget { context: beside_weights, for_weights, spare: Some(free - least.weights - working) })
}

fn megabytes(bytes: u64) -> u64 {
    bytes.div_ceil(1_000_000)
}
