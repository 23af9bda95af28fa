//! A question's way to its model's thread, and its answers' way back. Nothing here depends on the dialect.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::body::TOKEN_BYTES;
use super::dialect::{Dialect, Endpoint, Question};
use super::error::{ApiError, ApiResult};
use super::intake::{Intake, off_this_thread};
use super::log::Line;
use super::reply::{Reply, Summary, Update};
use super::service::Service;
use super::stopping::{Phase, Switch};
use super::worker::{Client, Delivery, Ending, Job};
use crate::generate::{EventReader, Lease, Prepared, Preparer};
use crate::{Event, FinishReason, Model, Usage};

/// The answers to a question that has been queued. When the client leaves this is dropped, and the worker sees that
/// nobody receives.
pub struct Answer {
    pub dialect: Dialect,
    pub streams: bool,
    /// Whether the reply lets go of what it has sent. A stream of Responses ends by sending it all again.
    frees_as_it_goes: bool,
    pub reply: Box<dyn Reply>,
    /// The name of the model that answers.
    pub model: String,
    /// Covers what has been written and not yet sent.
    pub unsent: Arc<Lease>,
    switch: Switch,
    line: Line,
    deliveries: UnboundedReceiver<(usize, Delivery)>,
    /// Each until it has ended.
    choices: Vec<Option<Choice>>,
    /// Of those that have, for the log.
    usage: Usage,
}

struct Choice {
    reader: EventReader,
    /// Whether the finished answer must be checked against a schema, which can be slow.
    has_grammar: bool,
}

impl Answer {
    /// Receives a request, reads it, prepares it and queues it.
    pub async fn start(service: &Service, endpoint: Endpoint, request: axum::extract::Request) -> ApiResult<Self> {
        let store = Arc::clone(&service.store);
        let (intake, question) = Intake::read(service, request, move |fields, size| {
            let question = endpoint.parse(fields, &store)?;
            let bytes = size.beyond_one_answer(&question);
            Ok((question, bytes))
        })
        .await?;
        let (sender, deliveries) = unbounded_channel();
        let unsent = Arc::new(service.budget.replies.empty_lease());
        let (dialect, streams, line) = (intake.dialect, question.streams, intake.line.clone());
        let frees_as_it_goes = streams && dialect != Dialect::Responses;
        let answer = |reply, model, choices| Self {
            dialect,
            streams,
            frees_as_it_goes,
            reply,
            model,
            unsent: Arc::clone(&unsent),
            switch: service.switch.clone(),
            line: line.clone(),
            deliveries,
            choices,
            usage: Usage::default(),
        };
        if question.request.is_none() {
            let model = service.models.load_or_unload(intake.model.as_deref(), intake.keep_loaded).await?;
            line.set_outcome("there was no prompt to answer");
            return Ok(answer(question.reply, model, Vec::new()));
        }

        let model = intake.acquire_model(service).await?;
        let (prepared, reply, intake, model) = off_this_thread(move || {
            let mut question = question;
            let kept = intake.size.once_prepared(&question);
            let prepared = prepare(&mut question, &model.model, &model.preparer, dialect);
            let tokens: usize = prepared.iter().flatten().map(|prepared| prepared.generator.prompt().len()).sum();
            intake.place.keep_only(kept + tokens as u64 * TOKEN_BYTES);
            Ok((prepared?, question.reply, intake, model))
        })
        .await?;

        let (held, mut choices) = (Arc::new((intake.place, model)), Vec::new());
        for (choice, Prepared { generator, reader }) in prepared.into_iter().enumerate() {
            choices.push(Some(Choice { reader, has_grammar: generator.constraint.is_some() }));
            let client = Client {
                choice,
                deliveries: sender.clone(),
                arrived: intake.arrived,
                held: Arc::clone(&held),
                unsent: Arc::clone(&unsent),
                token_bytes: unsent_token_bytes(frees_as_it_goes, generator.top_logprobs),
            };
            held.1.queue(Job { generator, client })?;
        }
        Ok(answer(reply, held.1.name.clone(), choices))
    }

    pub fn has_ended(&self) -> bool {
        self.choices.iter().all(Option::is_none)
    }

    /// Waits for what the model's thread sends next. Nothing is lost if the wait is given up.
    pub async fn delivery(&mut self) -> Option<(usize, Delivery)> {
        tokio::select! {
            biased;
            () = self.switch.reaches(Phase::CuttingOff) => None,
            delivery = self.deliveries.recv() => delivery,
        }
    }

