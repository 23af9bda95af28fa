//! Anthropic's messages, which are lists of blocks, as a conversation.

use serde_json::Value;

use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::server::fields::content::{self, string, take};
use crate::text::{Message, ToolCall};

pub fn read(fields: &mut Fields) -> ApiResult<Vec<Message>> {
    let system = content::text("system", fields.take("system").unwrap_or_default())?;
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::system(system)));
    for (index, mut message) in fields.required::<Vec<Value>>("messages")?.into_iter().enumerate() {
        let (place, content) = (format!("messages[{index}].content"), take(&mut message, "content"));
        match message["role"].as_str() {
            Some("assistant") => messages.push(assistant(&place, content)?),
            Some("system") if index == 0 => messages.push(Message::system(content::text(&place, content)?)),
            // Claude Code adds reminders as system messages. Many templates would have them moved to the start, and the
            // whole conversation would then be read again for each.
            Some("user" | "system") => messages.extend(user(&place, content)?),
            _ => return Err(ApiError::field(&format!("messages[{index}].role"), "give user, assistant or system")),
        }
    }
    Ok(messages)
}

/// A message for each tool's result, and then one for the text.
fn user(place: &str, content: Value) -> ApiResult<Vec<Message>> {
    let (mut messages, mut texts) = (Vec::new(), Vec::new());
    for mut block in content::blocks(place, content)? {
        if block["type"] == "tool_result" {
            let result = content::text(place, take(&mut block, "content"))?;
            // No template has a place for the flag.
            let result = if block["is_error"] == true { format!("Error: {result}") } else { result };
            messages.push(Message::tool(string(place, &mut block, "tool_use_id")?, result));
        } else {
            texts.push(content::block_text(place, block)?);
        }
    }
    if messages.is_empty() || !texts.is_empty() {
        messages.push(Message::user(texts.join("\n")));
    }
    Ok(messages)
}

fn assistant(place: &str, content: Value) -> ApiResult<Message> {
    let (mut texts, mut thoughts, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    for mut block in content::blocks(place, content)? {
        match block["type"].as_str() {
            Some("thinking") => thoughts.push(string(place, &mut block, "thinking")?),
            // Only the model that wrote it can read it.
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let (id, name) = (string(place, &mut block, "id")?, string(place, &mut block, "name")?);
                if !block["input"].is_object() {
                    return Err(ApiError::field(&format!("{place}.input"), "expected an object"));
                }
                calls.push(ToolCall::new(id, name, block["input"].to_string()));
            }
            _ => texts.push(content::block_text(place, block)?),
        }
    }
    let reasoning_content = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
    Ok(Message { reasoning_content, tool_calls: calls, ..Message::assistant(texts.join("\n")) })
}
