//! What every request shares: the models, the budget, the queue and the limits.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{Scope, ScopedJoinHandle};

use tokio::sync::Semaphore;

use super::connections::most_connections;
use super::fields::UnknownFields;
use super::metrics::Metrics;
use super::models::{Models, Served, Setup, Shelf, default_name};
use super::origins::Origins;
use super::responses::Store;
use super::stopping::Switch;
use super::{OnDemandOptions, ServerOptions};
use crate::generate::{Budget, Contexts, RequestLimits};
use crate::{Error, Model, Result};

/// Connections that requests in the queue cannot fill, so that `/health` and refusals get through.
const SPARE_CONNECTIONS: usize = 16;

/// Where a server's models come from.
pub enum Source<'a> {
    One { model: Arc<Model>, draft: Option<&'a Model> },
    OnDemand(&'a OnDemandOptions),
}

pub struct Service {
    /// Their threads end when this is dropped.
    pub models: Models,
    pub options: ServerOptions,
    pub budget: Budget,
    pub origins: Origins,
    pub metrics: Arc<Metrics>,
    pub unknown_fields: Arc<UnknownFields>,
    pub store: Arc<Store>,
    /// A permit for each request that may be answered or waiting.
    pub places: Arc<Semaphore>,
    pub most_connections: usize,
    pub switch: Switch,
}

impl Service {
    /// Also starts the thread that runs the one model or keeps the many, which drops `while_running` as it ends.
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        source: Source<'scope>,
        options: ServerOptions,
        switch: Switch,
        while_running: impl Send + 'scope,
    ) -> Result<(Self, ScopedJoinHandle<'scope, ()>)> {
        let ServerOptions { parallel, queue, body_bytes, .. } = options;
        let places = parallel.saturating_add(queue);
        if parallel == 0 || places > Semaphore::MAX_PERMITS {
            return Err(Error::BadInput(format!("cannot serve {parallel} and queue {queue} requests")));
        }
        let (origins, limits) =
            (Origins::new(&options.allowed_origins)?, RequestLimits { parallel, places, body_bytes });
        let (models, budget, setup, thread) = match source {
            Source::One { model, draft } => {
                // The tokenizer is built first, since the budget is what is free beside it.
                model.tokenizer()?;
                let (budget, contexts) = Budget::beside(&model, draft, &limits)?;
                let setup = Setup::new(&options, &budget);
                let name = options.name.clone().unwrap_or_else(|| default_name(model.file().path()));
                let (served, thread) = Served::start(scope, name, (model, draft), contexts, &setup, while_running)?;
                announce_one(&served, &budget, contexts);
                (Models::One(Arc::new(served)), budget, setup, thread)
            }
            Source::OnDemand(on_demand) => {
                if options.name.is_some() || options.chat_template.is_some() {
                    return Err(Error::BadInput("a name or a chat template is for a server of one model".to_owned()));
                }
                let memory = on_demand.load.memory_limit.into_iter().chain(crate::os::free_memory()).min();
                let (budget, room) = Budget::before_models(memory, &limits);
                let setup = Setup::new(&options, &budget);
                let (shelf, thread) = Shelf::open(scope, on_demand, room, &setup, while_running)?;
                announce_many(&budget, room);
                (Models::OnDemand(shelf), budget, setup, thread)
            }
        };
        let most_connections = most_connections(budget.connections, places.saturating_add(SPARE_CONNECTIONS));
        let most_places = most_connections - SPARE_CONNECTIONS.min(most_connections / 2);
        if places > most_places {
            tracing::warn!("only {most_places} requests can be open at once, not {places}; raise `ulimit -n`");
        }
        let service = Self {
            models,
            options,
            store: Arc::new(Store::within(&budget.replies)),
            budget,
            origins,
            metrics: setup.metrics,
            unknown_fields: Arc::default(),
            places: Arc::new(Semaphore::new(places.min(most_places))),
            most_connections,
            switch,
        };
        Ok((service, thread))
    }

    /// Scripts wait for the last line.
    pub fn announce(&self, address: SocketAddr) {
        let parallel = self.options.parallel;
        let queue = self.places.available_permits().saturating_sub(parallel);
        tracing::info!("writing {parallel} answers at once, with {queue} more waiting");
        if !address.ip().is_loopback() && self.options.api_key.is_none() {
            tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
        }
        tracing::info!("listening on http://{address}");
    }
}

fn megabytes(bytes: u64) -> u64 {
    bytes.div_ceil(1_000_000)
}

fn announce_one(served: &Served, budget: &Budget, contexts: Contexts) {
    let (Served { name, model, .. }, context) = (served, contexts.longest);
    tracing::info!("serving {name} ({}) with a context of {context} tokens", model.file().path().display());
    let one_context = megabytes(model.state_bytes(context));
    match budget.total {
        Some(requests) => tracing::info!(
            "memory beside the model: {} MB for contexts and the prompt cache ({one_context} MB for a full context), and \
             {} MB for requests and replies",
            megabytes(contexts.bytes),
            megabytes(requests)
        ),
        None => tracing::warn!("the free memory is unknown, and a full context takes {one_context} MB; set --memory"),
    }
    if context < model.context() {
        tracing::warn!("the context is less than {} to leave memory for requests; set --context", model.context());
    }
    served.warn_if_it_cannot_chat();
}

fn announce_many(budget: &Budget, room: u64) {
    tracing::info!("serving every cached model by name, each loaded when it is first asked for");
    match budget.total {
        Some(requests) => tracing::info!(
            "memory: {} MB for models and their contexts, and {} MB for requests and replies",
            megabytes(room),
            megabytes(requests)
        ),
        None => tracing::warn!("the free memory is unknown, so no model will be unloaded to make room; set --memory"),
    }
}
