//! What every request shares: the model, the budget, the queue and the limits.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::ServerOptions;
use super::connections::most_connections;
use super::metrics::Metrics;
use super::openai::UnknownFields;
use super::origins::Origins;
use super::stopping::Switch;
use super::worker::Job;
use crate::generate::{Budget, Preparer, RequestLimits};
use crate::{Error, Model, Result};

/// Connections that requests in the queue cannot fill, so that `/health` and refusals get through.
const SPARE_CONNECTIONS: usize = 16;

pub struct Service {
    pub served: Arc<Served>,
    pub options: ServerOptions,
    pub budget: Budget,
    pub origins: Origins,
    pub metrics: Arc<Metrics>,
    pub unknown_fields: Arc<UnknownFields>,
    /// A permit for each request that may be answered or waiting.
    pub places: Arc<Semaphore>,
    pub most_connections: usize,
    /// The worker ends when this is dropped.
    pub jobs: mpsc::Sender<Job>,
    pub switch: Switch,
}

impl Service {
    pub fn new(
        model: Arc<Model>,
        draft: Option<&Model>,
        options: ServerOptions,
        jobs: mpsc::Sender<Job>,
        switch: Switch,
    ) -> Result<Self> {
        let ServerOptions { parallel, queue, body_bytes, .. } = options;
        let places = parallel.saturating_add(queue);
        if parallel == 0 || places > Semaphore::MAX_PERMITS {
            return Err(Error::BadInput(format!("cannot serve {parallel} and queue {queue} requests")));
        }
        let origins = Origins::new(&options.allowed_origins)?;
        // The tokenizer is built first, since the budget is what is free beside it.
        model.tokenizer()?;
        let budget = Budget::new(&model, draft, &RequestLimits { parallel, places, body_bytes })?;
        let most_connections = most_connections(budget.connections, places.saturating_add(SPARE_CONNECTIONS));
        let most_places = most_connections - SPARE_CONNECTIONS.min(most_connections / 2);
        if places > most_places {
            tracing::warn!("only {most_places} requests can be open at once, not {places}; raise `ulimit -n`");
        }
        Ok(Self {
            served: Arc::new(Served::new(model, &options, budget.context)?),
            options,
            budget,
            origins,
            metrics: Arc::default(),
            unknown_fields: Arc::default(),
            places: Arc::new(Semaphore::new(places.min(most_places))),
            most_connections,
            jobs,
            switch,
        })
    }

    /// Logs what is served, and with what limits. Scripts wait for the last line.
    pub fn announce(&self, address: SocketAddr) {
        let (Served { name, model, preparer, .. }, budget) = (&*self.served, &self.budget);
        let (path, context, parallel) = (model.file().path().display(), budget.context, self.options.parallel);
        let queue = self.places.available_permits().saturating_sub(parallel);
        tracing::info!(
            "serving {name} ({path}) with a context of {context} tokens, {parallel} answers at once and {queue} waiting"
        );
        let megabytes = |bytes: u64| bytes.div_ceil(1_000_000);
        let one_context = megabytes(model.state_bytes(context));
        match budget.total {
            Some(total) => tracing::info!(
                "memory beside the model: {} MB for contexts and the prompt cache ({one_context} MB for a full \
                 context), and {} MB for requests and replies",
                megabytes(budget.contexts),
                megabytes(total - budget.contexts)
            ),
            None => {
                tracing::warn!("the free memory is unknown, and a full context takes {one_context} MB; set --memory")
            }
        }
        if context < model.context() {
            tracing::warn!("the context is less than {} to leave memory for requests; set --context", model.context());
        }
        if let Some(why) = preparer.template_problem() {
            tracing::warn!("only /v1/completions will work: {why}");
        }
        if !address.ip().is_loopback() && self.options.api_key.is_none() {
            tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
        }
        tracing::info!("listening on http://{address}");
    }
}

/// A model, as requests meet it.
pub struct Served {
    pub model: Arc<Model>,
    pub name: String,
    pub preparer: Preparer,
    /// No text of more bytes than this fits in the context.
    pub longest_prompt_bytes: u64,
    started: u64,
}

impl Served {
    fn new(model: Arc<Model>, options: &ServerOptions, context: usize) -> Result<Self> {
        let file_name = || model.file().path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut preparer = Preparer::new(&model, options.chat_template.clone());
        preparer.context = context;
        let tokenizer = model.tokenizer()?;
        let longest_token = (0..tokenizer.len() as u32).map(|id| tokenizer.token_bytes(id).len()).max().unwrap_or(1);
        Ok(Self {
            name: options.name.clone().unwrap_or_else(file_name),
            preparer,
            longest_prompt_bytes: context as u64 * longest_token as u64,
            started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
            model,
        })
    }

    pub fn description(&self) -> Value {
        let (id, context) = (&self.name, self.preparer.context);
        json!({ "id": id, "object": "model", "created": self.started, "owned_by": "widelane", "max_model_len": context })
    }
}
