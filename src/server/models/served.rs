//! A loaded model as requests meet it, and the thread that runs it.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{Builder, Scope, ScopedJoinHandle};

use serde_json::{Value, json};

use crate::generate::{Budget, Contexts, Drawers, Preparer};
use crate::model::embedder::Purpose;
use crate::report::Phase;
use crate::server::error::{ApiError, ApiResult};
use crate::server::metrics::Metrics;
use crate::server::worker::{Job, Order, Worker};
use crate::server::{ServerOptions, failed};
use crate::{Model, Result};

/// What every model's thread is started with.
#[derive(Clone)]
pub struct Setup {
    pub options: ServerOptions,
    pub metrics: Arc<Metrics>,
    /// How many threads may draw under grammars.
    pub helpers: usize,
    /// What each client may leave unread, whatever the others do.
    pub assured_unsent_bytes: u64,
}

impl Setup {
    pub fn new(options: &ServerOptions, budget: &Budget) -> Self {
        Self {
            options: options.clone(),
            metrics: Arc::default(),
            helpers: budget.helpers,
            assured_unsent_bytes: budget.replies.capacity() / 16 / options.parallel as u64,
        }
    }
}

pub struct Served {
    pub name: String,
    pub model: Arc<Model>,
    pub preparer: Preparer,
    /// No text of more bytes than this fits in the context.
    pub longest_prompt_bytes: u64,
    /// Held for each pass of embeddings, so that their sequences take the memory of one context at most.
    pub embedding_turn: Arc<tokio::sync::Mutex<()>>,
    orders: mpsc::Sender<Order>,
    /// Found by a trial when they are first asked for.
    kernels: Mutex<Option<Value>>,
}

impl Served {
    /// Starts the model's thread, which runs until [`finish`](Self::finish) and drops `while_running` as it ends.
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        name: String,
        (model, draft): (Arc<Model>, Option<&'scope Model>),
        contexts: Contexts,
        setup: &Setup,
        while_running: impl Send + 'scope,
    ) -> Result<(Self, ScopedJoinHandle<'scope, ()>)> {
        let mut preparer = Preparer::new(&model, setup.options.chat_template.clone());
        preparer.context = contexts.longest;
        let tokenizer = model.tokenizer()?;
        let longest_token = (0..tokenizer.len() as u32).map(|id| tokenizer.token_bytes(id).len()).max().unwrap_or(1);
        let longest_prompt_bytes = contexts.longest as u64 * longest_token as u64;

        let ((orders, arrivals), (started, outcome)) = (mpsc::channel(), mpsc::channel());
        let (its_model, setup) = (Arc::clone(&model), setup.clone());
        let run = move || {
            let _while_running = while_running;
            std::thread::scope(|scope| {
                let worker = Worker::new(&its_model, draft, contexts.bytes, &setup);
                match worker.and_then(|worker| Ok((worker, Drawers::start(scope, &its_model, setup.helpers)?))) {
                    Ok((worker, drawers)) => {
                        let _ = started.send(Ok(()));
                        worker.run(&arrivals, &drawers);
                    }
                    Err(error) => drop(started.send(Err(error))),
                }
            });
        };
        let thread = Builder::new().name("widelane-model".into()).spawn_scoped(scope, run).map_err(failed)?;
        outcome.recv().map_err(|_| failed(io::Error::other("the thread that runs the model failed")))??;
        Ok((
            Self {
                name,
                model,
                preparer,
                longest_prompt_bytes,
                embedding_turn: Arc::default(),
                orders,
                kernels: Mutex::default(),
            },
            thread,
        ))
    }

    pub fn queue(&self, job: Job) -> ApiResult<()> {
        self.orders.send(Order::Answer(Box::new(job))).map_err(|_| ApiError::stopping())
    }

    /// Changes the memory for its sequences, and returns once it holds no more than that.
    pub(super) fn set_room(&self, bytes: u64) {
        let (done, is_done) = mpsc::channel();
        let _ = self.orders.send(Order::SetRoom { bytes, done });
        let _ = is_done.recv();
    }

    /// Lets its thread end, once the answers that it has are written.
    pub(super) fn finish(&self) {
        let _ = self.orders.send(Order::Finish);
    }

    /// The names of the kernels that ran its matrices in each phase, as they gave them.
    pub fn kernels(&self) -> ApiResult<Value> {
        let mut known = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) = &*known {
            return Ok(kernels.clone());
        }
        let report = self.model.dispatch_report()?;
        let [prefill, decode] = [Phase::Prefill, Phase::Decode].map(|phase| {
            let ran = report.tensors.iter().filter(|row| row.phase == phase && row.calls > 0);
            ran.map(|row| &row.kernel).collect::<BTreeSet<_>>()
        });
        let kernels = json!({ "model": self.name, "threads": report.threads, "prefill": prefill, "decode": decode });
        Ok(known.insert(kernels).clone())
    }

    pub fn warn_if_it_cannot_chat(&self) {
        if let (Ok(None), Err(why)) = (Purpose::of(self.model.file()), self.preparer.template()) {
            tracing::warn!("only raw prompts, as at /v1/completions, will work with {}: {why}", self.name);
        }
    }
}
