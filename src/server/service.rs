//! The model and the queue that every request shares.

use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::ServerOptions;
use super::metrics::Metrics;
use super::worker::Job;
use crate::generate::Preparer;
use crate::{Model, Result};

pub struct Service {
    pub model: Arc<Model>,
    pub name: String,
    pub preparer: Preparer,
    pub options: ServerOptions,
    pub metrics: Arc<Metrics>,
    pub places: Arc<Semaphore>,
    pub jobs: mpsc::Sender<Job>,
    started: u64,
}

impl Service {
    pub fn new(model: Arc<Model>, options: &ServerOptions, jobs: mpsc::Sender<Job>) -> Result<Self> {
        model.tokenizer()?;
        let file_name = || model.file().path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let preparer = Preparer::new(&model, None);
        if let Some(why) = preparer.template_problem() {
            tracing::warn!("only /v1/completions will work: {why}");
        }
        Ok(Self {
            name: options.name.clone().unwrap_or_else(file_name),
            preparer,
            model,
            options: options.clone(),
            metrics: Arc::default(),
            places: Arc::new(Semaphore::new(options.parallel + options.queue)),
            jobs,
            started: unix_time(),
        })
    }

    pub fn description(&self) -> Value {
        let (id, context) = (&self.name, self.model.context());
        json!({ "id": id, "object": "model", "created": self.started, "owned_by": "widelane", "max_model_len": context })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
