//! `widelane perplexity`

use indicatif::ProgressBar;
use serde_json::json;
use widelane::{Logits, Session};

use crate::model_flags::{ModelFlags, at_least_one};
use crate::output::{Failure, Outcome, print, print_json};
use crate::prompt::PromptSource;

const DEFAULT_CHUNK: usize = 512;

#[derive(clap::Args)]
#[command(after_help = "\
The text is cut into chunks of --context tokens, which here is 512 by default. The second half of each is scored.

Examples:
  widelane perplexity -m model.gguf -f book.txt --chunks 4")]
pub struct Args {
    #[command(flatten)]
    source: PromptSource,
    /// Stop after this many chunks
    #[arg(long, value_parser = at_least_one)]
    chunks: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(mut args: Args) -> Outcome {
    let text = args.source.read()?;
    let length = args.model.context_or(DEFAULT_CHUNK);
    let model = args.model.load()?;
    let tokenizer = model.tokenizer()?;
    let mut ids = tokenizer.encode_raw_prompt(&text)?;
    let chunks = (ids.len() / length).min(args.chunks.unwrap_or(usize::MAX));
    if chunks == 0 || length < 4 {
        let (count, need) = (ids.len(), "give a longer text, or a --context of 4 or more that it fills");
        return Err(Failure::Error(format!("the text has {count} tokens and a chunk has {length}; {need}")));
    }

    let (mut surprise, mut scored) = (0.0, 0_usize);
    let bar = ProgressBar::new(chunks as u64);
    for chunk in bar.wrap_iter(ids.chunks_exact_mut(length).take(chunks)) {
        if let Some(bos) = tokenizer.bos().filter(|_| tokenizer.adds_bos()) {
            chunk[0] = bos;
        }
        let mut session = Session::new(&model);
        session.feed(&chunk[..length / 2], Logits::None)?;
        let batch = model.options().batch;
        for (inputs, targets) in chunk[length / 2..length - 1].chunks(batch).zip(chunk[length / 2 + 1..].chunks(batch))
        {
            for (row, &target) in session.feed(inputs, Logits::All)?.chunks_exact(model.vocabulary()).zip(targets) {
                let peak = row.iter().copied().fold(f32::MIN, f32::max);
                let total: f64 = row.iter().map(|logit| f64::from((logit - peak).exp())).sum();
                surprise += total.ln() - f64::from(row[target as usize] - peak);
                scored += 1;
            }
        }
    }
    bar.finish_and_clear();
    let perplexity = (surprise / scored as f64).exp();
    if args.json {
        return print_json(&json!({ "perplexity": perplexity, "chunks": chunks, "scored_tokens": scored }));
    }
    print(&format!("perplexity {perplexity:.4} over {scored} tokens in {chunks} chunks of {length}\n"))
}
