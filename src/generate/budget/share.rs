//! What one of several models is given of the memory that they have in common.

use super::{LEAST_CONTEXT, TRIE_BYTES, stack_bytes};
use crate::generate::scheduler::{logits_bytes, sequence_bytes};
use crate::gguf::{Gguf, Value};
use crate::report::MemoryNeed;
use crate::{LoadOptions, Result};

/// What is set aside for a model for as long as it is loaded. It is worked out from the file's header.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    /// The weights, a pass's buffers and logits, and the vocabulary.
    pub fixed: u64,
    /// One sequence of the full context, so that the oldest answer can always finish.
    pub contexts: u64,
    pub context: usize,
}

impl Share {
    /// `room` is for all the models. Unless the user chose the context, it is halved until it takes at most half of what
    /// the weights leave. So it does not depend on which other models are loaded, and there is room left for them.
    pub fn of(file: &Gguf, options: &LoadOptions, parallel: usize, helpers: usize, room: u64) -> Result<Self> {
        let need = |context| MemoryNeed::of(file, &LoadOptions { context, ..options.clone() });
        let vocabulary = match file.metadata().get("tokenizer.ggml.tokens") {
            Some(Value::Array(tokens)) => tokens.len(),
            _ => 0,
        };
        let for_drawing = logits_bytes(vocabulary, parallel).saturating_add(vocabulary as u64 * TRIE_BYTES);
        let beside_the_model = for_drawing.saturating_add(stack_bytes(helpers as u64));
        // One token's state stands for the part that does not grow, which is all of a recurrent layer's.
        let (trained, least_state) = (need(None)?.context, need(Some(1))?.state);
        let mut context = options.context.map_or(trained, |chosen| chosen.min(trained));
        loop {
            let MemoryNeed { weights, working, state, .. } = need(Some(context))?;
            let fixed = beside_the_model.saturating_add(weights + working);
            let contexts = sequence_bytes(state + least_state, context);
            if options.context.is_some() || context <= LEAST_CONTEXT || contexts <= room.saturating_sub(fixed) / 2 {
                return Ok(Self { fixed, contexts, context });
            }
            context = (context / 2).max(LEAST_CONTEXT);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.fixed.saturating_add(self.contexts)
    }
}
