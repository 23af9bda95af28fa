//! An answer as a list of parts, which is how Anthropic's dialect, Responses and ollama's give it.

use super::error::{ApiError, ApiResult};
use crate::text::{FunctionCall, ToolCall};
use crate::{Event, FinishReason};

#[derive(Clone)]
pub enum Part {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
}

impl Part {
    /// Its text, or a call's arguments.
    pub fn content(&self) -> &str {
        match self {
            Self::Reasoning(text) | Self::Text(text) => text,
            Self::Call(call) => &call.function.arguments,
        }
    }

    /// The same part as it was when it was opened.
    pub fn emptied(&self) -> Self {
        match self {
            Self::Reasoning(_) => Self::Reasoning(String::new()),
            Self::Text(_) => Self::Text(String::new()),
            Self::Call(call) => Self::Call(ToolCall::new(&call.id, &call.function.name, "")),
        }
    }
}

/// What a stream must tell of a part.
pub enum Change {
    Opened,
    Grew(String),
    Closed,
}

pub struct Turn {
    pub parts: Vec<Part>,
    streams: bool,
    /// Whether a stream has begun a call that came to nothing. That call stays the last part, and is never closed.
    has_broken_call: bool,
}

impl Turn {
    pub fn new(streams: bool) -> Self {
        Self { parts: Vec::new(), streams, has_broken_call: false }
    }

    /// Adds an event. For a stream, it returns the changes, each with the index of its part.
    pub fn push(&mut self, event: Event) -> Vec<(usize, Change)> {
        let (opened, more) = match (event, self.parts.last_mut()) {
            _ if self.has_broken_call => return Vec::new(),
            (Event::Reasoning(more), Some(Part::Reasoning(text)))
            | (Event::Text(more), Some(Part::Text(text)))
            | (
                Event::Arguments(more),
                Some(Part::Call(ToolCall { function: FunctionCall { arguments: text, .. }, .. })),
            ) => {
                *text += &more;
                (None, Some(more))
            }
            (Event::Reasoning(text), _) => (Some(Part::Reasoning(text.clone())), Some(text)),
            (Event::Text(text), _) => (Some(Part::Text(text.clone())), Some(text)),
            (Event::CallBegun { id, name }, _) => (Some(Part::Call(ToolCall::new(id, name, ""))), None),
            (Event::CallAbandoned, _) => {
                self.abandon_call();
                return Vec::new();
            }
            _ => return Vec::new(),
        };
        let mut changes = Vec::new();
        if let Some(part) = opened {
            changes.extend(self.closing());
            changes.push((self.parts.len(), Change::Opened));
            self.parts.push(part);
        }
        changes.extend(more.map(|more| (self.parts.len() - 1, Change::Grew(more))));
        if self.streams { changes } else { Vec::new() }
    }

    fn abandon_call(&mut self) {
        if self.streams {
            self.has_broken_call = true;
        } else {
            self.parts.pop();
        }
    }

    fn closing(&self) -> Option<(usize, Change)> {
        Some((self.parts.len().checked_sub(1)?, Change::Closed))
    }

    pub fn has_broken_call(&self) -> bool {
        self.has_broken_call
    }

    /// The change that closes a stream's last part. A call that was cut off has none, and a malformed one is an error.
    pub fn end(&self, reason: FinishReason) -> ApiResult<Option<(usize, Change)>> {
        if self.has_broken_call && reason != FinishReason::Length {
            return Err(ApiError::malformed_call());
        }
        Ok(self.closing().filter(|_| self.streams && !self.has_broken_call))
    }
}
