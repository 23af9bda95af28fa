//! A body as a request.

use serde_json::{Map, Value};

use super::conversation;
use super::reply::MessageReply;
use crate::server::dialect::Question;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::content::{self, string, take};
use crate::server::fields::{Fields, read, sampling, schema, thinking, unsupported};
use crate::{Request, ToolChoice};

/// `context_management` lets the server leave out old turns, which it need not do.
const HARMLESS: [&str; 5] = ["cache_control", "context_management", "inference_geo", "speed", "diagnostics"];
const UNSUPPORTED: [(&str, &[&str]); 2] = [("mcp_servers", &["[]"]), ("container", &[])];

pub fn parse(fields: &mut Fields) -> ApiResult<Question> {
    let messages = conversation::read(fields)?;
    let is_prefilled = messages.last().is_some_and(content::can_be_continued);
    let mut request = Request::chat(messages);
    request.continue_final_message = is_prefilled;
    sampling::read_into(&mut request, fields)?;
    thinking::read_into(&mut request, fields)?;
    read_output_config(&mut request, fields)?;
    let tools: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
    request.tools = tools.into_iter().enumerate().map(tool).collect::<ApiResult<_>>()?;
    if let Some(choice) = fields.take("tool_choice") {
        request.parallel_calls = choice["disable_parallel_tool_use"] != true;
        request.tool_choice = tool_choice(choice)?;
    }
    fields.ignore(&HARMLESS);
    unsupported::refuse_each(fields, &UNSUPPORTED)?;
    let streams = fields.optional("stream")?.unwrap_or(false);
    let reply = MessageReply::new(streams, request.max_tokens);
    Ok(Question::one(request, streams, reply))
}

fn read_output_config(request: &mut Request, fields: &mut Fields) -> ApiResult<()> {
    let mut config: Map<String, Value> = fields.optional("output_config")?.unwrap_or_default();
    let [effort, format] = ["effort", "format"].map(|key| config.remove(key).filter(|value| !value.is_null()));
    if let Some(effort) = effort.filter(|_| request.thinking != Some(false)) {
        request.reasoning_effort = Some(read("output_config.effort", effort)?);
    }
    // The second is the field's name in the beta.
    if let Some(format) = format.or(fields.take("output_format")) {
        request.schema = schema::of_format("output_config.format", format)?;
    }
    fields.leave_keys("output_config", config);
    Ok(())
}

fn tool((index, mut tool): (usize, Value)) -> ApiResult<Value> {
    let place = format!("tools[{index}]");
    // Anthropic runs the other types itself, or has trained its models on their schemas.
    if !(tool["type"].is_null() || tool["type"] == "custom") {
        return Err(ApiError::unsupported(&place, "give a tool that the client runs, with its input_schema"));
    }
    let (name, description) = (string(&place, &mut tool, "name")?, take(&mut tool, "description"));
    Ok(content::function(name, description, take(&mut tool, "input_schema"), &tool["strict"]))
}

fn tool_choice(mut choice: Value) -> ApiResult<ToolChoice> {
    match choice["type"].as_str() {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("any") => Ok(ToolChoice::Required),
        Some("tool") => string("tool_choice", &mut choice, "name").map(ToolChoice::Named),
        _ => Err(ApiError::field("tool_choice", "its type must be auto, any, tool or none")),
    }
}
