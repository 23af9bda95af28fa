//! `widelane run`

mod each_line;
mod summary;

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;
use widelane::server::ServerOptions;
use widelane::text::ChatTemplate;
use widelane::{Answer, EngineOptions, Event, FinishReason, Model, Prompt, Request, Session, import};

use crate::engine_flags::EngineFlags;
use crate::model_flags::{ModelFlags, at_least_one};
use crate::output::{Failure, Outcome, print, print_json};
use crate::prompt::{ChatFlags, PromptSource, read_file};
use crate::sampling_flags::SamplingFlags;

#[derive(clap::Args)]
#[command(override_usage = "widelane run [OPTIONS] [MODEL] [TEXT]")]
#[command(after_help = "\
Examples:
  widelane run \"Why is the sky blue?\"
  cat invoice.txt | widelane run \"Who is the customer?\"
  widelane run -f review.txt --json-schema rating.json \"Rate this review, as JSON.\"
  widelane run --each-line --json \"Translate this into French.\" < sentences.txt
  widelane run -m qwen3:4b --thinking off \"What is 17 times 23?\"")]
pub struct Args {
    /// The prompt, which follows the text of -f and any piped input. A model's name may come before it
    #[arg(value_name = "TEXT")]
    words: Vec<String>,
    #[command(flatten)]
    source: PromptSource,
    /// Answer each line of -f or of standard input, with the prompt after it. The answers come in order
    #[arg(long)]
    each_line: bool,
    /// How many lines are answered at once
    #[arg(long, requires = "each_line", default_value_t = ServerOptions::default().parallel, value_parser = at_least_one)]
    parallel: usize,
    /// Continue the text itself, with no chat template
    #[arg(long, conflicts_with_all = ["system", "thinking", "chat_template_file"])]
    raw: bool,
    #[command(flatten)]
    chat: ChatFlags,
    /// A file with a JSON schema that the answer must follow, or the schema itself; only that JSON is printed
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Print one JSON object for each answer, rather than stream the text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    model: ModelFlags,
}

/// All that is needed to answer a prompt.
struct Job {
    args: Args,
    /// Its prompt is empty.
    request: Request,
    engine: EngineOptions,
    model: Model,
    draft: Option<Model>,
    /// `None` with `--raw`.
    template: Option<ChatTemplate>,
    load_time: Duration,
}

pub fn main(mut args: Args) -> Outcome {
    let argument = args.sort_words()?;
    if args.each_line {
        let (lines, question) = args.source.lines(argument)?;
        return each_line::answer(&Job::load(args)?, lines, question.as_deref());
    }
    let text = args.source.read_with(argument)?;
    Job::load(args)?.answer(text)
}

impl Args {
    /// Takes a model's name from the arguments, where ollama's users put it, and returns the prompt that is left.
    fn sort_words(&mut self) -> Outcome<Option<String>> {
        let may_name_model = self.model.model.is_none();
        let (model, text) = match &self.words[..] {
            [] => (None, None),
            [word] if may_name_model && is_model(word) => (Some(word), None),
            [word, text] if may_name_model && (is_model(word) || word.contains('/')) => (Some(word), Some(text)),
            [word] if may_name_model && self.source.has_prompt() && word.contains('/') => (Some(word), None),
            [text] => (None, Some(text)),
            [first, ..] => {
                let or_model =
                    if may_name_model { format!("`{first}` is not a cached model; ") } else { String::new() };
                return Err(Failure::Usage(format!("{or_model}give the prompt as one argument, in quotes")));
            }
        };
        if let Some(model) = model {
            if text.is_none() {
                tracing::info!("taking `{model}` as the model; -p would make it the prompt");
            }
            self.model.model = Some(model.clone());
        }
        Ok(text.cloned())
    }
}

