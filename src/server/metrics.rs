//! Counts of what the server has done, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::worker::Ending;
use crate::FinishReason;

const BUCKET_SECONDS: [f64; 11] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

impl Metrics {
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct Counts {
    pub responses: BTreeMap<u16, usize>,
    pub cancelled: usize,
    pub request_bytes: usize,
    pub models: usize,
    /// The sum over the models.
    load: Load,
    pub connections: usize,
    pub displaced: usize,
    failed: usize,
    prompt: usize,
    cached: usize,
    written: usize,
    drafted: usize,
    accepted: usize,
    first_token: Histogram,
    whole: Histogram,
}

/// What one model's thread is doing.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub active: usize,
    pub waiting: usize,
    pub cache_bytes: usize,
    /// Since the model was loaded.
    pub set_aside: usize,
}

impl Counts {
    /// Takes a model's load in place of the one that it reported `before`.
    pub fn replace_load(&mut self, before: Load, now: Load) {
        let sum = &mut self.load;
        sum.active = sum.active + now.active - before.active;
        sum.waiting = sum.waiting + now.waiting - before.waiting;
        sum.cache_bytes = sum.cache_bytes + now.cache_bytes - before.cache_bytes;
        sum.set_aside += now.set_aside - before.set_aside;
    }

    /// `first` is the wait for them, if they are an answer's first.
    pub fn add_tokens(&mut self, count: usize, first: Option<Duration>) {
        self.written += count;
        first.into_iter().for_each(|wait| self.first_token.add(wait));
    }

    pub fn add_answer(&mut self, ending: &Ending, prompt_tokens: usize, time: Duration) {
        match ending.reason {
            Ok(FinishReason::Cancelled) => self.cancelled += 1,
            Ok(_) => self.whole.add(time),
            Err(_) => self.failed += 1,
        }
        self.prompt += prompt_tokens;
        self.cached += ending.work.cached;
        self.drafted += ending.work.drafted;
        self.accepted += ending.work.accepted;
    }
}

fn describe(out: &mut Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(out, "# HELP widelane_{name} {help}\n# TYPE widelane_{name} {kind}")
}

impl Display for Counts {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        describe(out, "responses_total", "counter", "Responses, by HTTP status.")?;
        for (status, count) in &self.responses {
            writeln!(out, "widelane_responses_total{{status=\"{status}\"}} {count}")?;
        }
        for (name, value, help) in [
            ("requests_active", self.load.active, "Requests being answered."),
            ("requests_waiting", self.load.waiting, "Requests waiting for their turn, or for memory."),
            ("requests_cancelled_total", self.cancelled, "Requests whose client left."),
            ("requests_failed_total", self.failed, "Answers that ended in an error."),
            ("requests_set_aside_total", self.load.set_aside, "Times that an answer gave its memory to older ones."),
            ("models_loaded", self.models, "Models in memory."),
            ("connections", self.connections, "Open connections."),
            ("connections_displaced_total", self.displaced, "Idle connections closed to make room for others."),
            ("prompt_tokens_total", self.prompt, "Tokens in the prompts of requests that have ended."),
            ("cached_tokens_total", self.cached, "Those that did not have to be read."),
            ("completion_tokens_total", self.written, "Tokens written."),
            ("drafted_tokens_total", self.drafted, "Tokens guessed ahead."),
            ("accepted_tokens_total", self.accepted, "Guesses that were right."),
            ("cache_bytes", self.load.cache_bytes, "Memory held by the prompt cache."),
            ("request_bytes", self.request_bytes, "Memory lent to bodies, their preparation and unsent replies."),
        ] {
            describe(out, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(out, "widelane_{name} {value}")?;
        }
        self.first_token.write(out, "first_token_seconds", "From a request's arrival to its first token.")?;
        self.whole.write(out, "request_seconds", "From a request's arrival to its last token.")
    }
}

#[derive(Default)]
struct Histogram {
    at_most: [usize; BUCKET_SECONDS.len()],
    count: usize,
    sum: f64,
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.at_most.iter_mut().zip(BUCKET_SECONDS).for_each(|(count, bound)| *count += usize::from(seconds <= bound));
        self.count += 1;
        self.sum += seconds;
    }

    fn write(&self, out: &mut Formatter<'_>, name: &str, help: &str) -> fmt::Result {
        describe(out, name, "histogram", help)?;
        for (bound, count) in BUCKET_SECONDS.iter().zip(self.at_most) {
            writeln!(out, "widelane_{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        let Self { count, sum, .. } = self;
        writeln!(out, "widelane_{name}_bucket{{le=\"+Inf\"}} {count}")?;
        writeln!(out, "widelane_{name}_sum {sum}\nwidelane_{name}_count {count}")
    }
}
