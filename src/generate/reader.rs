//! The end of a request that need not be on the model's thread: counting the answer, and checking it when it is whole.

use super::constraint::CallSchemas;
use super::{Event, FinishReason, Piece, Refusal, Schema, Subject, Usage};
use crate::Result;
use crate::text::FunctionCall;

/// Turns one [`Generator`](super::Generator)'s pieces into the events of its request.
pub(crate) struct EventReader {
    pub(super) parallel_calls: bool,
    pub(super) call_schemas: Option<CallSchemas>,
    /// The schema of the answer's text, and that text so far.
    pub(super) text_schema: Option<(Schema, String)>,
    usage: Usage,
    calls: Vec<FunctionCall>,
    /// Whether the call being written is one more than the request allows.
    in_surplus_call: bool,
    cut_short: bool,
}

impl EventReader {
    /// One that lets everything through.
    pub(super) fn new(prompt_tokens: usize) -> Self {
        Self {
            parallel_calls: true,
            call_schemas: None,
            text_schema: None,
            usage: Usage { prompt_tokens, ..Usage::default() },
            calls: Vec::new(),
            in_surplus_call: false,
            cut_short: false,
        }
    }

    /// Tokens that give nothing else give [`Event::Progress`].
    pub fn read(&mut self, pieces: Vec<Piece>) -> Vec<Event> {
        let written_before = self.usage.completion_tokens;
        for piece in &pieces {
            self.usage.completion_tokens += usize::from(piece.id.is_some());
            if piece.events.iter().any(|event| matches!(event, Event::Reasoning(_))) {
                self.usage.reasoning_tokens = self.usage.completion_tokens;
            }
            self.cut_short |= piece.cut_short;
        }
        let events: Vec<_> =
            pieces.into_iter().flat_map(|piece| piece.events).filter(|event| self.admit(event)).collect();
        if events.is_empty() && self.written() > written_before { vec![Event::Progress] } else { events }
    }

    /// The tokens of the answer so far.
    pub fn written(&self) -> usize {
        self.usage.completion_tokens
    }

    /// Notes an event, and tells whether it is to be passed on.
    fn admit(&mut self, event: &Event) -> bool {
        if let Event::CallBegun { .. } = event {
            self.in_surplus_call = !self.parallel_calls && !self.calls.is_empty();
        }
        match event {
            Event::CallBegun { .. } | Event::Arguments(_) | Event::CallAbandoned if self.in_surplus_call => {
                return false;
            }
            Event::CallBegun { name, .. } => {
                self.calls.push(FunctionCall { name: name.clone(), arguments: String::new() })
            }
            Event::Arguments(more) => {
                if let Some(call) = self.calls.last_mut() {
                    call.arguments += more;
                }
            }
            Event::CallAbandoned => drop(self.calls.pop()),
            Event::Text(more) => {
                if let Some((_, text)) = &mut self.text_schema {
                    *text += more;
                }
            }
            _ => {}
        }
        true
    }

    /// The last events, once every piece has been read. With a schema, this can take long.
    pub fn finish(self, reason: FinishReason, cached_tokens: usize) -> Result<Vec<Event>, Refusal> {
        if reason != FinishReason::Cancelled {
            self.check().map_err(|error| Subject::Answer.refusal(error))?;
        }
        let called = reason == FinishReason::Stop && !self.calls.is_empty();
        let reason = if called { FinishReason::ToolCalls } else { reason };
        Ok(vec![Event::End { reason, usage: Usage { cached_tokens, ..self.usage } }])
    }

    /// Checks what a grammar cannot hold.
    fn check(&self) -> Result<()> {
        if let Some(schemas) = &self.call_schemas {
            self.calls.iter().try_for_each(|call| schemas.check(call))?;
        }
        match &self.text_schema {
            Some((schema, text)) if self.calls.is_empty() && !self.cut_short => schema.check(text),
            _ => Ok(()),
        }
    }
}
