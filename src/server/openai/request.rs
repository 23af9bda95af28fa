//! A body as a request.

use serde_json::{Value, json};

use super::{Endpoint, Manner, UnknownFields, sampling, thinking, tools, unsupported};
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::{Fields, read};
use crate::text::{Message, Role};
use crate::{Prompt, Request};

const MOST_TOP_LOGPROBS: usize = 20;

pub fn parse(endpoint: Endpoint, body: &[u8], unknown: &UnknownFields) -> ApiResult<(Request, Manner)> {
    let mut fields = Fields::parse(body)?;
    let mut request = match endpoint {
        Endpoint::Chat => chat(&mut fields)?,
        Endpoint::Completions => completion(&mut fields)?,
    };
    sampling::read_into(&mut request, &mut fields)?;
    tools::read_into(&mut request, &mut fields)?;
    request.schema = schema(&mut fields)?;
    let manner = Manner {
        endpoint,
        stream: fields.optional("stream")?.unwrap_or(false),
        stream_usage: fields.take("stream_options").is_some_and(|options| options["include_usage"] == true),
        logprobs: request.logprobs.is_some(),
        inline_reasoning: thinking::is_inline(&request, &mut fields)?,
    };
    unsupported::refuse(&mut fields)?;
    fields.finish(unknown);
    Ok((request, manner))
}

fn completion(fields: &mut Fields) -> ApiResult<Request> {
    let prompt = match fields.required("prompt")? {
        Value::Array(mut prompts) if prompts.len() == 1 && !prompts[0].is_number() => prompts.swap_remove(0),
        prompt => prompt,
    };
    let several = |_| ApiError::field("prompt", "give one string or one list of token ids in each request");
    let mut request = Request::new(match prompt {
        Value::String(text) => Prompt::Markup(text),
        ids => Prompt::Tokens(serde_json::from_value(ids).map_err(several)?),
    });
    request.logprobs = match fields.take("logprobs") {
        // Some clients send the flag that a chat has.
        Some(Value::Bool(wanted)) => wanted.then_some(0),
        count => top_logprobs("logprobs", count)?,
    };
    Ok(request)
}

fn chat(fields: &mut Fields) -> ApiResult<Request> {
    let given: Vec<Value> = read("messages", fields.required("messages")?)?;
    // Mistral and DeepSeek mark a message to be continued with the first of these, and Kimi and Qwen with the second.
    let marked = given.last().is_some_and(|last| last["prefix"] == true || last["partial"] == true);
    let messages = given.into_iter().enumerate().map(message).collect::<ApiResult<Vec<_>>>()?;
    let continued = continues_final_message(fields, &messages)? || marked;

    let mut request = Request::chat(messages);
    request.continue_final_message = continued;
    thinking::read_into(&mut request, fields)?;
    request.logprobs = match (fields.optional("logprobs")?, top_logprobs("top_logprobs", fields.take("top_logprobs"))?)
    {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(ApiError::field("top_logprobs", "set logprobs to true as well")),
    };
    Ok(request)
}

fn message((index, message): (usize, Value)) -> ApiResult<Message> {
    let given = |name: &&str| !message[name].is_null() && message[name] != json!([]);
    if let Some(name) = ["function_call", "audio", "images"].into_iter().find(given) {
        return Err(ApiError::unsupported(&format!("messages[{index}].{name}"), "send text and tool_calls"));
    }
    read(&format!("messages[{index}]"), message)
}

/// As with OpenAI and vLLM, the assistant's last message is followed by a new turn unless the client says otherwise.
fn continues_final_message(fields: &mut Fields, messages: &[Message]) -> ApiResult<bool> {
    let asked = match fields.take("continue_final_message") {
        // llama.cpp also takes the name of the part to continue, which the message itself shows.
        Some(part) if part == "content" || part == "reasoning_content" => true,
        Some(flag) => read("continue_final_message", flag)?,
        None => false,
    };
    let ends_with_assistant = messages.last().is_some_and(|last| last.role == Role::Assistant);
    match (asked, fields.optional("add_generation_prompt")?) {
        (true, Some(true)) => {
            Err(ApiError::field("add_generation_prompt", "with continue_final_message, it must be false"))
        }
        (true, _) if !ends_with_assistant => {
            Err(ApiError::field("continue_final_message", "the last message must be the assistant's"))
        }
        (false, Some(false)) if !ends_with_assistant => {
            Err(ApiError::unsupported("add_generation_prompt", "it can be false only after the assistant's message"))
        }
        (_, opens_turn) => Ok(asked || opens_turn == Some(false)),
    }
}

fn top_logprobs(name: &str, count: Option<Value>) -> ApiResult<Option<usize>> {
    match count.map(|count| read(name, count)).transpose()? {
        Some(count) if count > MOST_TOP_LOGPROBS => Err(ApiError::field(name, format!("at most {MOST_TOP_LOGPROBS}"))),
        count => Ok(count),
    }
}

/// The schema, from OpenAI's field or from another server's.
fn schema(fields: &mut Fields) -> ApiResult<Option<Value>> {
    let mut schemas = Vec::new();
    if let Some(format) = fields.take("response_format") {
        schemas.extend(response_format(format)?);
    }
    if let Some(outputs) = fields.take("structured_outputs") {
        schemas.extend(structured_outputs(outputs)?);
    }
    for name in ["json_schema", "guided_json", "format"] {
        schemas.extend(fields.take(name).map(|schema| bare_schema(name, schema)).transpose()?.flatten());
    }
    schemas.dedup();
    if schemas.len() > 1 {
        return Err(ApiError::field("response_format", "the request has two different schemas; give one"));
    }
    Ok(schemas.pop())
}

fn any_object() -> Value {
    json!({ "type": "object" })
}

fn response_format(mut format: Value) -> ApiResult<Option<Value>> {
    // llama.cpp also takes a schema beside the type.
    let places = ["/json_schema/schema", "/schema"];
    let schema = places.into_iter().find_map(|place| format.pointer_mut(place).map(Value::take));
    match (format["type"].as_str(), schema.filter(|schema| !schema.is_null())) {
        (Some("text"), _) => Ok(None),
        (None, None) if format == json!({}) => Ok(None),
        (Some("json_object"), None) => Ok(Some(any_object())),
        (Some("json_object" | "json_schema"), Some(schema)) if schema.is_object() || schema == true => Ok(Some(schema)),
        _ => Err(ApiError::field("response_format", "give text, json_object, or json_schema with json_schema.schema")),
    }
}

/// vLLM's field, which has a key for each kind of constraint.
fn structured_outputs(outputs: Value) -> ApiResult<Option<Value>> {
    let mut outputs: serde_json::Map<String, Value> = read("structured_outputs", outputs)?;
    outputs.retain(|_, value| !value.is_null() && *value != false);
    let (schema, object) = (outputs.remove("json"), outputs.remove("json_object"));
    if !outputs.is_empty() {
        return Err(ApiError::unsupported("structured_outputs", "give only json or json_object"));
    }
    schema.map_or(Ok(object.map(|_| any_object())), |schema| bare_schema("structured_outputs", schema))
}

/// A schema, the text of one as vLLM takes it, or ollama's `json`.
fn bare_schema(name: &str, schema: Value) -> ApiResult<Option<Value>> {
    let schema = match schema.as_str() {
        Some("") => return Ok(None),
        Some("json") => any_object(),
        Some(text) => serde_json::from_str(text).unwrap_or_default(),
        None => schema,
    };
    if schema.is_object() { Ok(Some(schema)) } else { Err(ApiError::field(name, "expected a JSON schema")) }
}
