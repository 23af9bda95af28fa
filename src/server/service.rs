//! The model and the queue that every request shares.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::SystemTime;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::ServerOptions;
use super::metrics::Metrics;
use super::worker::Job;
use crate::generate::Grammars;
use crate::text::ChatTemplate;
use crate::{Model, Result};

pub struct Service {
    pub model: Arc<Model>,
    pub name: String,
    /// Or why there is none, in which case only plain completions work.
    pub template: Result<ChatTemplate, String>,
    pub options: ServerOptions,
    pub metrics: Arc<Metrics>,
    grammars: OnceLock<Grammars>,
    pub places: Arc<Semaphore>,
    pub jobs: mpsc::Sender<Job>,
    started: u64,
}

impl Service {
    pub fn new(model: Arc<Model>, options: &ServerOptions, jobs: mpsc::Sender<Job>) -> Result<Self> {
        model.tokenizer()?;
        let file_name = || model.file().path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let template = model.chat_template().map_err(|error| error.to_string());
        Ok(Self {
            name: options.name.clone().unwrap_or_else(file_name),
            template: template.inspect_err(|why| tracing::warn!("only /v1/completions will work: {why}")),
            model,
            options: options.clone(),
            metrics: Arc::default(),
            grammars: OnceLock::new(),
            places: Arc::new(Semaphore::new(options.parallel + options.queue)),
            jobs,
            started: unix_time(),
        })
    }

    /// Built for the first request that has a schema.
    pub fn grammars(&self) -> Result<&Grammars> {
        if let Some(grammars) = self.grammars.get() {
            return Ok(grammars);
        }
        Grammars::new(self.model.tokenizer()?).map(|grammars| self.grammars.get_or_init(|| grammars))
    }

    pub fn description(&self) -> Value {
        let (id, context) = (&self.name, self.model.context());
        json!({ "id": id, "object": "model", "created": self.started, "owned_by": "widelane", "max_model_len": context })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
