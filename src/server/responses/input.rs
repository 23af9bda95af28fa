//! A list of items as a conversation. The assistant's items that follow each other are one turn.

use serde_json::{Value, json};

use super::store::{Store, part_bytes};
use super::tools::{Tools, function_name};
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::content::{self, string, take};
use crate::server::fields::read;
use crate::server::turn::Part;
use crate::text::{MAX_PROMPT_BYTES, Message, Role, ToolCall};

pub struct Conversation<'s> {
    pub messages: Vec<Message>,
    /// How much of it came from the store.
    pub recalled_bytes: usize,
    store: &'s Store,
}

impl<'s> Conversation<'s> {
    pub fn new(store: &'s Store) -> Self {
        Self { messages: Vec::new(), recalled_bytes: 0, store }
    }

    /// Begins with all that a stored response was asked, and its answer.
    pub fn go_on_from(&mut self, response_id: &str) -> ApiResult<()> {
        let previous = self.store.response(response_id)?;
        self.recall(previous.text_bytes())?;
        self.messages.clone_from(&previous.conversation);
        previous.parts.iter().for_each(|part| self.add_part(part.clone()));
        Ok(())
    }

    /// A few bytes of a body can refer to many, so the total is bounded as a body's is.
    fn recall(&mut self, bytes: usize) -> ApiResult<()> {
        self.recalled_bytes += bytes;
        if self.recalled_bytes > MAX_PROMPT_BYTES {
            let problem = format!("it refers to more than {} MiB of stored text", MAX_PROMPT_BYTES >> 20);
            return Err(ApiError::field("input", problem));
        }
        Ok(())
    }

    /// Adds a string or a list of items, some of which may add `tools`.
    pub fn add_input(&mut self, input: Value, tools: &mut Tools) -> ApiResult<()> {
        let items =
            if input.is_string() { vec![json!({ "role": "user", "content": input })] } else { read("input", input)? };
        (0..).zip(items).try_for_each(|(index, item)| self.add_item(&format!("input[{index}]"), item, tools))
    }

    fn add_item(&mut self, place: &str, mut item: Value, tools: &mut Tools) -> ApiResult<()> {
        let untyped = if item["role"].is_null() && item["id"].is_string() { "item_reference" } else { "message" };
        match &*item["type"].as_str().unwrap_or(untyped).to_owned() {
            "message" => {
                let text = content::text(&format!("{place}.content"), take(&mut item, "content"))?;
                match read(&format!("{place}.role"), take(&mut item, "role"))? {
                    Role::Assistant => self.add_part(Part::Text(text)),
                    role => self.messages.push(Message::new(role, text)),
                }
            }
            "reasoning" => {
                let [full, summary] = ["content", "summary"].map(|key| content::text(place, take(&mut item, key)));
                // One that has only another model's encrypted content has nothing to show.
                if let Some(text) = [full?, summary?].into_iter().find(|text| !text.is_empty()) {
                    self.add_part(Part::Reasoning(text));
                }
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let arguments = match kind {
                    "function_call" => string(place, &mut item, "arguments")?,
                    _ => json!({ "input": string(place, &mut item, "input")? }).to_string(),
                };
                let (id, name) = (string(place, &mut item, "call_id")?, string(place, &mut item, "name")?);
                self.add_part(Part::Call(ToolCall::new(
                    id,
                    function_name(item["namespace"].as_str(), &name),
                    arguments,
                )));
            }
            "function_call_output" | "custom_tool_call_output" => {
                let result = content::text(&format!("{place}.output"), take(&mut item, "output"))?;
                self.messages.push(Message::tool(string(place, &mut item, "call_id")?, result));
            }
            "item_reference" => {
                let part = self.store.item(&string(place, &mut item, "id")?)?;
                self.recall(part_bytes(&part))?;
                self.add_part(part);
            }
            "additional_tools" => tools.add(&format!("{place}.tools"), take(&mut item, "tools"), None)?,
            kind => {
                let remedy = format!("send messages, reasoning, calls and their outputs, and no {kind:?}");
                return Err(ApiError::unsupported(place, &remedy));
            }
        }
        Ok(())
    }

    /// A turn has at most one reasoning, which comes first, and text that follows text is another turn.
    fn add_part(&mut self, part: Part) {
        let joins = |turn: &Message| match part {
            Part::Reasoning(_) => false,
            Part::Text(_) => turn.content.is_empty() || !turn.tool_calls.is_empty(),
            Part::Call(_) => true,
        };
        if !self.messages.last().is_some_and(|last| last.role == Role::Assistant && joins(last)) {
            self.messages.push(Message::assistant(""));
        }
        let turn = self.messages.last_mut().expect("there is one by now");
        match part {
            Part::Reasoning(text) => turn.reasoning_content = Some(text),
            Part::Text(text) => turn.content += &text,
            Part::Call(call) => turn.tool_calls.push(call),
        }
    }
}
