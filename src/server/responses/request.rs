//! A body as a request.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::input::Conversation;
use super::reply::ResponseReply;
use super::store::Store;
use super::tools::{Tools, is_offered};
use crate::Request;
use crate::server::dialect::Question;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::{self, Fields, logprobs, sampling, schema, thinking, unsupported};
use crate::text::Message;

/// With `truncation` and `context_management` the server may leave out old turns. It refuses a long prompt instead.
const HARMLESS: [&str; 5] = ["stream_options", "client_metadata", "max_tool_calls", "truncation", "context_management"];
const UNSUPPORTED: [(&str, &[&str]); 3] = [("background", &["false"]), ("conversation", &[]), ("prompt", &[])];

pub fn parse(fields: &mut Fields, store: &Arc<Store>) -> ApiResult<Question> {
    unsupported::refuse_each(fields, &UNSUPPORTED)?;
    let settings = settings_to_repeat(fields);
    let (mut conversation, mut tools) = (Conversation::new(store), Tools::default());
    tools.add("tools", fields.take("tools").unwrap_or(json!([])), None)?;
    let input = match fields.optional::<String>("previous_response_id")? {
        Some(id) => conversation.go_on_from(&id).map(|()| fields.take("input").unwrap_or(json!([]))),
        None => fields.required("input"),
    };
    conversation.add_input(input?, &mut tools)?;
    let Conversation { mut messages, recalled_bytes, .. } = conversation;
    let to_store = fields.optional("store")?.unwrap_or(true).then(|| (Arc::clone(store), messages.clone()));
    if let Some(instructions) = fields.optional::<String>("instructions")?.filter(|text| !text.is_empty()) {
        messages.insert(0, Message::system(instructions));
    }

    let mut request = Request::chat(messages);
    request.tools = tools.functions;
    fields.leave_keys("tools", tools.left_out);
    fields::tools::read_choice(&mut request, fields)?;
    sampling::read_into(&mut request, fields)?;
    thinking::read_into(&mut request, fields)?;
    // The reasoning is always given whole, as its own summary.
    fields.ignore(&["reasoning.summary"]);
    request.schema = text_schema(fields)?;
    request.logprobs = wanted_logprobs(fields)?;
    fields.ignore(&HARMLESS);
    let streams = fields.optional("stream")?.unwrap_or(false);
    let reply = ResponseReply::new(streams, settings, tools.origins, to_store);
    Ok(Question { recalled_bytes, ..Question::one(request, streams, reply) })
}

/// A response repeats these of the request's fields, or their defaults.
fn settings_to_repeat(fields: &Fields) -> Map<String, Value> {
    let defaults = [
        ("instructions", Value::Null),
        ("previous_response_id", Value::Null),
        ("tools", json!([])),
        ("tool_choice", "auto".into()),
        ("parallel_tool_calls", true.into()),
        ("text", json!({ "format": { "type": "text" } })),
        ("reasoning", Value::Null),
        ("max_output_tokens", Value::Null),
        ("temperature", Value::Null),
        ("top_p", Value::Null),
        ("store", true.into()),
        ("metadata", json!({})),
    ];
    let given = defaults.map(|(name, default)| (name.to_owned(), fields.get(name).cloned().unwrap_or(default)));
    let mut settings = Map::from_iter(given);
    if let Some(tools) = settings["tools"].as_array_mut() {
        tools.retain(is_offered);
    }
    settings
}

fn text_schema(fields: &mut Fields) -> ApiResult<Option<Value>> {
    let mut text: Map<String, Value> = fields.optional("text")?.unwrap_or_default();
    let format = text.remove("format").filter(|format| !format.is_null());
    fields.leave_keys("text", text);
    format.map_or(Ok(None), |format| schema::of_format("text.format", format))
}

fn wanted_logprobs(fields: &mut Fields) -> ApiResult<Option<usize>> {
    const LOGPROBS: &str = "message.output_text.logprobs";
    // All else that can be included belongs to items that are never given.
    let included: Vec<String> = fields.optional("include")?.unwrap_or_default();
    match logprobs::rivals("top_logprobs", fields.take("top_logprobs"))? {
        rivals if included.iter().any(|name| name == LOGPROBS) => Ok(Some(rivals.unwrap_or(0))),
        None | Some(0) => Ok(None),
        Some(_) => Err(ApiError::field("top_logprobs", format!("add {LOGPROBS} to include as well"))),
    }
}
