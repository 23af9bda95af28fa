//! The flags of every command that loads a model.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use widelane::{HeadPlacement, Isa, KvType, LoadOptions, Model, import};

use crate::output::Outcome;

const HEADING: &str = "Model";

/// For a command whose only argument is the model.
#[derive(clap::Args)]
pub struct ModelArgument {
    /// The model, unless --model names one
    #[arg(value_name = "MODEL")]
    named_model: Option<String>,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct ModelFlags {
    /// A GGUF file, a safetensors folder, owner/repo[:TYPE] on the Hugging Face hub, or a name from `widelane list`
    /// [default: $WIDELANE_MODEL, or else HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M]
    #[arg(short, long)]
    pub model: Option<String>,
    /// Threads [default: chosen for each phase from the cores, the affinity mask and the cgroup]
    #[arg(short, long, value_parser = at_least_one)]
    threads: Option<usize>,
    /// The most tokens in a conversation; 0 is the default [default: what the model was trained on, as far as memory
    /// allows]
    #[arg(short, long, alias = "ctx-size")]
    context: Option<usize>,
    /// The most tokens in one forward pass; 1 is pure decode. Unless it is given, it grows where weights are streamed to a
    /// device [default: 512]
    #[arg(long, alias = "batch-size", value_parser = at_least_one)]
    batch: Option<usize>,
    /// The widest instruction set to use
    #[arg(long, default_value = "auto", value_parser = isa_or_auto())]
    isa: std::option::Option<Isa>,
    /// Take the widest kernels without timing them
    #[arg(long)]
    widest: bool,
    /// How keys and values are kept
    #[arg(long, value_enum, default_value_t)]
    kv: KvType,
    /// Plan for this much memory [default: what the system and the cgroup have free]
    #[arg(long, value_name = "MB")]
    memory: Option<u64>,
    /// The plugin that takes over layers or the head: cuda, npu or another that is installed; none; or auto, for one
    /// that gives the CPU's results, if its device is there
    #[arg(long, value_name = "NAME", default_value = "auto")]
    offload: String,
    /// The most layers to keep on the device, counted from the last [default: as many as fit]
    #[arg(long, aliases = ["n-gpu-layers", "gpu-layers"], value_name = "N|all", value_parser = count_or_all)]
    offload_layers: Option<usize>,
    /// The most of the device's memory to use [default: what is free]
    #[arg(long, value_name = "MB")]
    offload_memory: Option<u64>,
    /// Where the lm head runs
    #[arg(long, value_enum, value_name = "WHERE", default_value_t)]
    offload_head: HeadPlacement,
    /// Which of the plugin's devices to use, such as 1 for the second GPU
    #[arg(long, value_name = "NAME")]
    offload_device: Option<String>,
    /// Look for plugins here before WIDELANE_PLUGIN_DIR, the program's folder and ../lib/widelane from it
    #[arg(long, value_name = "DIR")]
    plugin_dir: Option<PathBuf>,
}

pub fn at_least_one(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| "expected a whole number, 1 or more".to_owned())
}

fn bytes(megabytes: u64) -> u64 {
    megabytes.saturating_mul(1_000_000)
}

fn count_or_all(text: &str) -> Result<usize, &'static str> {
    if text == "all" { Ok(usize::MAX) } else { text.parse().map_err(|_| "expected a whole number, or all") }
}

fn isa_or_auto() -> impl TypedValueParser<Value = Option<Isa>> {
    let names = Isa::value_variants().iter().filter_map(Isa::to_possible_value);
    PossibleValuesParser::new([PossibleValue::new("auto")].into_iter().chain(names))
        .map(|name| Isa::from_str(&name, false).ok())
}

/// For `mut_args`, on a command that has no use for the model's flags but for those in `used`. Scripts pass one set of
/// flags to every command, so the others are still accepted. `-h` leaves them out, and `--help` sets them apart.
pub fn using_only(used: &'static [&str]) -> impl Fn(clap::Arg) -> clap::Arg {
    move |flag| match flag.get_help_heading() == Some(HEADING) && !used.contains(&flag.get_id().as_str()) {
        true => flag.hide_short_help(true).help_heading("Accepted, with no effect on this command"),
        false => flag,
    }
}

fn model_from_env() -> Option<String> {
    std::env::var("WIDELANE_MODEL").ok().filter(|name| !name.is_empty())
}

pub fn default_model() -> String {
    model_from_env().unwrap_or_else(|| import::DEFAULT_MODEL.to_owned())
}

impl ModelFlags {
    pub fn with(&self, argument: &ModelArgument) -> Self {
        Self { model: self.model.clone().or_else(|| argument.named_model.clone()), ..self.clone() }
    }

    /// Whether the user has chosen a model, by a flag or by the variable.
    pub fn names_model(&self) -> bool {
        self.model.is_some() || model_from_env().is_some()
    }

    /// The context, which becomes `default` if the user has not chosen one.
    pub fn context_or(&mut self, default: usize) -> usize {
        *self.context.insert(self.options().context.unwrap_or(default))
    }

    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.threads = self.threads;
        options.context = self.context.filter(|&context| context > 0);
        options.batch = self.batch.unwrap_or(options.batch);
        options.offload.grows_batch = self.batch.is_none();
        options.isa = self.isa;
        options.time_kernels = !self.widest;
        options.kv_type = self.kv;
        options.memory_limit = self.memory.map(bytes);
        options.offload.memory_limit = self.offload_memory.map(bytes);
        options.offload.plugin.clone_from(&self.offload);
        options.offload.layers = self.offload_layers;
        options.offload.head = self.offload_head;
        options.offload.device.clone_from(&self.offload_device);
        options.offload.plugin_dir.clone_from(&self.plugin_dir);
        options
    }

    /// The GGUF file, downloaded or converted if need be.
    pub fn path(&self) -> Outcome<PathBuf> {
        Ok(import::resolve(&self.model.clone().unwrap_or_else(default_model))?)
    }

    /// For a command that writes no answers, and so guesses nothing.
    pub fn load(&self) -> Outcome<Model> {
        let mut options = self.options();
        options.drafts = false;
        Ok(Model::load(self.path()?, &options)?)
    }
}
