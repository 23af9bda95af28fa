//! The parts of a body that each dialect has its own form for.

use serde_json::{Value, json};

use super::body::{Choices, KEYS, WORDS};

pub const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const OLLAMA_CHAT: &str = "/api/chat";
const GENERATE: &str = "/api/generate";
pub const PATHS: [&str; 8] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT, GENERATE, "/infill", CHAT];

/// A body with only what is to be answered.
pub fn prompt(path: &str, choices: &mut Choices) -> Value {
    let word = |choices: &mut Choices| Value::from(choices.word(WORDS));
    match path {
        CHAT => json!({ "messages": choices.list(3, Choices::message) }),
        COMPLETIONS => json!({ "prompt": choices.list(2, word), "echo": choices.below(2) == 1, "logprobs": 1 }),
        RESPONSES => json!({ "input": choices.list(4, item) }),
        MESSAGES => json!({ "messages": choices.list(3, anthropic_message) }),
        OLLAMA_CHAT => json!({ "messages": choices.list(3, ollama_message) }),
        GENERATE => json!({ "prompt": word(choices), "keep_alive": choices.word("5m 0 -1 1h1 1e9h .s 1µs") }),
        _ => json!({ "input_prefix": word(choices), "input_suffix": word(choices) }),
    }
}

pub fn schema_field(path: &str, schema: Value) -> (&'static str, Value) {
    let format = json!({ "format": { "type": "json_schema", "schema": schema } });
    match path {
        CHAT | COMPLETIONS => {
            ("response_format", json!({ "type": "json_schema", "json_schema": { "schema": schema } }))
        }
        RESPONSES => ("text", format),
        MESSAGES => ("output_config", format),
        _ => ("format", schema),
    }
}

pub fn required_call(path: &str) -> Value {
    if path == MESSAGES { json!({ "type": "any" }) } else { json!("required") }
}

pub fn tool(path: &str, choices: &mut Choices) -> Value {
    let mut tool = choices.tool();
    if path == MESSAGES || path == RESPONSES {
        tool = tool["function"].take();
    }
    if path == MESSAGES {
        tool["input_schema"] = tool["parameters"].take();
    } else if path == RESPONSES {
        tool["type"] = choices.word("function custom namespace hush").into();
        tool["tools"] = json!([tool]);
        tool["tools"][0]["type"] = choices.word("function custom namespace").into();
    }
    tool
}

/// Sometimes puts any value in the place of one of the object's own.
fn spoilt(mut object: Value, choices: &mut Choices) -> Value {
    if choices.below(8) == 7 {
        let keys: Vec<String> = object.as_object().into_iter().flat_map(|object| object.keys().cloned()).collect();
        let key = keys.get(choices.below(keys.len() + 1)).map_or(choices.word(KEYS), String::as_str);
        object[key] = choices.any(2);
    }
    object
}

fn block(choices: &mut Choices) -> Value {
    let text = choices.word(WORDS);
    let block = match choices.word("text text tool_use tool_result thinking document image input_image hush") {
        "tool_use" => json!({ "type": "tool_use", "id": text, "name": "f", "input": { "a": choices.any(1) } }),
        "tool_result" => json!({ "type": "tool_result", "tool_use_id": text, "content": text, "is_error": true }),
        "thinking" => json!({ "type": "thinking", "thinking": text }),
        "document" => json!({ "type": "document", "source": { "type": "text", "data": text } }),
        kind => json!({ "type": kind, "text": text }),
    };
    spoilt(block, choices)
}

fn anthropic_message(choices: &mut Choices) -> Value {
    let message = json!({ "role": choices.word("user assistant system"), "content": choices.list(2, block) });
    spoilt(message, choices)
}

fn item(choices: &mut Choices) -> Value {
    const KINDS: &str =
        "message message reasoning function_call custom_tool_call function_call_output item_reference hush";
    let (kind, text) = (choices.word(KINDS), choices.word(WORDS));
    let item = match kind {
        "message" => json!({ "role": choices.word("user assistant developer"), "content": choices.list(2, block) }),
        "reasoning" => json!({ "type": kind, "summary": [{ "type": "summary_text", "text": text }] }),
        "item_reference" => json!({ "type": kind, "id": choices.word("msg_hush_0 _ __ hush") }),
        _ => json!({ "type": kind, "call_id": "a", "name": "f", "arguments": text, "input": text, "output": text }),
    };
    spoilt(item, choices)
}

fn ollama_message(choices: &mut Choices) -> Value {
    let mut message = choices.message();
    message[choices.word("thinking tool_name")] = choices.word(WORDS).into();
    spoilt(message, choices)
}