/// Whether `word` is surely a model's name rather than a prompt.
fn is_model(word: &str) -> bool {
    if word.contains(char::is_whitespace) {
        return word.ends_with(".gguf") && Path::new(word).is_file();
    }
    let is_called = |model: &import::CachedModel| {
        let (name, word) = (model.name.to_lowercase(), word.to_lowercase());
        let mut short_names = [&*name, name.rsplit('/').next().unwrap_or_default()].into_iter();
        let ends_a_part = |rest: &str| rest.is_empty() || rest.starts_with(['-', ':']);
        short_names.any(|short| short.strip_prefix(&word).is_some_and(ends_a_part))
    };
    word.ends_with(".gguf")
        || word.starts_with("hf.co/")
        || import::cached_models().is_ok_and(|all| all.iter().any(is_called))
}

impl Job {
    /// All the flags are checked before the model is loaded, which can take long.
    fn load(args: Args) -> Outcome<Self> {
        let (template, mut request) =
            (args.chat.template.read()?, args.sampling.apply_to(args.chat.request(Vec::new()))?);
        request.schema = args.json_schema.as_deref().map(read_schema).transpose()?;
        let mut engine = args.engine.options()?;
        if !args.each_line {
            // No later prompt will come to use it.
            engine.cache_bytes.get_or_insert(0);
        }
        let started = Instant::now();
        let (model, draft) = args.engine.load(&args.model)?;
        model.tokenizer()?;
        let template = (!args.raw).then(|| template.or_models(model.file().metadata())).transpose()?;
        Ok(Self { args, request, engine, model, draft, template, load_time: started.elapsed() })
    }

    fn request(&self, text: String) -> Request {
        let mut request = self.request.clone();
        request.prompt =
            if self.args.raw { Prompt::Text(text) } else { Prompt::Messages(self.args.chat.with_question(text)) };
        request
    }

    /// The text that `event` adds to the output.
    fn shown<'e>(&self, event: &'e Event) -> &'e str {
        match event {
            Event::Text(text) => text,
            Event::Reasoning(text) | Event::Markup(text) if self.request.schema.is_none() => text,
            _ => "",
        }
    }

    /// Warns of an answer that the context cut off, and fails on JSON that was cut off.
    fn check_end(&self, answer: &Answer) -> Outcome {
        if answer.finish_reason != FinishReason::Length {
            return Ok(());
        }
        if answer.prompt_tokens + answer.ids.len() == self.model.context() {
            tracing::warn!("the answer was cut off at the end of the context, {} tokens", self.model.context());
        }
        match self.request.schema {
            Some(_) => {
                Err(Failure::Error("the answer ended before its JSON did; raise --max-tokens or --context".into()))
            }
            None => Ok(()),
        }
    }

    fn answer(&self, text: String) -> Outcome {
        let mut session = Session::with_options(&self.model, self.draft.as_ref(), &self.engine)?;
        if let Some(template) = &self.template {
            session.set_chat_template(template.clone());
        }
        let (mut output, mut printed) = (String::new(), Ok(()));
        let answer = session.respond(&self.request(text), |event| {
            let text = self.shown(event);
            output += text;
            if !self.args.json && !text.is_empty() {
                printed = print(text);
            }
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        printed?;

        if self.args.json {
            print_json(&summary::of(&answer, &output, self.load_time))?;
            return self.check_end(&answer);
        }
        if !self.args.raw || std::io::stdout().is_terminal() {
            print("\n")?;
        }
        self.check_end(&answer)?;
        summary::log_speed(&answer);
        Ok(())
    }
}

fn read_schema(path: &Path) -> Outcome<Value> {
    match path.to_str().filter(|text| text.trim_start().starts_with('{') && !path.exists()) {
        Some(schema) => {
            serde_json::from_str(schema).map_err(Failure::with_file("read JSON from", Path::new("--json-schema")))
        }
        None => serde_json::from_str(&read_file(path)?).map_err(Failure::with_file("read JSON from", path)),
    }
}