    /// Gives a delivery to the reply, and returns a stream's chunks for it. An error ends every choice.
    pub async fn take(&mut self, delivery: Option<(usize, Delivery)>) -> ApiResult<Vec<Value>> {
        let chunks = self.update_from(delivery).await.and_then(|update| self.reply.update(update));
        chunks.inspect_err(|error| self.line.set_outcome(error.reason()))
    }

    async fn update_from(&mut self, delivery: Option<(usize, Delivery)>) -> ApiResult<Update> {
        let (choice, delivery) = delivery.ok_or_else(ApiError::stopping)?;
        let mut open = self.choices[choice].take().expect("nothing follows a choice's end");
        match delivery {
            Delivery::Pieces { pieces, bytes } => {
                if self.frees_as_it_goes {
                    self.unsent.shrink(bytes);
                }
                let (events, written) = (open.reader.read(pieces), open.reader.written());
                self.choices[choice] = Some(open);
                Ok(Update { choice, events, written, summary: None })
            }
            Delivery::End(Ending { reason, stop_string, times, work }) => {
                let (reason, dialect) = (reason?, self.dialect);
                let conclude = move || conclude(open.reader, reason, work.cached, dialect);
                let summary = if open.has_grammar { off_this_thread(conclude).await } else { conclude() }?;
                self.log(&summary);
                let written = summary.usage.completion_tokens;
                let summary = Some(Summary { stop_string, times, ..summary });
                Ok(Update { choice, events: Vec::new(), written, summary })
            }
        }
    }

    fn log(&mut self, Summary { reason, usage, .. }: &Summary) {
        self.usage.prompt_tokens += usage.prompt_tokens;
        self.usage.cached_tokens += usage.cached_tokens;
        self.usage.completion_tokens += usage.completion_tokens;
        if self.has_ended() {
            let Usage { prompt_tokens: read, cached_tokens: cached, completion_tokens: written, .. } = self.usage;
            let ended = match self.choices.len() {
                1 if *reason == FinishReason::Length => "to the limit".to_owned(),
                1 => "to the end".to_owned(),
                choices => format!("in {choices} answers"),
            };
            self.line.set_outcome(format!("{read} tokens in the prompt, {cached} cached, {written} written {ended}"));
        }
    }
}

/// Takes the question's request, and prepares each choice. A prompt's copies have its seed and the numbers after it.
pub fn prepare(
    question: &mut Question,
    model: &Model,
    preparer: &Preparer,
    dialect: Dialect,
) -> ApiResult<Vec<Prepared>> {
    let count = question.choices();
    let Some(mut request) = question.request.take() else { return Ok(Vec::new()) };
    let (mut prompts, seed) = (std::mem::take(&mut question.prompts).into_iter(), request.sampling.seed);
    let prepare_choice = |choice: usize| {
        let copy = choice % question.copies;
        if copy == 0
            && let Some(prompt) = prompts.next()
        {
            request.prompt = prompt;
        }
        request.sampling.seed = seed.map(|seed| seed.wrapping_add(copy as u64));
        let prepared = preparer.prepare(model, &request).map_err(|refusal| ApiError::refused(refusal, dialect))?;
        question.reply.note_prompt(prepared.generator.prompt(), model.tokenizer()?);
        Ok(prepared)
    };
    (0..count).map(prepare_choice).collect()
}

/// Checks a finished choice against its schemas, and sums it up.
pub fn conclude(reader: EventReader, reason: FinishReason, cached: usize, dialect: Dialect) -> ApiResult<Summary> {
    match reader.finish(reason, cached).map_err(|refusal| ApiError::refused(refusal, dialect))?.pop() {
        Some(Event::End { reason, usage }) => Ok(Summary { reason, usage, ..Summary::default() }),
        _ => unreachable!("the last event is the end"),
    }
}

/// The memory of one token that has not been sent. A whole reply's probabilities are all built as JSON at once.
fn unsent_token_bytes(frees_as_it_goes: bool, top_logprobs: Option<usize>) -> u64 {
    let (token, probability) = if frees_as_it_goes { (512, 100) } else { (64, 1200) };
    token + probability * top_logprobs.map_or(0, |rivals| 1 + rivals as u64)
}
