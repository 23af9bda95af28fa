//! What a template is told besides the messages.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// The variables that carry the conversation, which [`ChatOptions::variables`] may not replace.
const RESERVED: [&str; 5] = ["messages", "tools", "bos_token", "eos_token", "add_generation_prompt"];

/// What a template is told besides the messages.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The tools that the model may call, each as in OpenAI's API: `{"type": "function", "function": {...}}`.
    pub tools: Vec<Value>,
    /// Whether a thinking model thinks before it answers. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// Whether the prompt ends by opening the model's turn. True by default.
    pub add_generation_prompt: bool,
    /// Whether the prompt ends inside the last message, which must be the assistant's, so that the model goes on
    /// with it. A message with reasoning and no text is continued inside its reasoning. This overrides
    /// `add_generation_prompt`.
    pub continue_final_message: bool,
    /// The template's `reasoning_effort`, such as `low`. Unless `thinking` says otherwise, `none` also turns thinking
    /// off, and any other value turns it on.
    pub reasoning_effort: Option<String>,
    /// More variables for the template, such as `preserve_thinking`. Their text stays text.
    pub variables: Map<String, Value>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self {
            tools: Vec::new(),
            thinking: None,
            add_generation_prompt: true,
            continue_final_message: false,
            reasoning_effort: None,
            variables: Map::new(),
        }
    }
}

impl ChatOptions {
    /// The value of `enable_thinking`, from the most direct of the settings that give one.
    pub(in crate::text) fn thinks(&self) -> Option<bool> {
        let by_variable = || self.variables.get("enable_thinking")?.as_bool();
        let by_effort = || self.reasoning_effort.as_ref().map(|effort| effort != "none");
        self.thinking.or_else(by_variable).or_else(by_effort)
    }

    /// Refuses what the template `source` cannot be given, and warns of what it would ignore.
    pub(super) fn check(&self, source: &str) -> Result<()> {
        if let Some(name) = RESERVED.into_iter().find(|&name| self.variables.contains_key(name)) {
            return Err(Error::BadInput(format!(
                "the template variable {name} comes from the conversation; leave it out"
            )));
        }
        let reads_effort = self.reasoning_effort.is_some() && source.contains("reasoning_effort");
        if self.thinks().is_some() && !reads_effort && !source.contains("enable_thinking") {
            tracing::warn!("the model's chat template has no switch for thinking, so that setting has no effect");
        }
        Ok(())
    }
}
