//! The fields with which servers switch thinking, and the template's other variables.

use serde_json::{Map, Value};

use crate::Request;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::{Fields, read};

/// llama.cpp's two, vLLM's and Qwen's.
const BUDGETS: [&str; 4] =
    ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget"];

/// Where fields disagree, OpenAI's `none` counts first, then the template's own switch, then the others in turn.
pub fn read_into(request: &mut Request, fields: &mut Fields) -> ApiResult<()> {
    let mut variables: Map<String, Value> = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    let mut switches: Vec<bool> = Vec::new();
    let mut efforts: Vec<String> = Vec::from_iter(fields.optional("reasoning_effort")?);

    if let Some(switch) = variables.shift_remove("enable_thinking") {
        switches.extend(read::<Option<bool>>("chat_template_kwargs.enable_thinking", switch)?);
    }
    switches.extend(fields.optional::<bool>("enable_thinking")?);
    // These are ollama's, OpenRouter's, and that of DeepSeek and Anthropic.
    for name in ["think", "reasoning", "thinking"] {
        match fields.take(name) {
            None => {}
            Some(Value::String(effort)) => efforts.push(effort),
            Some(Value::Object(mut settings)) => {
                let [effort, enabled, kind] =
                    ["effort", "enabled", "type"].map(|key| settings.remove(key).unwrap_or_default());
                efforts.extend(read::<Option<String>>(name, effort)?);
                switches.extend(read::<Option<bool>>(name, enabled)?);
                switches.extend(read::<Option<String>>(name, kind)?.map(|kind| kind != "disabled"));
                // Some clients cannot turn thinking on without naming a budget, so one here is not refused.
                fields.leave_keys(name, settings);
            }
            Some(switch) => switches.push(read(name, switch)?),
        }
    }
    for name in BUDGETS {
        match fields.integer(name)? {
            None | Some(..0) => {}
            Some(0) => switches.push(false),
            Some(_) => return Err(ApiError::unsupported(name, "give 0 for no thinking, or -1 for no limit")),
        }
    }

    match efforts.into_iter().find(|effort| !effort.is_empty()) {
        Some(effort) if effort == "none" => request.thinking = Some(false),
        effort => (request.thinking, request.reasoning_effort) = (switches.first().copied(), effort),
    }
    request.template_variables = variables;
    Ok(())
}

/// Whether llama.cpp's `reasoning_format` asks for the reasoning to be left in the content.
pub fn is_inline(request: &Request, fields: &mut Fields) -> ApiResult<bool> {
    match fields.optional::<String>("reasoning_format")?.as_deref() {
        None | Some("auto" | "deepseek" | "parsed") => Ok(false),
        Some("none" | "raw") if request.tools.is_empty() => Ok(true),
        Some(_) => Err(ApiError::unsupported("reasoning_format", "give auto, or none if there are no tools")),
    }
}
