//! The objects inside a body's lists: content blocks, items and tools. Their errors name the place, as in `input[2]`.

use serde_json::{Map, Value, json};

use crate::server::error::{ApiError, ApiResult};
use crate::text::{Message, Role};

/// The types of block that hold something other than text, in Anthropic's dialect and in Responses.
const NOT_TEXT: [&str; 7] = ["image", "document", "input_image", "input_file", "input_audio", "image_url", "file"];

/// Takes the string `key` out of `object`.
pub fn string(place: &str, object: &mut Value, key: &str) -> ApiResult<String> {
    match take(object, key) {
        Value::String(text) => Ok(text),
        _ => Err(ApiError::field(&format!("{place}.{key}"), "expected a string")),
    }
}

/// Takes `key` out of `object`. It is null if there is no such key, or no object.
pub fn take(object: &mut Value, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}

/// Content as a list of blocks, of which a string is the only one.
pub fn blocks(place: &str, content: Value) -> ApiResult<Vec<Value>> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![json!({ "type": "text", "text": text })]),
        Value::Array(blocks) => Ok(blocks),
        _ => Err(ApiError::field(place, "expected a string or a list")),
    }
}

/// The text of content, with its blocks joined by newlines as a chat's parts are.
pub fn text(place: &str, content: Value) -> ApiResult<String> {
    let texts = blocks(place, content)?.into_iter().map(|block| block_text(place, block));
    Ok(texts.collect::<ApiResult<Vec<_>>>()?.join("\n"))
}

pub fn block_text(place: &str, mut block: Value) -> ApiResult<String> {
    let key = match block["type"].as_str().unwrap_or_default() {
        "text" | "input_text" | "output_text" | "summary_text" | "reasoning_text" => "text",
        "refusal" => "refusal",
        // The result of a search among tools. The model has been shown them all.
        "tool_reference" => "tool_name",
        "document" if block["source"]["type"] == "text" => return string(place, &mut block["source"], "data"),
        kind if NOT_TEXT.contains(&kind) => return Err(ApiError::not_text(place)),
        kind => return Err(ApiError::unsupported(place, &format!("a block of type {kind:?} has no place here"))),
    };
    string(place, &mut block, key)
}

/// A tool as a [`Request`](crate::Request) has it. Templates show the keys in their order, which is the one that OpenAI
/// documents, so that a tool makes the same prompt in every dialect.
pub fn function(name: String, description: Value, parameters: Value, strict: &Value) -> Value {
    let strict = if *strict == true { true.into() } else { Value::Null };
    let keys = [("name", name.into()), ("description", description), ("parameters", parameters), ("strict", strict)];
    let given: Map<_, _> =
        keys.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)).collect();
    json!({ "type": "function", "function": given })
}

/// Whether a conversation's last message is the beginning of an answer, in the dialects that take it so unasked.
pub fn can_be_continued(last: &Message) -> bool {
    last.role == Role::Assistant && last.tool_calls.is_empty() && !last.content.is_empty()
}
