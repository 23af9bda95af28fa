//! The flags of every command that writes answers: caches and speculation.

use std::path::PathBuf;

use widelane::{EngineOptions, LoadOptions, Model, import};

use crate::model_flags::ModelFlags;
use crate::output::{Failure, Outcome};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Speculate {
    Off,
    Auto,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speed (none of these changes an answer)")]
pub struct EngineFlags {
    /// Guess tokens ahead and check them in one pass, for as long as that pays
    #[arg(long, value_enum, default_value = "auto")]
    speculate: Speculate,
    /// What to guess with: a smaller model of the same family, an `mtp-` file, or a Gemma 4 assistant
    #[arg(long, value_name = "MODEL")]
    draft: Option<String>,
    /// Memory for prompts that have been read; 0 keeps none [default: 2000, or a quarter of what is free]
    #[arg(long, value_name = "MB")]
    cache_memory: Option<u64>,
    /// Also keep them in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    prompt_cache: Option<PathBuf>,
    /// The most that the folder holds
    #[arg(long, value_name = "MB", default_value_t = EngineOptions::default().cache_folder_bytes / MEGABYTE)]
    cache_disk: u64,
}

const MEGABYTE: u64 = 1_000_000;

impl EngineFlags {
    pub fn options(&self) -> Outcome<EngineOptions> {
        if self.draft.is_some() && self.speculate == Speculate::Off {
            return Err(Failure::Usage("--draft has no use with --speculate off; leave one of them out".to_owned()));
        }
        let mut options = EngineOptions::default();
        options.speculate = self.speculate == Speculate::Auto;
        options.cache_bytes = self.cache_memory.map(|megabytes| megabytes.saturating_mul(MEGABYTE));
        options.cache_folder.clone_from(&self.prompt_cache);
        options.cache_folder_bytes = self.cache_disk.saturating_mul(MEGABYTE);
        Ok(options)
    }

    pub fn load_options(&self, model: &ModelFlags) -> LoadOptions {
        let mut options = model.options();
        options.drafts = self.speculate == Speculate::Auto;
        options
    }

    /// The model with any draft blocks; and any draft model, on the host and with the same threads.
    pub fn load(&self, model: &ModelFlags) -> Outcome<(Model, Option<Model>)> {
        let (path, mut options) = (model.path()?, self.load_options(model));
        let mut draft = self.draft.as_deref().map(import::resolve).transpose()?;
        if draft.as_deref().map(Model::is_draft_file).transpose()? == Some(true) {
            options.draft_file = draft.take();
        }
        let main = Model::load(path, &options)?;
        let Some(draft) = draft else { return Ok((main, None)) };
        let (mut options, like) = (LoadOptions::default(), main.options());
        (options.threads, options.isa, options.time_kernels) = (like.threads, like.isa, like.time_kernels);
        (options.context, options.kv_type) = (like.context, like.kv_type);
        "none".clone_into(&mut options.offload.plugin);
        options.drafts = false;
        Ok((main, Some(Model::load(draft, &options)?)))
    }
}
