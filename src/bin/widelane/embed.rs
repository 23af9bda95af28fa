//! `widelane embed`

use std::path::PathBuf;
use std::time::Instant;

use widelane::{Embedder, Error};

use crate::model_flags::{ModelArgument, ModelFlags};
use crate::output::{Failure, Outcome, print_json};
use crate::prompt::Lines;

/// Lines that have arrived are taken together, up to this many.
const MOST_LINES_AT_ONCE: usize = 256;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane embed -m sentence-transformers/all-MiniLM-L6-v2:F16 < sentences.txt
  widelane embed -m cross-encoder/ms-marco-MiniLM-L6-v2:F16 --query \"Who wrote it?\" -f passages.txt")]
pub struct Args {
    #[command(flatten)]
    named: ModelArgument,
    /// A UTF-8 file with a text on each line [default: standard input]
    #[arg(short, long, alias = "prompt-file", value_name = "FILE")]
    file: Option<PathBuf>,
    /// With a reranker, print each line's score for this query
    #[arg(long, allow_hyphen_values = true)]
    query: Option<String>,
    /// Cut a line that is too long for the model, rather than stop at it
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(args: Args) -> Outcome {
    let flags = args.model.with(&args.named);
    if !flags.names_model() {
        return Err(Failure::Usage("name an embedder, such as -m sentence-transformers/all-MiniLM-L6-v2:F16".into()));
    }
    let (lines, model) = (Lines::open(args.file.as_deref())?, flags.load()?);
    let mut embedder = Embedder::new(&model)?;
    embedder.cuts_long_inputs = args.truncate;
    let results = |texts: &[String]| match &args.query {
        Some(query) => embedder.rank(query, texts).map(|scores| scores.into_iter().map(|score| vec![score]).collect()),
        None => embedder.embed(texts),
    };
    let print = |row: &Vec<f32>| if args.query.is_some() { print_json(&row[0]) } else { print_json(row) };

    let (started, arrivals, mut done) = (Instant::now(), lines.read_ahead(MOST_LINES_AT_ONCE), 0);
    while let Ok(first) = arrivals.recv() {
        let (mut texts, mut input) = (Vec::new(), Ok(()));
        for line in [first].into_iter().chain(arrivals.try_iter()).take(MOST_LINES_AT_ONCE) {
            input = line.map(|text| texts.push(text));
        }
        match results(&texts) {
            Ok(rows) => rows.iter().try_for_each(print)?,
            // One by one, so that the lines before the fault are printed and its own is named.
            Err(_) => {
                for (number, text) in (done + 1..).zip(texts.chunks(1)) {
                    print(&results(text).map_err(|error| at_line(number, error))?[0])?;
                }
            }
        }
        input?;
        done += texts.len();
    }
    tracing::info!("read {done} lines in {:.2} s", started.elapsed().as_secs_f64());
    Ok(())
}

fn at_line(number: usize, error: Error) -> Failure {
    match error {
        Error::ContextFull { needed, context } => Failure::Error(format!(
            "line {number} has {needed} tokens or more, and the model reads {context}; split it, or give --truncate"
        )),
        Error::BadInput(problem) => Failure::Error(format!("line {number}: {problem}")),
        other => other.into(),
    }
}
