//! A conversation as the prompt that a model was trained on, by the template in its file.

mod ending;
mod habits;
mod history;
mod options;
mod renderer;
mod tool_list;

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use habits::Habits;
pub use options::ChatOptions;
use renderer::Renderer;

use super::added::AddedTokens;
use super::calls::{CallForm, UnknownForm};
use super::prompt::check_size;
use super::tokenizer::{Encoder, named_token};
use super::{Message, Tokenizer, jinja};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// A model's Jinja chat template.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: String,
    /// Some files have a second template, for conversations with tools.
    tool_source: Option<String>,
    bos_token: String,
    eos_token: String,
    /// What the template can show without tools and with them, found when a conversation first needs it.
    habits: [OnceLock<Habits>; 2],
    call_form: OnceLock<Result<&'static CallForm, UnknownForm>>,
}

impl ChatTemplate {
    /// Reads a GGUF file's template, and checks its syntax.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        const REMEDY: &str = "use --raw to continue the prompt as plain text, or give one with --chat-template-file";
        let unusable = |cause| Error::BadModel(format!("the model's chat template {cause}; {REMEDY}"));
        let read = |key| {
            let source = metadata.optional::<&str>(key)?.filter(|source| !source.is_empty());
            source.map(|source| jinja::prepare(source, unusable)).transpose()
        };
        let source = read("tokenizer.chat_template")?
            .ok_or_else(|| Error::Unsupported(format!("the model has no chat template; {REMEDY}")))?;
        Self::new(source, read("tokenizer.chat_template.tool_use")?, metadata)
    }

    /// The Jinja template `source` in place of the file's own, which is not read. `metadata` gives the BOS and EOS
    /// tokens. A byte-order mark is dropped, and CRLF is read as LF.
    pub fn from_source(source: &str, metadata: &Metadata) -> Result<Self> {
        let unusable = |cause| Error::BadInput(format!("the chat template {cause}"));
        let source = jinja::prepare(source, unusable)?;
        if !source.contains("{{") && !source.contains("{%") {
            return Err(unusable("has no Jinja tag, so it would show no message".into()));
        }
        Self::new(source, None, metadata)
    }

    fn new(source: String, tool_source: Option<String>, metadata: &Metadata) -> Result<Self> {
        let tokens = metadata.optional::<Vec<&str>>("tokenizer.ggml.tokens")?.unwrap_or_default();
        let text_of = |name| -> Result<String> {
            Ok(named_token(metadata, name, tokens.len())?.map_or("", |id| tokens[id as usize]).to_owned())
        };
        let (bos_token, eos_token) = (text_of("bos")?, text_of("eos")?);
        Ok(Self { source, tool_source, bos_token, eos_token, habits: Default::default(), call_form: OnceLock::new() })
    }

    /// The Jinja source that `options` select, which shows how the model writes tool calls and reasoning.
    pub fn source(&self, options: &ChatOptions) -> &str {
        self.tool_source.as_ref().filter(|_| !options.tools.is_empty()).unwrap_or(&self.source)
    }

    /// The prompt as text, for display. To feed a model use [`encode`](Self::encode), which keeps users' text as text.
    ///
    /// A conversation that the template would refuse, or show only in part, is first rearranged to suit it.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.render_marked(messages, options, &str::to_owned)
    }

    /// The prompt of [`render`](Self::render) as token ids, with one BOS if the model expects it.
    ///
    /// Control tokens come only from the template. Their text in a message, a tool or a call stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        self.encode_within(tokenizer, messages, options, usize::MAX)
    }

    /// As [`encode`](Self::encode), but more than `context` ids are an [`Error::ContextFull`]. The work stops soon
    /// after that is certain, so the count in the error may be less than the prompt's.
    pub(crate) fn encode_within(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        context: usize,
    ) -> Result<Vec<u32>> {
        // The template's own control tokens get a mark that no message can guess, and only marked ones count.
        // Escaping the messages would not do: templates cut and join them, which can assemble a token's text.
        let (mark, control) = (unguessable(), tokenizer.control_tokens());
        let marked = self.render_marked(messages, options, &|text| mark_control_tokens(text, control, &mark)).map_err(
            |error| match error {
                Error::BadInput(message) => Error::BadInput(message.replace(&mark, "")),
                other => other,
            },
        )?;

        let mut encoder = Encoder::new(tokenizer, context);
        let mut pieces = marked.split(&mark);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            if let Some((id, after)) = control.strip_prefix(piece) {
                encoder.push_text(&text)?;
                encoder.push_token(id)?;
                after.clone_into(&mut text);
            } else {
                text.push_str(piece);
            }
        }
        encoder.push_text(&text)?;
        encoder.finish_prompt()
    }

    /// What the template itself makes of `messages`, with none rearranged: for learning how it writes them.
    pub(crate) fn render_verbatim(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let renderer = Renderer::new(self, options, &str::to_owned);
        Ok(renderer.render(messages, &self.habits(options).layout, options.add_generation_prompt)?)
    }

    /// The form in which the model writes its calls.
    pub(crate) fn call_form(&self) -> Result<&'static CallForm, UnknownForm> {
        let source = self.tool_source.as_ref().unwrap_or(&self.source);
        let find = || CallForm::of(source, &|messages, options| self.render_verbatim(messages, options));
        self.call_form.get_or_init(find).clone()
    }

    fn habits(&self, options: &ChatOptions) -> &Habits {
        let with_tools = !options.tools.is_empty();
        self.habits[usize::from(with_tools)].get_or_init(|| Habits::of(self, with_tools))
    }

    /// Renders with `markup` applied to all text that is the model's markup, and to none that came from users.
    fn render_marked(&self, messages: &[Message], options: &ChatOptions, markup: Markup<'_>) -> Result<String> {
        if messages.is_empty() {
            return Err(Error::BadInput("the conversation is empty; give at least one message".into()));
        }
        check_size(renderer::text_bytes(messages))?;
        options.check(self.source(options))?;
        let renderer = Renderer::new(self, options, markup);
        if options.tools.is_empty() || renderer.source().contains("tools") {
            ending::render(&renderer, messages)
        } else {
            ending::render(&renderer, &tool_list::with_tools_listed(&renderer, messages)?)
        }
    }
}

/// Rewrites a piece of the model's markup, so that its control tokens can be told from their text in a message.
type Markup<'a> = &'a dyn Fn(&str) -> String;

/// Text that no message holds. It is all digits, so that `tojson`, `upper` and `trim` leave it alone.
fn unguessable() -> String {
    let random = RandomState::new();
    format!("{:020}{:020}", random.hash_one(0), random.hash_one(1))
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
