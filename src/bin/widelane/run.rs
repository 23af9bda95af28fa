//! `widelane run`

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use widelane::{Answer, Event, FinishReason, Prompt, Request, Session};

use crate::engine_flags::EngineFlags;
use crate::model_flags::ModelFlags;
use crate::output::{Failure, Outcome, print, print_json};
use crate::prompt::{ChatFlags, PromptSource, read_file};
use crate::sampling_flags::SamplingFlags;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: PromptSource,
    /// Continue the text itself, with no chat template
    #[arg(long, conflicts_with_all = ["system", "thinking", "chat_template_file"])]
    raw: bool,
    #[command(flatten)]
    chat: ChatFlags,
    /// A file with a JSON schema that the answer must follow; only that JSON is printed
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Print one JSON object at the end, rather than stream the text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(args: Args) -> Outcome {
    let (text, template) = (args.source.read()?, args.chat.template.read()?);
    let mut request = args.sampling.apply_to(match args.raw {
        true => Request::new(Prompt::Text(text)),
        false => args.chat.request(args.chat.with_question(text)),
    })?;
    request.schema = args.json_schema.as_deref().map(read_schema).transpose()?;
    let mut engine = args.engine.options()?;
    // No later prompt will come to use it.
    engine.cache_bytes.get_or_insert(0);

    let started = Instant::now();
    let model = args.model.load()?;
    model.tokenizer()?;
    let template = (!args.raw).then(|| template.or_models(model.file().metadata())).transpose()?;
    let draft = args.engine.load_draft(&model)?;
    let mut session = Session::with_options(&model, draft.as_ref(), &engine)?;
    if let Some(template) = template {
        session.set_chat_template(template);
    }
    let load_time = started.elapsed();

    let (mut output, mut printed) = (String::new(), Ok(()));
    let answer = session.respond(&request, |event| {
        let text = match event {
            Event::Text(text) => text,
            Event::Reasoning(text) | Event::Markup(text) if request.schema.is_none() => text,
            _ => return ControlFlow::Continue(()),
        };
        output += text;
        if !args.json {
            printed = print(text);
        }
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    printed?;

    if args.json {
        return print_json(&summary(&answer, &output, load_time));
    }
    if !args.raw || std::io::stdout().is_terminal() {
        print("\n")?;
    }
    if answer.finish_reason == FinishReason::Length {
        if answer.prompt_tokens + answer.ids.len() == model.context() {
            tracing::warn!("the answer was cut off at the end of the context, {} tokens", model.context());
        }
        if request.schema.is_some() {
            return Err(Failure::Error("the answer ended before its JSON did; raise --max-tokens or --context".into()));
        }
    }
    if answer.cached_tokens > 0 {
        tracing::info!("{} tokens of the prompt were cached", answer.cached_tokens);
    }
    let (read, written) = (answer.prompt_tokens - answer.cached_tokens, answer.ids.len());
    let (prefill_rate, decode_rate) = rates(&answer);
    tracing::info!("read {read} tokens at {prefill_rate:.1} a second, and wrote {written} at {decode_rate:.1}");
    Ok(())
}

fn read_schema(path: &Path) -> Outcome<Value> {
    serde_json::from_str(&read_file(path)?).map_err(Failure::with_file("read JSON from", path))
}

/// The tokens a second at which the prompt was read and the answer written.
fn rates(answer: &Answer) -> (f64, f64) {
    // The first token comes from the prompt's pass, and the one that ends an answer takes a pass too.
    let passes = answer.ids.len().saturating_sub(usize::from(answer.finish_reason != FinishReason::Stop));
    let read = answer.prompt_tokens - answer.cached_tokens;
    (read as f64 / answer.prefill_time.as_secs_f64(), passes as f64 / answer.decode_time.as_secs_f64().max(1e-9))
}

/// What `--json` prints. `output` is what would have been streamed.
fn summary(answer: &Answer, output: &str, load_time: Duration) -> Value {
    let (prefill_rate, decode_rate) = rates(answer);
    json!({
        "text": output,
        "reasoning": answer.reasoning,
        "content": answer.text,
        "ids": answer.ids,
        "finish_reason": answer.finish_reason,
        "prompt_tokens": answer.prompt_tokens,
        "cached_tokens": answer.cached_tokens,
        "drafted_tokens": answer.drafted_tokens,
        "accepted_tokens": answer.accepted_tokens,
        "timings": {
            "load_s": load_time.as_secs_f64(),
            "prefill_s": answer.prefill_time.as_secs_f64(),
            "decode_s": answer.decode_time.as_secs_f64(),
            "prefill_tok_s": prefill_rate,
            "decode_tok_s": decode_rate,
        },
    })
}
