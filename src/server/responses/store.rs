//! Recent responses, kept in memory so that a request can refer to them and need not send them again.
//!
//! A response's id is `resp_KEY`, and its items' ids are `KIND_KEY_INDEX`, so that either leads to it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::Bytes;
use axum::http::StatusCode;

use crate::generate::{Account, Lease};
use crate::server::error::{ApiError, ApiResult};
use crate::server::turn::Part;
use crate::text::Message;

/// Bounds the time of a look-up.
const MOST_RESPONSES: usize = 4096;
/// For a message or a call, beside its text.
const MESSAGE_BYTES: usize = 256;

pub struct Stored {
    pub(super) key: String,
    /// What it answered, without the instructions, which do not carry over.
    pub(super) conversation: Vec<Message>,
    pub(super) parts: Vec<Part>,
    pub json: Bytes,
}

impl Stored {
    /// What a request that goes on from it holds of it.
    pub(super) fn text_bytes(&self) -> usize {
        let message_bytes = |message: &Message| {
            let calls = message
                .tool_calls
                .iter()
                .map(|call| MESSAGE_BYTES + call.id.len() + call.function.name.len() + call.function.arguments.len());
            let texts = [Some(&message.content), message.reasoning_content.as_ref(), message.tool_call_id.as_ref()];
            MESSAGE_BYTES + texts.into_iter().flatten().map(String::len).chain(calls).sum::<usize>()
        };
        self.conversation.iter().map(message_bytes).chain(self.parts.iter().map(part_bytes)).sum()
    }
}

pub(super) fn part_bytes(part: &Part) -> usize {
    MESSAGE_BYTES + part.content().len()
}

pub struct Store {
    /// The least recently used first, each with its size.
    responses: Mutex<VecDeque<(Arc<Stored>, u64)>>,
    memory: Lease,
    capacity: u64,
}

impl Store {
    /// One that takes up to a quarter of the memory for `replies`.
    pub fn within(replies: &Account) -> Self {
        Self { responses: Mutex::default(), memory: replies.empty_lease(), capacity: replies.capacity() / 4 }
    }

    fn responses(&self) -> MutexGuard<'_, VecDeque<(Arc<Stored>, u64)>> {
        self.responses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn insert(&self, stored: Stored) {
        let bytes = (stored.text_bytes() + stored.json.len()) as u64;
        if bytes > self.capacity {
            return tracing::warn!(
                "a response of {bytes} bytes is too large to be stored; give the server more memory"
            );
        }
        let (mut responses, mut held) = (self.responses(), self.memory.bytes() + bytes);
        responses.push_back((Arc::new(stored), bytes));
        while held > self.capacity || responses.len() > MOST_RESPONSES {
            held -= responses.pop_front().map_or(0, |(_, bytes)| bytes);
        }
        self.memory.set(held);
    }

    fn find(&self, key: &str) -> Option<Arc<Stored>> {
        let mut responses = self.responses();
        let index = responses.iter().rposition(|(stored, _)| stored.key == key)?;
        let found = responses.remove(index)?;
        responses.push_back(found.clone());
        Some(found.0)
    }

    pub fn response(&self, id: &str) -> ApiResult<Arc<Stored>> {
        id.strip_prefix("resp_").and_then(|key| self.find(key)).ok_or_else(|| not_stored("response", id))
    }

    pub(super) fn item(&self, id: &str) -> ApiResult<Part> {
        let find = || {
            let (key, index) = id.split_once('_')?.1.split_once('_')?;
            self.find(key)?.parts.get(index.parse::<usize>().ok()?).cloned()
        };
        find().ok_or_else(|| not_stored("item", id))
    }

    pub fn forget(&self, id: &str) -> ApiResult<()> {
        let found = self.response(id)?;
        let mut responses = self.responses();
        responses.retain(|(stored, _)| !Arc::ptr_eq(stored, &found));
        self.memory.set(responses.iter().map(|(_, bytes)| bytes).sum());
        Ok(())
    }
}

fn not_stored(kind: &str, id: &str) -> ApiError {
    let message = format!(
        "the {kind} {id:?} is not found: only recent responses are kept, until the server stops; send the whole \
         conversation, with store set to false"
    );
    ApiError::new(StatusCode::NOT_FOUND, message).with_reason("it refers to a response that is not stored")
}
