//! A conversation as the prompt that a model was trained on, by the template in its file.

use std::hash::{BuildHasher, RandomState};

use minijinja::value::Serde;
use minijinja::{Value, context};

use super::added::AddedTokens;
use super::prompt::check_size;
use super::tokenizer::named_token;
use super::{Message, Tokenizer, jinja};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// What a template is told besides the messages.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The tools that the model may call, each as in OpenAI's API: `{"type": "function", "function": {...}}`.
    pub tools: Vec<serde_json::Value>,
    /// Whether a thinking model thinks before it answers. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// Whether the prompt ends by opening the model's turn. True by default.
    pub add_generation_prompt: bool,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { tools: Vec::new(), thinking: None, add_generation_prompt: true }
    }
}

/// A model's Jinja chat template.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: String,
    /// Some files have a second template, for conversations with tools.
    tool_source: Option<String>,
    bos_token: String,
    eos_token: String,
}

impl ChatTemplate {
    /// Reads a GGUF file's template, and checks its syntax.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let read = |key| metadata.optional::<&str>(key)?.filter(|s| !s.is_empty()).map(jinja::prepare).transpose();
        let source = read("tokenizer.chat_template")?.ok_or_else(|| {
            Error::Unsupported("the model has no chat template; use --raw to continue the prompt as plain text".into())
        })?;
        let tokens = metadata.optional::<Vec<&str>>("tokenizer.ggml.tokens")?.unwrap_or_default();
        let text_of = |name| -> Result<String> {
            Ok(named_token(metadata, name, tokens.len())?.map_or("", |id| tokens[id as usize]).to_owned())
        };
        let tool_source = read("tokenizer.chat_template.tool_use")?;
        Ok(Self { source, tool_source, bos_token: text_of("bos")?, eos_token: text_of("eos")? })
    }

    /// The Jinja source that `options` select, which shows how the model writes tool calls and reasoning.
    pub fn source(&self, options: &ChatOptions) -> &str {
        self.tool_source.as_ref().filter(|_| !options.tools.is_empty()).unwrap_or(&self.source)
    }

    /// The prompt as text, for display. To feed a model use [`encode`](Self::encode), which keeps users' text as text.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.render_rewritten(messages, options, str::to_owned)
    }

    /// The prompt as token ids, with one BOS if the model expects it.
    ///
    /// Control tokens come only from the template. Their text in a message, a tool or a call stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        // The template's own control tokens get a mark that no message can guess, and only marked ones count.
        // Escaping the messages would not do: templates cut and join them, which can assemble a token's text.
        // The mark is all digits, so that `tojson`, `upper` and `trim` leave it alone.
        let random = RandomState::new();
        let mark = format!("{:020}{:020}", random.hash_one(0), random.hash_one(1));
        let control = tokenizer.control_tokens();
        let marked = self
            .render_rewritten(messages, options, |text| mark_control_tokens(text, control, &mark))
            .map_err(|error| match error {
                Error::BadInput(message) => Error::BadInput(message.replace(&mark, "")),
                other => other,
            })?;

        let mut ids = Vec::new();
        let mut pieces = marked.split(&mark);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            if let Some((id, after)) = control.strip_prefix(piece) {
                tokenizer.append_text(&text, &mut ids);
                ids.push(id);
                after.clone_into(&mut text);
            } else {
                text.push_str(piece);
            }
        }
        tokenizer.append_text(&text, &mut ids);
        Ok(tokenizer.with_bos(ids))
    }

    /// Renders with `rewrite` applied to all text that comes from the model's file.
    fn render_rewritten(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        rewrite: impl Fn(&str) -> String,
    ) -> Result<String> {
        if messages.is_empty() {
            return Err(Error::BadInput("the conversation is empty; give at least one message".into()));
        }
        check_size(messages.iter().map(|message| message.content.len()).sum())?;
        let source = self.source(options);
        if !options.tools.is_empty() && !source.contains("tools") {
            return Err(Error::Unsupported(
                "the model's chat template has no place for tools; leave them out, or use another model".into(),
            ));
        }
        if options.thinking.is_some() && !source.contains("enable_thinking") {
            tracing::warn!("the model's chat template has no switch for thinking, so that setting has no effect");
        }
        let variables = context! {
            messages => Serde(messages.iter().map(Message::for_template).collect::<Vec<_>>()),
            tools => Serde(Some(&options.tools).filter(|tools| !tools.is_empty())),
            add_generation_prompt => options.add_generation_prompt,
            enable_thinking => options.thinking.map_or(Value::UNDEFINED, Value::from),
            bos_token => rewrite(&self.bos_token),
            eos_token => rewrite(&self.eos_token),
        };
        jinja::render(&rewrite(source), variables)
    }
}

/// Puts `mark` before each control token, and before the opening of one that is built as `'<|' + role + '|>'`.
fn mark_control_tokens(mut source: &str, control: &AddedTokens, mark: &str) -> String {
    let mark_openings = |text: &str| {
        ["<|'", "<|\"", "<|{{"].iter().fold(text.to_owned(), |text, open| text.replace(open, &format!("{mark}{open}")))
    };
    let mut marked = String::new();
    while let Some(found) = control.find(source) {
        marked += &mark_openings(found.before);
        marked += mark;
        marked += &source[found.before.len()..source.len() - found.after.len()];
        source = found.after;
    }
    marked + &mark_openings(source)
}
