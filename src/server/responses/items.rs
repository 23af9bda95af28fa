//! One part of an answer as an item of a response, and the events that build that item.

use serde_json::{Value, json};

use super::tools::Origin;
use crate::server::turn::{Change, Part};

#[derive(Clone, Copy)]
pub struct Item<'a> {
    /// That of its response.
    pub key: &'a str,
    pub index: usize,
    pub part: &'a Part,
    /// For a call of a tool that was offered.
    pub origin: Option<&'a Origin>,
    /// For text, those of all its tokens.
    pub logprobs: &'a [Value],
}

impl Item<'_> {
    fn is_custom_call(&self) -> bool {
        self.origin.is_some_and(|origin| origin.is_custom)
    }

    fn id(&self) -> String {
        let kind = match self.part {
            Part::Reasoning(_) => "rs",
            Part::Text(_) => "msg",
            Part::Call(_) if self.is_custom_call() => "ctc",
            Part::Call(_) => "fc",
        };
        format!("{kind}_{}_{}", self.key, self.index)
    }

    /// The one part of a reasoning's summary, or of a message's content. Most clients show only a summary.
    fn inner_part(&self) -> Value {
        match self.part {
            Part::Text(text) => {
                json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs })
            }
            part => json!({ "type": "summary_text", "text": part.content() }),
        }
    }

    /// If the model did not call a custom tool as it was told to, the tool gets what it wrote, and can say so.
    fn custom_input(&self) -> String {
        let arguments: Value = serde_json::from_str(self.part.content()).unwrap_or_default();
        arguments["input"].as_str().unwrap_or(self.part.content()).to_owned()
    }

    pub fn to_json(self, status: &str) -> Value {
        let (id, inner) = (self.id(), Vec::from_iter((!self.part.content().is_empty()).then(|| self.inner_part())));
        let call = match self.part {
            Part::Reasoning(_) => return json!({ "id": id, "type": "reasoning", "summary": inner }),
            Part::Text(_) => {
                return json!({ "id": id, "type": "message", "role": "assistant", "status": status, "content": inner });
            }
            Part::Call(call) => call,
        };
        let mut item = match self.is_custom_call() {
            true => json!({ "id": id, "type": "custom_tool_call", "input": self.custom_input() }),
            false => json!({ "id": id, "type": "function_call", "arguments": call.function.arguments }),
        };
        (item["call_id"], item["status"]) = (call.id.clone().into(), status.into());
        item["name"] = self.origin.map_or(&call.function.name, |origin| &origin.name).clone().into();
        if let Some(namespace) = self.origin.and_then(|origin| origin.namespace.clone()) {
            item["namespace"] = namespace.into();
        }
        item
    }

    /// `new_logprobs` go with text that has grown, and `status` with an item that is closed.
    pub fn events(self, change: Change, new_logprobs: &[Value], status: &str) -> Vec<Value> {
        match change {
            Change::Opened => Item { part: &self.part.emptied(), logprobs: &[], ..self }.opening(),
            Change::Grew(more) => Vec::from_iter(self.delta(more, new_logprobs)),
            Change::Closed => self.closing(status),
        }
    }

    fn opening(self) -> Vec<Value> {
        let item = self.to_json("in_progress");
        let added = json!({ "type": "response.output_item.added", "output_index": self.index, "item": item });
        [added].into_iter().chain(self.inner_part_event("added")).collect()
    }

    fn delta(self, more: String, logprobs: &[Value]) -> Option<Value> {
        Some(match self.part {
            Part::Reasoning(_) => self.event("reasoning_summary_text.delta", json!({ "delta": more })),
            Part::Text(_) => self.event("output_text.delta", json!({ "delta": more, "logprobs": logprobs })),
            // Its input is inside a JSON string, and is sent when that is whole.
            Part::Call(_) if self.is_custom_call() => return None,
            Part::Call(_) => self.event("function_call_arguments.delta", json!({ "delta": more })),
        })
    }

    fn closing(self, status: &str) -> Vec<Value> {
        let item = self.to_json(status);
        let mut events = match self.part {
            Part::Reasoning(text) => vec![self.event("reasoning_summary_text.done", json!({ "text": text }))],
            Part::Text(text) => {
                vec![self.event("output_text.done", json!({ "text": text, "logprobs": self.logprobs }))]
            }
            Part::Call(_) if self.is_custom_call() => vec![
                self.event("custom_tool_call_input.delta", json!({ "delta": item["input"] })),
                self.event("custom_tool_call_input.done", json!({ "input": item["input"] })),
            ],
            Part::Call(_) => {
                let whole = json!({ "name": item["name"], "arguments": item["arguments"] });
                vec![self.event("function_call_arguments.done", whole)]
            }
        };
        events.extend(self.inner_part_event("done"));
        events.push(json!({ "type": "response.output_item.done", "output_index": self.index, "item": item }));
        events
    }

    fn inner_part_event(self, stage: &str) -> Option<Value> {
        let kind = match self.part {
            Part::Reasoning(_) => "reasoning_summary_part",
            Part::Text(_) => "content_part",
            Part::Call(_) => return None,
        };
        Some(self.event(&format!("{kind}.{stage}"), json!({ "part": self.inner_part() })))
    }

    /// Adds the event's type and the item's place to its own fields.
    fn event(self, kind: &str, mut event: Value) -> Value {
        event["type"] = format!("response.{kind}").into();
        (event["item_id"], event["output_index"]) = (self.id().into(), self.index.into());
        match self.part {
            Part::Reasoning(_) => event["summary_index"] = 0.into(),
            Part::Text(_) => event["content_index"] = 0.into(),
            Part::Call(_) => {}
        }
        event
    }
}
