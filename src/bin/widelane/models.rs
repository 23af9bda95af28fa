//! `widelane pull`, `list` and `rm`

use indicatif::DecimalBytes;
use serde_json::json;
use widelane::gguf::Gguf;
use widelane::import::{self, CachedModel};

use crate::model_flags::default_model;
use crate::output::{Failure, Outcome, print, print_json, print_table};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane pull HuggingFaceTB/SmolLM2-1.7B-Instruct
  widelane pull hf.co/unsloth/Qwen3-4B-GGUF:Q8_0")]
pub struct PullArgs {
    /// owner/repo[:TYPE] on the Hugging Face hub, or a safetensors folder [default: the default model]
    #[arg(value_name = "MODEL")]
    models: Vec<String>,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane list
  widelane list --json | jq -r '.[].path'")]
pub struct ListArgs {
    /// Print an array of objects with name, path, bytes and source
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane rm unsloth/qwen3-4b-gguf:Q8_0
  widelane rm smollm2-1.7b-instruct")]
pub struct RemoveArgs {
    /// A name from `widelane list`; the owner and the type can be left out if only one model fits
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,
}

/// Prints the path of each model.
pub fn pull(args: PullArgs) -> Outcome {
    let names = if args.models.is_empty() { vec![default_model()] } else { args.models };
    each(&names, |name| {
        let file = Gguf::open(&import::resolve(name)?)?;
        if let Some(model) = import::cached_models()?.iter().find(|model| model.path == file.path()) {
            tracing::info!("{} is ready: {}", model.name, DecimalBytes(model.bytes));
        }
        print(&format!("{}\n", file.path().display()))
    })
}

pub fn list(args: ListArgs) -> Outcome {
    let models = import::cached_models()?;
    let source = |model: &CachedModel| if model.belongs_to_ollama() { "ollama" } else { "widelane" };
    if args.json {
        let describe = |model: &CachedModel| json!({"name": model.name, "path": model.path.to_string_lossy(), "bytes": model.bytes, "source": source(model)});
        return print_json(&Vec::from_iter(models.iter().map(describe)));
    }
    if models.is_empty() {
        tracing::info!("no model is cached; `widelane pull` fetches the default, {}", default_model());
        return Ok(());
    }
    let row = |model: &CachedModel| [model.name.clone(), DecimalBytes(model.bytes).to_string(), source(model).into()];
    print_table(["name", "size", "source"], models.iter().map(row))
}

pub fn remove(args: RemoveArgs) -> Outcome {
    each(&args.models, |name| {
        let model = import::remove_cached(name)?;
        tracing::info!("removed {}: {}", model.name, DecimalBytes(model.bytes));
        Ok(())
    })
}

/// A name that fails does not hold back the others.
fn each(names: &[String], work: impl Fn(&str) -> Outcome) -> Outcome {
    let mut failures: Vec<Failure> = names.iter().filter_map(|name| work(name).err()).collect();
    let last = failures.pop();
    failures.iter().for_each(Failure::log);
    last.map_or(Ok(()), Err)
}
