//! From a request's body to an answer that is ready to be written.

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::service::Service;
use crate::generate::Writer;
use crate::text::{ChatOptions, Message, ReplyParser};
use crate::{GenerateOptions, Result};

const MOST_TOP_LOGPROBS: usize = 20;
/// Enough of a prompt's end to hold the marker that opens reasoning, even a byte at a time.
const PROMPT_END_TOKENS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
}

/// How the reply is to be given.
pub struct Manner {
    pub endpoint: Endpoint,
    pub stream: bool,
    pub stream_usage: bool,
    pub logprobs: bool,
    pub prompt_tokens: usize,
    pub most_calls: usize,
    pub parser: ReplyParser,
}

pub fn prepare(service: &Service, endpoint: Endpoint, body: &[u8]) -> ApiResult<(Writer, Manner)> {
    let mut fields = Fields::parse(body)?;
    let options = fields.generate_options(service.model.tokenizer()?)?;
    let stream = fields.optional("stream")?.unwrap_or(false);
    let stream_usage = fields.optional::<Value>("stream_options")?.is_some_and(|given| given["include_usage"] == true);
    let one_call = endpoint == Endpoint::Chat && fields.optional("parallel_tool_calls")? == Some(false);
    let (mut writer, parser) = match endpoint {
        Endpoint::Chat => chat(service, fields, &options)?,
        Endpoint::Completions => (completion(service, fields, &options)?, ReplyParser::new("", &[], "")),
    };
    // OpenAI's penalties count the whole answer, and nothing of the prompt.
    writer.penalises_prompt = options.sampler.repeat_window != usize::MAX;
    let manner = Manner {
        endpoint,
        stream,
        stream_usage,
        logprobs: writer.top_logprobs.is_some(),
        prompt_tokens: writer.prompt().len(),
        most_calls: if one_call { 1 } else { usize::MAX },
        parser,
    };
    Ok((writer, manner))
}

fn top_logprobs(fields: &mut Fields, name: &str) -> ApiResult<Option<usize>> {
    match fields.optional(name)? {
        Some(count) if count > MOST_TOP_LOGPROBS => Err(ApiError::field(name, format!("at most {MOST_TOP_LOGPROBS}"))),
        count => Ok(count),
    }
}

fn completion(service: &Service, mut fields: Fields, options: &GenerateOptions) -> ApiResult<Writer> {
    let (prompt, top_logprobs) = (fields.required::<Value>("prompt")?, top_logprobs(&mut fields, "logprobs")?);
    fields.finish()?;
    let prompt = match prompt.as_array().map(Vec::as_slice) {
        Some([only]) if !only.is_number() => only,
        _ => &prompt,
    };
    let prompt = match prompt {
        Value::String(text) => service.model.tokenizer()?.encode_markup(text)?,
        ids => Vec::deserialize(ids)
            .map_err(|_| ApiError::field("prompt", "give one string or one list of token ids in each request"))?,
    };
    let mut writer = Writer::new(&service.model, prompt, options)?;
    writer.top_logprobs = top_logprobs;
    Ok(writer)
}

fn chat(service: &Service, mut fields: Fields, options: &GenerateOptions) -> ApiResult<(Writer, ReplyParser)> {
    let (messages, thinking) = (messages(&mut fields)?, thinking(&mut fields)?);
    let (tools, forced) = tools(&mut fields)?;
    let schema = response_schema(&mut fields)?;
    let top_logprobs = match (fields.optional("logprobs")?, top_logprobs(&mut fields, "top_logprobs")?) {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(ApiError::field("top_logprobs", "set logprobs to true as well")),
    };
    fields.finish()?;

    let no_template = |why| ApiError::field("messages", format!("{why}; here, use /v1/completions"));
    let (template, tokenizer) = (service.template.as_ref().map_err(no_template)?, service.model.tokenizer()?);
    let chat = ChatOptions { tools, thinking, ..ChatOptions::default() };
    let prompt = template.encode(tokenizer, &messages, &chat)?;
    let prompt_end = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..]);
    let mut parser = ReplyParser::new(template.source(&chat), &chat.tools, &prompt_end);
    let mut writer = Writer::new(&service.model, prompt, options)?;
    writer.top_logprobs = top_logprobs;
    writer.markers = parser.markers().filter_map(|marker| tokenizer.token_id(marker)).collect();

    let mut after: Vec<_> = parser.open_reasoning().into_iter().collect();
    let schema = match (schema, forced) {
        (Some(_), _) if !chat.tools.is_empty() => {
            return Err(ApiError::unsupported("response_format", "leave it out, or the tools"));
        }
        (Some(schema), _) => Some(("response_format", schema)),
        (None, Some(tools)) => {
            parser.expect_bare_call();
            Some(("tools", call_schema(&tools)))
        }
        (None, None) if !chat.tools.is_empty() && !parser.knows_calls() => {
            return Err(ApiError::unsupported("tools", "this model's form of call is unknown, so set tool_choice"));
        }
        (None, None) if chat.tools.iter().any(|tool| tool["function"]["strict"] == true) => {
            let unmarked = || ApiError::unsupported("tools.function.strict", "with this model, set tool_choice too");
            after.push(parser.call_opening().ok_or_else(unmarked)?);
            Some(("tools", call_schema(&chat.tools)))
        }
        (None, None) => None,
    };
    if let Some((field, schema)) = schema {
        let constraint: Result<_> = service.grammars().and_then(|grammars| grammars.constraint(schema, after));
        writer.constraint = Some(constraint.map_err(|error| ApiError::field(field, error))?);
    }
    Ok((writer, parser))
}

