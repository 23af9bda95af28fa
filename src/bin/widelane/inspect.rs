//! `widelane inspect`

mod verdict;

use std::collections::BTreeMap;

use serde_json::json;
use widelane::gguf::{Gguf, Value};
use widelane::report::MemoryNeed;

use crate::model_flags::{ModelArgument, ModelFlags, using_only};
use crate::output::{Outcome, print, print_json, print_table};

/// Longer lists, such as the vocabulary, are shown by their type and length.
const LONGEST_LIST: usize = 128;
const LONGEST_CELL: usize = 80;

#[derive(clap::Args)]
#[command(mut_args(using_only(&["model", "context", "batch", "kv", "memory"])))]
#[command(after_help = "\
Examples:
  widelane inspect model.gguf
  widelane inspect qwen3:4b -c 32768 --kv q8")]
pub struct Args {
    #[command(flatten)]
    named: ModelArgument,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::String(text) => json!(text),
        Value::Array(list) if list.len() <= LONGEST_LIST => list.iter().map(|item| to_json(&item)).collect(),
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| json!(other.to_string())),
    }
}

pub fn main(args: Args) -> Outcome {
    let file = Gguf::open(&args.model.with(&args.named).path()?)?;
    let mut by_type = BTreeMap::new();
    for tensor in file.tensors() {
        let (count, bytes) = by_type.entry(tensor.ty()).or_insert((0, 0));
        (*count, *bytes) = (*count + 1, *bytes + tensor.bytes().len());
    }
    let mut types: Vec<_> = by_type.into_iter().map(|(ty, (count, bytes))| (ty.to_string(), count, bytes)).collect();
    types.sort_by_key(|&(_, _, bytes)| std::cmp::Reverse(bytes));
    let share = |bytes: usize| bytes as f64 / types.iter().map(|kind| kind.2).sum::<usize>().max(1) as f64;
    let need = MemoryNeed::of(&file, &args.model.options());
    let (verdict, abilities) = (verdict::on_running(&file, &args.model.options(), &need), verdict::abilities(&file));

    if args.json {
        let metadata: serde_json::Map<_, _> =
            file.metadata().iter().map(|(key, value)| (key.to_owned(), to_json(value))).collect();
        let types = types
            .iter()
            .map(|(ty, count, bytes)| json!({"type": ty, "tensors": count, "bytes": bytes, "share": share(*bytes)}));
        return print_json(&json!({
            "path": file.path().to_string_lossy(),
            "file_bytes": file.file_bytes(),
            "metadata": metadata,
            "types": types.collect::<Vec<_>>(),
            "memory": need.as_ref().ok(),
            "cannot_run": need.as_ref().err().map(ToString::to_string),
            "verdict": verdict,
            "abilities": serde_json::Map::from_iter(abilities.iter().map(|ability| (ability.name.into(), json!(ability)))),
        }));
    }

    let cell = |text: String| match text.char_indices().nth(LONGEST_CELL) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    };
    print(&format!("verdict: {verdict}\n"))?;
    if let Ok(need) = need {
        abilities.iter().try_for_each(|ability| print(&format!("{ability}\n")))?;
        let [weights, working, state, total] = [need.weights, need.working, need.state, need.total()].map(megabytes);
        let context = need.context;
        print(&format!(
            "memory: {total}: weights {weights}, buffers {working}, and {state} as a context of {context} fills\n"
        ))?;
    }
    print(&format!("\n{}, {}\n\n", file.path().display(), megabytes(file.file_bytes())))?;
    let entries = file
        .metadata()
        .iter()
        .map(|(key, value)| [key.escape_debug().to_string(), to_json(value).to_string()].map(cell));
    print_table(["key", "value"], entries)?;
    print("\n")?;
    let rows = types.iter().map(|(ty, count, bytes)| {
        [ty.clone(), count.to_string(), megabytes(*bytes as u64), format!("{:.1}%", 100.0 * share(*bytes))]
    });
    print_table(["type", "tensors", "size", "share"], rows)
}
