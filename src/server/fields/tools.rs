//! The fields that offer tools.

use serde_json::Value;

use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::{Request, ToolChoice};

pub fn read_into(request: &mut Request, fields: &mut Fields) -> ApiResult<()> {
    request.tools = fields.optional("tools")?.unwrap_or_default();
    // vLLM and ollama take a tool with no type for a function.
    for tool in request.tools.iter_mut().filter_map(Value::as_object_mut) {
        if !tool.contains_key("type") {
            tool.shift_insert(0, "type".to_owned(), "function".into());
        }
    }
    read_choice(request, fields)
}

/// The fields that say whether the request's tools are called, and how many at once.
pub fn read_choice(request: &mut Request, fields: &mut Fields) -> ApiResult<()> {
    request.parallel_calls = fields.optional("parallel_tool_calls")?.unwrap_or(true);
    request.tool_choice = match fields.take("tool_choice") {
        None => ToolChoice::Auto,
        Some(choice) if choice["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            let names = allowed["tools"].as_array().ok_or_else(bad_choice)?.iter().filter_map(tool_name);
            let names: std::collections::HashSet<_> = names.collect();
            request.tools.retain(|tool| tool_name(tool).is_some_and(|name| names.contains(name)));
            mode(&allowed["mode"])?
        }
        Some(choice) => match tool_name(&choice) {
            Some(name) => ToolChoice::Named(name.to_owned()),
            None => mode(choice.get("type").unwrap_or(&choice))?,
        },
    };
    Ok(())
}

/// Clients that also speak OpenAI's Responses dialect may give the name at the top.
fn tool_name(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().or(tool["name"].as_str())
}

fn mode(word: &Value) -> ApiResult<ToolChoice> {
    match word.as_str() {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        // The second is Mistral's word.
        Some("required" | "any") => Ok(ToolChoice::Required),
        _ => Err(bad_choice()),
    }
}

fn bad_choice() -> ApiError {
    ApiError::field("tool_choice", "give auto, none, required or one of the tools")
}
