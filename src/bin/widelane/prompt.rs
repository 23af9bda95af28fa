//! Where a prompt comes from, and how it becomes a conversation.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use clap::CommandFactory;
use widelane::Request;
use widelane::gguf::Metadata;
use widelane::text::{self, ChatOptions, ChatTemplate, Message, Tokenizer};

use crate::output::{Failure, Outcome};

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct PromptSource {
    /// The prompt [default: standard input]
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A UTF-8 file that holds the prompt; nothing is trimmed or unescaped
    #[arg(short = 'f', long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

impl PromptSource {
    pub fn read(self) -> Outcome<String> {
        match (self.prompt, self.prompt_file) {
            (Some(prompt), _) => Ok(prompt),
            (_, Some(path)) => read_file(&path),
            _ if std::io::stdin().is_terminal() => {
                let kind = clap::error::ErrorKind::MissingRequiredArgument;
                crate::Cli::command().error(kind, "give --prompt or --prompt-file, or pipe the text in").exit()
            }
            _ => read_text(std::io::stdin(), Path::new("standard input")),
        }
    }
}

pub fn read_file(path: &Path) -> Outcome<String> {
    read_text(std::fs::File::open(path).map_err(Failure::with_file("read", path))?, path)
}

/// Reads just past the limit, so that an endless source is refused.
fn read_text(source: impl Read, name: &Path) -> Outcome<String> {
    let mut bytes = Vec::new();
    source.take(text::MAX_PROMPT_BYTES as u64 + 4).read_to_end(&mut bytes).map_err(Failure::with_file("read", name))?;
    text::prompt_from_bytes(bytes).map_err(Failure::with_file("use", name))
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
pub struct ChatFlags {
    /// The system message [default: the template's own]
    #[arg(long, allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Whether a thinking model thinks before it answers [default: the template's own]
    #[arg(long, value_enum)]
    thinking: Option<Switch>,
    #[command(flatten)]
    pub template: TemplateFlag,
}

impl ChatFlags {
    /// The messages that come before the first question.
    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    pub fn with_question(&self, question: String) -> Vec<Message> {
        self.opening().into_iter().chain([Message::user(question)]).collect()
    }

    pub fn request(&self, messages: Vec<Message>) -> Request {
        let mut request = Request::chat(messages);
        request.thinking = self.thinking();
        request
    }

    fn thinking(&self) -> Option<bool> {
        self.thinking.map(|switch| matches!(switch, Switch::On))
    }

    /// The ids of a conversation whose only question is `prompt`.
    pub fn encode(&self, template: &ChatTemplate, tokenizer: &Tokenizer, prompt: String) -> Outcome<Vec<u32>> {
        let mut options = ChatOptions::default();
        options.thinking = self.thinking();
        Ok(template.encode(tokenizer, &self.with_question(prompt), &options)?)
    }
}

#[derive(clap::Args)]
pub struct TemplateFlag {
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
}

/// The file that `--chat-template-file` names, if any, and its text. It is read before the model, which can take long.
pub struct TemplateSource(Option<(PathBuf, String)>);

impl TemplateFlag {
    pub fn read(&self) -> Outcome<TemplateSource> {
        let read = |path: &PathBuf| read_file(path).map(|source| (path.clone(), source));
        self.chat_template_file.as_ref().map(read).transpose().map(TemplateSource)
    }
}

impl TemplateSource {
    /// The user's template, if there is one.
    pub fn compile(&self, metadata: &Metadata) -> Outcome<Option<ChatTemplate>> {
        let compile = |(path, source): &(PathBuf, String)| {
            ChatTemplate::from_source(source, metadata).map_err(Failure::with_file("use", path))
        };
        self.0.as_ref().map(compile).transpose()
    }

    /// The user's template, or else the model's.
    pub fn or_models(&self, metadata: &Metadata) -> Outcome<ChatTemplate> {
        self.compile(metadata)?.map_or_else(|| Ok(ChatTemplate::from_metadata(metadata)?), Ok)
    }
}
