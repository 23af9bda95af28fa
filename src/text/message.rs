//! A conversation's messages, serialised as in OpenAI's chat API.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the model. `developer` is read as this too.
    #[serde(alias = "developer")]
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "SentMessage")]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// The text. In JSON it may also be null, or a list of text parts, which are joined by newlines.
    pub content: String,
    /// What a thinking model wrote before its answer. In JSON it may also be named `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// The tools that the model called in this turn.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's result answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The name of the speaker or the tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
#[non_exhaustive]
pub struct ToolCall {
    /// What the result will quote as its `tool_call_id`.
    #[serde(default, deserialize_with = "null_as_default")]
    pub id: String,
    /// The function and its arguments.
    pub function: FunctionCall,
}

/// The function that a [`ToolCall`] names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FunctionCall {
    /// The function's name.
    pub name: String,
    /// The text of a JSON object. In JSON it may also be the object itself, or null.
    #[serde(default, deserialize_with = "arguments_text")]
    pub arguments: String,
}

/// A message as clients send it. Some give the reasoning under both of its names.
#[derive(Deserialize)]
#[serde(expecting = "a message, with a role and content")]
struct SentMessage {
    role: Role,
    #[serde(default, deserialize_with = "text_content")]
    content: String,
    reasoning_content: Option<String>,
    #[serde(default)]
    reasoning: Value,
    #[serde(default)]
    refusal: Value,
    #[serde(default, deserialize_with = "null_as_default")]
    tool_calls: Vec<ToolCall>,
    tool_call_id: Option<String>,
    name: Option<String>,
}

impl From<SentMessage> for Message {
    fn from(sent: SentMessage) -> Self {
        let SentMessage { role, content, reasoning_content, reasoning, refusal, tool_calls, tool_call_id, name } = sent;
        let content = if content.is_empty() { refusal.as_str().unwrap_or_default().to_owned() } else { content };
        let reasoning_content = reasoning_content.or_else(|| reasoning.as_str().map(str::to_owned));
        Self { role, content, reasoning_content, tool_calls, tool_call_id, name }
    }
}

impl Message {
    /// A message with only text.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        let content = text.into();
        Self { role, content, reasoning_content: None, tool_calls: Vec::new(), tool_call_id: None, name: None }
    }

    /// Instructions for the model.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text)
    }

    /// What the person said.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text)
    }

    /// What the model said.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text)
    }

    /// The result of the tool call `call_id`.
    pub fn tool(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, text) }
    }
}

impl ToolCall {
    /// A call of the function `name`; `arguments` is the text of a JSON object.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), function: FunctionCall { name: name.into(), arguments: arguments.into() } }
    }
}

fn text_content<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            let texts = parts.iter().map(|part| {
                let text = match part["type"].as_str() {
                    Some("text" | "input_text" | "output_text") => part["text"].as_str(),
                    Some("refusal") => part["refusal"].as_str(),
                    _ => None,
                };
                let kind = &part["type"];
                text.ok_or_else(|| {
                    D::Error::custom(format!("a content part of type {kind} has no text; send only text"))
                })
            });
            Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        _ => Err(D::Error::custom("content must be a string or a list of text parts")),
    }
}

fn arguments_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::Null => "{}".to_owned(),
        Value::String(text) => text,
        other => other.to_string(),
    })
}

fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
