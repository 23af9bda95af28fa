//! `widelane chat`

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use widelane::text::Message;
use widelane::{Answer, Error, Event, FinishReason, Prompt, Request, Session};

use crate::engine_flags::EngineFlags;
use crate::model_flags::ModelFlags;
use crate::output::{Failure, Outcome, print};
use crate::prompt::ChatFlags;
use crate::sampling_flags::SamplingFlags;

const HELP: &str = "Ctrl-C stops an answer. /undo takes back the last question, /clear starts again, and /exit or \
                    Ctrl-D leaves. End a line with \\ to go on to another.";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    chat: ChatFlags,
    /// Keep the lines that are typed in this file, for the arrow keys in later chats
    #[arg(long, value_name = "FILE", env = "WIDELANE_HISTORY")]
    history: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(args: Args) -> Outcome {
    let (mut request, engine) = (args.sampling.apply_to(args.chat.request(Vec::new()))?, args.engine.options()?);
    let (template, mut input) = (args.chat.template.read()?, Input::open(args.history)?);
    let model = args.model.load()?;
    model.tokenizer()?;
    let (template, draft) = (template.or_models(model.file().metadata())?, args.engine.load_draft(&model)?);
    let mut session = Session::with_options(&model, draft.as_ref(), &engine)?;
    session.set_chat_template(template);
    let mut messages = args.chat.opening();
    let (opening, interactive) = (messages.len(), std::io::stdin().is_terminal());
    if interactive {
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))
            .map_err(|error| Failure::Error(format!("cannot catch Ctrl-C: {error}")))?;
        tracing::info!("{HELP}");
    }
    while let Some(question) = input.read()? {
        match question.trim() {
            "" => {}
            "/exit" => break,
            "/help" => tracing::info!("{HELP}"),
            "/clear" => messages.truncate(opening),
            "/undo" => messages.truncate(messages.len().saturating_sub(2).max(opening)),
            _ => {
                messages.push(Message::user(question));
                request.prompt = Prompt::Messages(messages.clone());
                match print_answer(&mut session, &request)? {
                    Ok(answer) => {
                        print(if interactive { "\n\n" } else { "\n" })?;
                        let (cached, prompt) = (answer.cached_tokens, answer.prompt_tokens);
                        tracing::debug!("{cached} of the prompt's {prompt} tokens were cached");
                        if answer.finish_reason == FinishReason::Length && prompt + answer.ids.len() == model.context()
                        {
                            tracing::warn!("the context of {} tokens is full; use /undo or /clear", model.context());
                        }
                        // With the reasoning apart, the template can leave it out of later prompts as the model expects.
                        messages.push(answer.message());
                    }
                    Err(error @ (Error::ContextFull { .. } | Error::BadInput(_))) if interactive => {
                        tracing::warn!("{error}. The conversation is as it was; /undo or /clear makes room");
                        messages.pop();
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        }
    }
    Ok(())
}

/// Prints the answer as it comes, until Ctrl-C. The outer error is the output's, and the inner one the model's.
fn print_answer(session: &mut Session, request: &Request) -> Outcome<widelane::Result<Answer>> {
    INTERRUPTED.store(false, Ordering::Relaxed);
    let mut printed = Ok(());
    let answer = session.respond(request, |event| {
        if let Event::Text(text) | Event::Reasoning(text) | Event::Markup(text) = event {
            printed = print(text);
        }
        let go_on = printed.is_ok() && !INTERRUPTED.load(Ordering::Relaxed);
        if go_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    printed.map(|()| answer)
}

struct Input {
    editor: DefaultEditor,
    history: Option<PathBuf>,
}

fn unreadable(error: ReadlineError) -> Failure {
    Failure::Error(format!("cannot read standard input: {error}"))
}

impl Input {
    fn open(history: Option<PathBuf>) -> Outcome<Self> {
        let mut editor = DefaultEditor::new().map_err(unreadable)?;
        if let Some(path) = history.as_ref().filter(|path| path.exists()) {
            editor.load_history(path).map_err(Failure::with_file("read", path))?;
        }
        Ok(Self { editor, history })
    }

    /// The next question, or nothing at the end of the input.
    fn read(&mut self) -> Outcome<Option<String>> {
        let mut question = String::new();
        loop {
            let prompt = match std::io::stdin().is_terminal() {
                true if question.is_empty() => "> ",
                true => ". ",
                false => "",
            };
            match self.editor.readline(prompt) {
                Ok(line) => match line.strip_suffix('\\') {
                    Some(start) => question = question + start + "\n",
                    None => break question += &line,
                },
                Err(ReadlineError::Interrupted) => question.clear(),
                Err(ReadlineError::Eof) if question.is_empty() => return Ok(None),
                Err(ReadlineError::Eof) => break,
                Err(error) => return Err(unreadable(error)),
            }
        }
        self.editor.add_history_entry(&question).map_err(unreadable)?;
        if let Some(path) = &self.history
            && let Err(error) = self.editor.append_history(path)
        {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
        Ok(Some(question))
    }
}
