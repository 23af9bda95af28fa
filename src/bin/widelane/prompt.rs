//! Where a prompt comes from, and how it becomes a conversation.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};

use widelane::Request;
use widelane::gguf::Metadata;
use widelane::text::{self, ChatOptions, ChatTemplate, Message, Tokenizer};

use crate::output::{Failure, Outcome};

/// A few bytes past the limit, so that an endless source is refused.
const MOST_BYTES_READ: u64 = text::MAX_PROMPT_BYTES as u64 + 4;
const STANDARD_INPUT: &str = "standard input";

#[derive(clap::Args)]
pub struct PromptSource {
    /// The prompt, which follows the text of -f; standard input is then left alone [default: standard input]
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A UTF-8 file that holds the prompt, or its start; nothing is trimmed or unescaped. - is standard input
    #[arg(short = 'f', long, alias = "file", value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

impl PromptSource {
    pub fn has_prompt(&self) -> bool {
        self.prompt.is_some()
    }

    pub fn read(&self) -> Outcome<String> {
        self.read_with(None)
    }

    /// The file, standard input and the question, joined. `argument` is a question that was given with no flag.
    pub fn read_with(&self, argument: Option<String>) -> Outcome<String> {
        let has_only_flags = argument.is_none() && (self.prompt.is_some() || self.prompt_file.is_some());
        let question = self.question(argument)?;
        let mut parts = Vec::from_iter(self.file().map(read_file).transpose()?);
        let is_asked_for = self.prompt_file.is_some() && self.file().is_none();
        if is_asked_for || !has_only_flags && !io::stdin().is_terminal() {
            parts.push(read_text(io::stdin(), Path::new(STANDARD_INPUT))?);
        } else if has_only_flags && is_input_redirected() {
            // A shell's `while read` loop shares standard input with the commands in it.
            let remedy =
                if self.prompt_file.is_none() { "; -f - reads it, as does `run \"TEXT\"` with no -p" } else { "" };
            tracing::warn!("standard input is a pipe or a file, and is not read{remedy}");
        }
        if question.is_some() && parts.iter().all(String::is_empty) && (self.file().is_some() || is_asked_for) {
            tracing::warn!("the file of -f is empty, so the prompt is all that the model sees");
        }
        parts.extend(question);
        if parts.is_empty() {
            return Err(Failure::Usage(
                "give a prompt or -f FILE, or pipe the text in; `widelane chat` holds a conversation".into(),
            ));
        }
        Ok(joined(parts.iter().map(String::as_str)))
    }

    /// The lines of the file or of standard input, and the question that is to follow each.
    pub fn lines(&self, argument: Option<String>) -> Outcome<(Lines, Option<String>)> {
        Ok((Lines::open(self.file())?, self.question(argument)?))
    }

    fn file(&self) -> Option<&Path> {
        self.prompt_file.as_deref().filter(|path| *path != Path::new("-") || path.exists())
    }

    fn question(&self, argument: Option<String>) -> Outcome<Option<String>> {
        match (&self.prompt, argument) {
            (Some(_), Some(_)) => Err(Failure::Usage("give the prompt as an argument or with -p, not both".into())),
            (prompt, argument) => Ok(argument.or_else(|| prompt.clone())),
        }
    }
}

/// Puts an empty line between the parts that have text. None is trimmed.
pub fn joined<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).fold(String::new(), |start, part| match start.chars().last() {
        None => part.to_owned(),
        Some('\n') => format!("{start}\n{part}"),
        Some(_) => format!("{start}\n\n{part}"),
    })
}

/// Whether standard input may hold something. A terminal and the null device do not.
fn is_input_redirected() -> bool {
    #[cfg(unix)]
    let (handle, is_device) =
        (std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned(), |kind: std::fs::FileType| {
            std::os::unix::fs::FileTypeExt::is_char_device(&kind)
        });
    // Windows has no metadata for a device.
    #[cfg(windows)]
    let (handle, is_device) = (std::os::windows::io::AsHandle::as_handle(&io::stdin()).try_clone_to_owned(), |_| false);
    let found = handle.and_then(|handle| File::from(handle).metadata());
    !io::stdin().is_terminal() && found.is_ok_and(|found| !is_device(found.file_type()))
}

/// Input with a prompt on each line.
pub struct Lines {
    source: BufReader<Box<dyn Read + Send>>,
    name: PathBuf,
    /// How many lines have been taken from the source.
    count: usize,
    /// Those that have not been given out. There are several where a carriage return alone ends a line.
    ahead: VecDeque<String>,
}

impl Lines {
    /// Those of `file`, or else of standard input.
    pub fn open(file: Option<&Path>) -> Outcome<Self> {
        let (source, name): (Box<dyn Read + Send>, _) =
            match file.filter(|path| *path != Path::new("-") || path.exists()) {
                Some(path) => (Box::new(open(path)?), path),
                None => (Box::new(io::stdin()), Path::new(STANDARD_INPUT)),
            };
        Ok(Self { source: BufReader::new(source), name: name.to_owned(), count: 0, ahead: VecDeque::new() })
    }

    /// Reads up to `count` ahead on a thread, which ends with the input, at its first fault, or once nobody is listening.
    pub fn read_ahead(mut self, count: usize) -> Receiver<Outcome<String>> {
        let (sender, receiver) = sync_channel(count);
        std::thread::spawn(move || {
            while let Some(line) = self.read().transpose() {
                let is_fault = line.is_err();
                if sender.send(line).is_err() || is_fault {
                    break;
                }
            }
        });
        receiver
    }

    /// The next line without its ending, or nothing at the end of the input.
    fn read(&mut self) -> Outcome<Option<String>> {
        if self.ahead.is_empty() {
            self.read_to_line_feed()?;
        }
        Ok(self.ahead.pop_front())
    }

    fn read_to_line_feed(&mut self) -> Outcome {
        let mut bytes = Vec::new();
        let read = self.source.by_ref().take(MOST_BYTES_READ).read_until(b'\n', &mut bytes);
        if read.map_err(Failure::with_file("read", &self.name))? == 0 {
            return Ok(());
        }
        for ending in [b'\n', b'\r'] {
            bytes.pop_if(|last| *last == ending);
        }
        let verb = format!("use line {} of", self.count + 1);
        let text = text::prompt_from_bytes(bytes).map_err(Failure::with_file(&verb, &self.name))?;
        self.ahead.extend(text.split('\r').map(str::to_owned));
        self.count += self.ahead.len();
        Ok(())
    }
}

fn open(path: &Path) -> Outcome<File> {
    File::open(path).map_err(Failure::with_file("read", path))
}

pub fn read_file(path: &Path) -> Outcome<String> {
    read_text(open(path)?, path)
}

fn read_text(source: impl Read, name: &Path) -> Outcome<String> {
    let mut bytes = Vec::new();
    source.take(MOST_BYTES_READ).read_to_end(&mut bytes).map_err(Failure::with_file("read", name))?;
    text::prompt_from_bytes(bytes).map_err(Failure::with_file("use", name))
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

#[derive(clap::Args)]
pub struct ChatFlags {
    /// The system message [default: the template's own]
    #[arg(long, alias = "system-prompt", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Whether a thinking model thinks before it answers [default: the template's own]
    #[arg(long, alias = "think", value_enum)]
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
