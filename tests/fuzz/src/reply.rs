//! Any text as a model's answer. It must parse the same however it is cut, and each call must be usable.

use serde_json::{Value, json};
use widelane::text::{ReplyParser, ReplyPart};

const TEMPLATES: [&str; 10] = [
    "<tool_call></think>",
    "<|tool_call><channel|>",
    "[TOOL_CALLS][/THINK]",
    "<|start_header_id|>ipython",
    "</think>",
    "<tool_call><function=<parameter=</think>",
    "<tool_call><arg_key><arg_value></think>",
    "<|tool_call|>",
    "<function=</function>",
    "[TOOL_CALLS][CALL_ID]",
];
/// What the bytes from 128 on stand for; the others are ASCII.
const PIECES: [&str; 35] = [
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<|channel>thought",
    "<channel|>",
    "<function=f>",
    "</function>",
    "<parameter=a>",
    "</parameter>",
    "call:f{",
    "<|\"|>",
    "f[ARGS]",
    "[CALL_ID]",
    r#"{"name": "f""#,
    r#", "arguments": "#,
    r#"{"name": "f", "arguments": {"a": 1}}"#,
    "<|tool_call|>",
    "<|channel>",
    "f<arg_key>a</arg_key>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<parameter=b>\n",
    "a line that is longer than any word such as null\n",
    "True",
    "\u{1f999}",
    "\u{2003}",
];

/// Whether the answer held a call.
pub fn check(input: &[u8]) -> bool {
    let Some((&[form, step], bytes)) = input.split_first_chunk() else { return false };
    let piece = |&byte: &u8| match byte.checked_sub(128) {
        Some(index) => PIECES[usize::from(index) % PIECES.len()].to_owned(),
        None => char::from(byte).to_string(),
    };
    let text: String = bytes.iter().map(piece).collect();
    let schema = json!({ "properties": { "a": { "anyOf": [{ "type": "integer" }, { "type": ["string", "null"] }] } } });
    let tools = [json!({ "type": "function", "function": { "name": "f", "parameters": schema } })];
    let parse = |pieces: &mut dyn Iterator<Item = String>| {
        let prompt_end = if form < 224 { "" } else { "<think>" };
        let mut parser = ReplyParser::new(TEMPLATES[usize::from(form) % TEMPLATES.len()], &tools, prompt_end);
        let mut parts: Vec<_> = pieces.flat_map(|piece| parser.push(&piece)).collect();
        parts.extend(parser.finish());
        joined(parts)
    };
    let characters: Vec<char> = text.chars().collect();
    let cut = parse(&mut characters.chunks(1 + usize::from(step % 8)).map(String::from_iter));
    assert_eq!(parse(&mut std::iter::once(text)), cut);

    let calls = cut.iter().filter_map(|part| if let ReplyPart::Call(call) = part { Some(call) } else { None });
    calls.fold(false, |_, call| {
        // A number keeps the model's digits, so it need not fit a `Value`.
        let is_json = serde_json::from_str::<Value>(&call.arguments)
            .map_or_else(|error| error.to_string().starts_with("number out of range"), |value| value.is_object());
        assert!(call.name == "f" && is_json, "{call:?}");
        true
    })
}

fn joined(mut parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
    parts.dedup_by(|later, earlier| match (earlier, later) {
        (ReplyPart::Text(earlier), ReplyPart::Text(later))
        | (ReplyPart::Reasoning(earlier), ReplyPart::Reasoning(later)) => {
            earlier.push_str(later);
            true
        }
        _ => false,
    });
    parts
}
