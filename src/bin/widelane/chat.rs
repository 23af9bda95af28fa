//! `widelane chat`

mod command;
mod conversation;
mod input;
mod saved;
mod settings;

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use widelane::text::Message;
use widelane::{Answer, Error, Event, FinishReason, Prompt, Request, Session};

use self::command::{Command, Typed};
use self::conversation::Conversation;
use self::input::Input;
use crate::engine_flags::EngineFlags;
use crate::model_flags::{ModelArgument, ModelFlags};
use crate::output::{Failure, Outcome, print};
use crate::prompt::ChatFlags;
use crate::sampling_flags::SamplingFlags;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane chat
  widelane chat qwen3:4b --system \"Answer briefly.\"

In a chat, /help lists the commands.")]
pub struct Args {
    #[command(flatten)]
    named: ModelArgument,
    #[command(flatten)]
    chat: ChatFlags,
    /// When the context is full, drop the oldest turns without asking
    #[arg(long)]
    drop_oldest: bool,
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

struct Chat<'m> {
    session: Session<'m>,
    context: usize,
    /// It holds the settings. Its prompt is replaced for each answer.
    request: Request,
    conversation: Conversation,
    input: Input,
    /// Whether a person is typing, who can be asked and can mend a mistake.
    interactive: bool,
    drops_unasked: bool,
}

pub fn main(args: Args) -> Outcome {
    let (request, engine) = (args.sampling.apply_to(args.chat.request(Vec::new()))?, args.engine.options()?);
    let (template, input) = (args.chat.template.read()?, Input::open(args.history)?);
    let (model, draft) = args.engine.load(&args.model.with(&args.named))?;
    model.tokenizer()?;
    let template = template.or_models(model.file().metadata())?;
    let mut session = Session::with_options(&model, draft.as_ref(), &engine)?;
    session.set_chat_template(template);
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))
            .map_err(|error| Failure::Error(format!("cannot catch Ctrl-C: {error}")))?;
        tracing::info!("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.");
    }
    let (conversation, context) = (Conversation::new(args.chat.opening()), model.context());
    Chat { session, context, request, conversation, input, interactive, drops_unasked: args.drop_oldest }.run()
}

impl Chat<'_> {
    fn run(&mut self) -> Outcome {
        while let Some(line) = self.input.read()? {
            match Typed::parse(&line) {
                Typed::Nothing => {}
                Typed::Question(text) => self.ask(self.conversation.with(Message::user(text)))?,
                Typed::Command(Command::Exit, _) => break,
                Typed::Command(command, argument) => self.obey(command, argument)?,
                Typed::Mistake(advice) => tracing::warn!("{advice}"),
            }
        }
        Ok(())
    }

    fn obey(&mut self, command: Command, argument: &str) -> Outcome {
        let report = match (command, argument) {
            (Command::Help, _) => Ok(command::help()),
            (Command::Set, "") => Ok(settings::list(&self.request)),
            (Command::Set, _) => settings::change(&mut self.request, argument),
            (Command::System, "") => Ok(self.conversation.system().unwrap_or("the template's own is in use").into()),
            (Command::System, text) => {
                self.conversation.set_system((text != settings::DEFAULT).then_some(text));
                Ok("the system message is changed".into())
            }
            (Command::Retry, _) => match self.conversation.without_last_answer() {
                Some(unanswered) => {
                    if settings::repeat_themselves(&self.request) {
                        tracing::info!("the same settings give the same answer; /set changes the seed or temperature");
                    }
                    return self.ask(unanswered);
                }
                None => Ok("there is no question to answer again".into()),
            },
            (Command::Undo, _) if self.conversation.undo() => Ok("the last question is taken back".into()),
            (Command::Undo, _) => Ok("there is no question to take back".into()),
            (Command::Clear, _) => {
                self.conversation.clear();
                Ok("the conversation starts again".into())
            }
            (Command::Save, file) => {
                let path = command::path(file);
                saved::write(&path, self.conversation.messages()).map(|()| format!("saved as {}", path.display()))
            }
            (Command::Load, file) => saved::read(&command::path(file)).map(|messages| {
                self.conversation = Conversation::new(messages);
                format!("loaded a conversation of {} turn(s)", self.conversation.turns_in_view())
            }),
            (Command::Exit, _) => return Ok(()),
        };
        report.map(|report| tracing::info!("{report}")).or_else(|failure| self.tolerate(failure))
    }

    /// A person can try again. A script would go on as if nothing were wrong, so it is stopped.
    fn tolerate(&self, failure: Failure) -> Outcome {
        if !self.interactive {
            return Err(failure);
        }
        failure.log();
        Ok(())
    }

    /// Answers the question that ends `conversation`, which then takes the place of the chat's. Without an answer, the
    /// chat's stays as it was.
    fn ask(&mut self, mut conversation: Conversation) -> Outcome {
        let mut may_drop = self.drops_unasked;
        loop {
            self.request.prompt = Prompt::Messages(conversation.in_view());
            match self.print_answer()? {
                Ok(answer) => {
                    // With the reasoning apart, the template can leave it out of later prompts as the model expects.
                    self.conversation = conversation.with(answer.message());
                    let length = answer.prompt_tokens + answer.ids.len();
                    if answer.finish_reason != FinishReason::Length || length < self.context {
                        return Ok(());
                    }
                    tracing::warn!("the context of {} tokens is full, so the answer was cut off", self.context);
                    if self.drops_unasked || !self.offer_to_drop(&conversation, " and answer again")? {
                        return Ok(());
                    }
                }
                Err(error @ Error::ContextFull { .. }) => {
                    let can_drop = conversation.turns_to_drop() > 0;
                    may_drop = can_drop && (may_drop || self.offer_to_drop(&conversation, "")?);
                    if !may_drop {
                        let remedy = match (self.interactive, can_drop) {
                            (true, _) => ". The conversation is as it was",
                            (false, true) => ", or give --drop-oldest",
                            (false, false) => "",
                        };
                        return self.tolerate(Failure::Error(format!("{error}{remedy}")));
                    }
                }
                Err(error @ Error::BadInput(_)) => return self.tolerate(error.into()),
                Err(error) => return Err(error.into()),
            }
            let count = conversation.drop_oldest();
            tracing::warn!("the model no longer sees the oldest {count} turn(s); /save still keeps them");
        }
    }

    fn offer_to_drop(&mut self, conversation: &Conversation, and_then: &str) -> Outcome<bool> {
        let count = conversation.turns_to_drop();
        let question = format!("The context is full. Drop the oldest {count} turn(s){and_then}?");
        Ok(self.interactive && count > 0 && self.input.confirm(&question)?)
    }

    /// Prints the answer as it comes, until Ctrl-C. The outer error is the output's, and the inner one the model's.
    fn print_answer(&mut self) -> Outcome<widelane::Result<Answer>> {
        INTERRUPTED.store(false, Ordering::Relaxed);
        let mut printed = Ok(());
        let answer = self.session.respond(&self.request, |event| {
            if let Event::Text(text) | Event::Reasoning(text) | Event::Markup(text) = event {
                printed = print(text);
            }
            let go_on = printed.is_ok() && !INTERRUPTED.load(Ordering::Relaxed);
            if go_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        printed?;
        if let Ok(Answer { cached_tokens, prompt_tokens, .. }) = &answer {
            print(if self.interactive { "\n\n" } else { "\n" })?;
            tracing::debug!("{cached_tokens} of the prompt's {prompt_tokens} tokens were cached");
        }
        Ok(answer)
    }
}