fn messages(fields: &mut Fields) -> ApiResult<Vec<Message>> {
    let read = |(index, message): (usize, Value)| {
        if let Some(name) = ["function_call", "audio"].into_iter().find(|name| !message[name].is_null()) {
            return Err(ApiError::unsupported(&format!("messages[{index}].{name}"), "send text and tool_calls"));
        }
        serde_json::from_value(message).map_err(|error| ApiError::field(&format!("messages[{index}]"), error))
    };
    fields.required::<Vec<Value>>("messages")?.into_iter().enumerate().map(read).collect()
}

fn thinking(fields: &mut Fields) -> ApiResult<Option<bool>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct TemplateArguments {
        enable_thinking: Option<bool>,
    }
    let arguments = fields.optional::<TemplateArguments>("chat_template_kwargs")?;
    match fields.optional::<String>("reasoning_effort")?.as_deref() {
        None => Ok(arguments.and_then(|arguments| arguments.enable_thinking)),
        Some("none") => Ok(Some(false)),
        Some(_) => Err(ApiError::unsupported("reasoning_effort", "give \"none\", or leave it out")),
    }
}

/// The tools that the model is told of, and those of which it must call one, if it must.
fn tools(fields: &mut Fields) -> ApiResult<(Vec<Value>, Option<Vec<Value>>)> {
    let tools: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
    if !tools.iter().all(|tool| tool["type"] == "function" && tool["function"]["name"].is_string()) {
        return Err(ApiError::field("tools", r#"each must be {"type": "function", "function": {"name": ...}}"#));
    }
    let choice = fields.optional("tool_choice")?.unwrap_or_else(|| json!("auto"));
    let chosen = |tool: &&Value| choice == "required" || tool["function"]["name"] == choice["function"]["name"];
    let forced: Vec<_> = tools.iter().filter(chosen).cloned().collect();
    match choice.as_str() {
        Some("auto") => Ok((tools, None)),
        Some("none") => Ok((Vec::new(), None)),
        _ if forced.is_empty() => Err(ApiError::field("tool_choice", "give auto, none, required or one of the tools")),
        _ => Ok((tools, Some(forced))),
    }
}

/// The schema of `{"name": ..., "arguments": ...}` for any of `tools`.
fn call_schema(tools: &[Value]) -> Value {
    let call = |(index, tool): (usize, &Value)| {
        let mut arguments = tool["function"]["parameters"].as_object().cloned().unwrap_or_default();
        if arguments.is_empty() {
            arguments.insert("additionalProperties".into(), false.into());
        }
        arguments.insert("type".into(), "object".into());
        let mut arguments = Value::Object(arguments);
        move_references(&mut arguments, &format!("#/anyOf/{index}/properties/arguments"));
        json!({
            "type": "object",
            "properties": { "name": { "const": tool["function"]["name"] }, "arguments": arguments },
            "required": ["name", "arguments"],
            "additionalProperties": false,
        })
    };
    json!({ "anyOf": tools.iter().enumerate().map(call).collect::<Vec<_>>() })
}

/// Makes a schema's references to its own parts hold once it is at `root` within another.
fn move_references(schema: &mut Value, root: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && (target == "#" || target.starts_with("#/"))
    {
        target.replace_range(..1, root);
    }
    match schema {
        Value::Object(parts) => parts.values_mut().for_each(|part| move_references(part, root)),
        Value::Array(parts) => parts.iter_mut().for_each(|part| move_references(part, root)),
        _ => {}
    }
}

fn response_schema(fields: &mut Fields) -> ApiResult<Option<Value>> {
    let Some(format) = fields.optional::<Value>("response_format")? else { return Ok(None) };
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(json!({ "type": "object" }))),
        (Some("json_schema"), schema) if schema.is_object() => Ok(Some(schema.clone())),
        _ => Err(ApiError::field("response_format", "give text, json_object, or json_schema with json_schema.schema")),
    }
}
