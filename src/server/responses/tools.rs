//! The tools of Responses as plain functions, which are all that a model knows.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::content::{self, string, take};

/// Each of a namespace's tools has a copy of its name, so that is bounded.
const LONGEST_NAMESPACE: usize = 256;

/// What the client knows a function as.
#[derive(Clone)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes free text, which the model gives as the argument `input`.
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    pub functions: Vec<Value>,
    /// By the functions' names.
    pub origins: HashMap<String, Origin>,
    /// The types of tool that OpenAI's servers would run. Codex always offers some, so they are left out, not refused.
    pub left_out: Map<String, Value>,
}

impl Tools {
    /// Adds the list of tools at `place`.
    pub fn add(&mut self, place: &str, tools: Value, namespace: Option<&str>) -> ApiResult<()> {
        let Value::Array(tools) = tools else { return Err(ApiError::field(place, "expected a list of tools")) };
        for (index, mut tool) in tools.into_iter().enumerate() {
            let place = format!("{place}[{index}]");
            match &*string(&place, &mut tool, "type")? {
                "namespace" => {
                    let name = string(&place, &mut tool, "name")?;
                    if namespace.is_some() || name.len() > LONGEST_NAMESPACE {
                        let rule =
                            format!("a namespace holds no other, and its name has at most {LONGEST_NAMESPACE} bytes");
                        return Err(ApiError::field(&place, rule));
                    }
                    self.add(&format!("{place}.tools"), take(&mut tool, "tools"), Some(&name))?;
                }
                kind @ ("function" | "custom") => {
                    let (name, namespace) = (string(&place, &mut tool, "name")?, namespace.map(str::to_owned));
                    self.add_function(Origin { name, namespace, is_custom: kind == "custom" }, tool);
                }
                kind => drop(self.left_out.insert(kind.to_owned(), true.into())),
            }
        }
        Ok(())
    }

    fn add_function(&mut self, origin: Origin, mut tool: Value) {
        let name = function_name(origin.namespace.as_deref(), &origin.name);
        let parameters = if origin.is_custom { free_text(&tool["format"]) } else { take(&mut tool, "parameters") };
        self.functions.push(content::function(
            name.clone(),
            take(&mut tool, "description"),
            parameters,
            &tool["strict"],
        ));
        self.origins.insert(name, origin);
    }
}

/// Whether the model is told of a tool.
pub fn is_offered(tool: &Value) -> bool {
    matches!(tool["type"].as_str(), Some("function" | "custom" | "namespace"))
}

pub fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// A custom tool's parameters. The model is shown its grammar, and is not held to it.
fn free_text(format: &Value) -> Value {
    let description = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(definition)) => {
            format!("The tool's input, which follows this {syntax} grammar:\n{definition}")
        }
        _ => "The tool's input.".to_owned(),
    };
    let input = json!({ "type": "string", "description": description });
    json!({ "type": "object", "properties": { "input": input }, "required": ["input"] })
}
