//! The end of a request that need not be on the model's thread: counting the answer, and checking it when it is whole.

use super::{Event, FinishReason, Piece, Usage};
use crate::Result;

/// Turns one [`Generator`](super::Generator)'s pieces into the events of its request.
pub(crate) struct EventReader {
    usage: Usage,
    parallel_calls: bool,
    calls: usize,
}

impl EventReader {
    pub(super) fn new(prompt_tokens: usize, parallel_calls: bool) -> Self {
        Self { usage: Usage { prompt_tokens, ..Usage::default() }, parallel_calls, calls: 0 }
    }

    pub fn read(&mut self, pieces: Vec<Piece>) -> Vec<Event> {
        self.usage.completion_tokens += pieces.iter().filter(|piece| piece.id.is_some()).count();
        pieces.into_iter().flat_map(|piece| piece.events).filter(|event| self.keeps(event)).collect()
    }

    fn keeps(&mut self, event: &Event) -> bool {
        self.calls += usize::from(matches!(event, Event::CallBegun { .. }));
        let is_call = matches!(event, Event::CallBegun { .. } | Event::Arguments(_));
        !is_call || self.parallel_calls || self.calls == 1
    }

    /// The last events, once every piece has been read.
    pub fn finish(self, reason: FinishReason, cached_tokens: usize) -> Result<Vec<Event>> {
        let reason = if reason == FinishReason::Stop && self.calls > 0 { FinishReason::ToolCalls } else { reason };
        Ok(vec![Event::End { reason, usage: Usage { cached_tokens, ..self.usage } }])
    }
}
