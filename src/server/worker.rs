//! The thread that runs the model: it admits requests between passes, and drops those whose clients have gone.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Metrics;
use super::occupancy::Occupied;
use super::service::Service;
use crate::generate::{Drawers, Generator, Lease, Piece, Scheduler, Stream, Work, catching_panics};
use crate::{Error, FinishReason, Model, Result};

/// The most tokens of prompts in a pass, unless each pass sends weights to a device. Arrivals and
/// departures are noticed between passes.
const LONGEST_CHUNK: usize = 256;
/// The longest wait for tokens that are drawn under a grammar. A stream that is later misses passes until it is back.
const LONGEST_WAIT_FOR_DRAWS: Duration = Duration::from_millis(10);

pub struct Job {
    pub generator: Generator,
    pub client: Client,
}

pub struct Client {
    /// It never fills, so a slow reader holds up nobody. `unsent` bounds what is in it.
    pub deliveries: UnboundedSender<Delivery>,
    pub arrived: Instant,
    pub place: Place,
    pub unsent: Arc<Lease>,
    /// What each token adds to `unsent`.
    pub token_bytes: u64,
}

/// What a request holds from the arrival of its body until its answer ends.
pub struct Place {
    pub _permit: OwnedSemaphorePermit,
    pub _connection: Occupied,
    /// For what it keeps of its preparation, once that is over.
    pub memory: Option<Lease>,
}

pub enum Delivery {
    /// With what they added to [`Client::unsent`].
    Pieces {
        pieces: Vec<Piece>,
        bytes: u64,
    },
    End(Ending),
}

pub struct Ending {
    pub reason: Result<FinishReason>,
    pub written: usize,
    pub work: Work,
}

/// One of the answers that are written at once.
struct Slot {
    client: Client,
    /// `None` while it is with the drawers.
    stream: Option<Box<Stream>>,
    /// The memory that it had when it went to them.
    claim: u64,
    /// Whether its last draw took longer than the worker waits. Then the next is not waited for at all.
    draws_slowly: bool,
    handed_over: Instant,
}

pub struct Worker<'m> {
    model: &'m Model,
    scheduler: Scheduler<'m>,
    metrics: Arc<Metrics>,
    parallel: usize,
    /// What each client may leave unread, whatever the others do.
    assured_unsent_bytes: u64,
    queue: VecDeque<Job>,
    /// By order of arrival.
    slots: BTreeMap<u64, Slot>,
    admitted: u64,
}

impl<'m> Worker<'m> {
    pub fn new(model: &'m Model, draft: Option<&'m Model>, service: &Service) -> Result<Self> {
        let mut scheduler = Scheduler::new(model, draft, &service.options.engine)?;
        if !model.streams_weights() {
            scheduler.chunk = scheduler.chunk.min(LONGEST_CHUNK);
        }
        scheduler.room = service.budget.contexts;
        scheduler.leaves_grammars_undrawn = true;
        let parallel = service.options.parallel;
        Ok(Self {
            model,
            scheduler,
            metrics: Arc::clone(&service.metrics),
            parallel,
            assured_unsent_bytes: service.budget.replies.capacity() / 16 / parallel as u64,
            queue: VecDeque::new(),
            slots: BTreeMap::new(),
            admitted: 0,
        })
    }

    /// Returns when no more jobs can arrive and none is left.
    pub fn run(mut self, arrivals: &Receiver<Job>, drawers: &Drawers) {
        loop {
            if self.slots.is_empty() && self.queue.is_empty() {
                let Ok(job) = arrivals.recv() else { return };
                self.queue.push_back(job);
            }
            self.queue.extend(arrivals.try_iter());
            self.admit();
            self.step();
            self.draw_under_grammars(drawers);
            self.deliver();
            self.retire();
        }
    }

    fn admit(&mut self) {
        let before = self.queue.len();
        self.queue.retain(|job| !job.client.deliveries.is_closed());
        self.metrics.lock().cancelled += before - self.queue.len();
        while self.slots.len() < self.parallel
            && let Some(Job { generator, client }) = self.queue.pop_front()
        {
            let stream = Some(Box::new(Stream::new(self.model, generator, self.model.sequence())));
            let slot = Slot { client, stream, claim: 0, draws_slowly: false, handed_over: Instant::now() };
            self.slots.insert(self.admitted, slot);
            self.admitted += 1;
        }
        self.report_load();
    }

    fn step(&mut self) {
        let away = self.slots.values().filter(|slot| slot.stream.is_none());
        self.scheduler.claimed_elsewhere = away.map(|slot| slot.claim).sum();
        let mut streams: Vec<_> = self.slots.values_mut().filter_map(|slot| slot.stream.as_deref_mut()).collect();
        if !streams.is_empty() {
            self.scheduler.step(&mut streams);
        }
    }

    /// Hands over the streams that have logits to draw from, and takes back those that are done in time.
    fn draw_under_grammars(&mut self, drawers: &Drawers) {
        let now = Instant::now();
        for (&number, slot) in &mut self.slots {
            if let Some(stream) = slot.stream.take_if(|stream| stream.has_undrawn_logits()) {
                (slot.claim, slot.handed_over) = (self.scheduler.claim(&stream), now);
                drawers.hand_over(number, stream);
            }
        }
        let is_due = |slot: &Slot| slot.stream.is_none() && slot.handed_over == now && !slot.draws_slowly;
        loop {
            let nothing_else_to_do = !self.slots.is_empty() && self.slots.values().all(|slot| slot.stream.is_none());
            let waits = nothing_else_to_do || self.slots.values().any(is_due);
            let Some(drawn) = drawers.take_back(if waits { now + LONGEST_WAIT_FOR_DRAWS } else { now }) else { break };
            let slot = self.slots.get_mut(&drawn.number).expect("a slot stays until its stream is back");
            (slot.stream, slot.draws_slowly) = (Some(drawn.stream), drawn.took > LONGEST_WAIT_FOR_DRAWS);
        }
    }

    /// Sends each client what has been written for it.
    fn deliver(&mut self) {
        for Slot { client, stream, .. } in self.slots.values_mut() {
            let Some(generator) = stream.as_mut().map(|stream| &mut stream.generator) else { continue };
            let pieces = std::mem::take(&mut generator.pieces);
            if pieces.is_empty() {
                continue;
            }
            let tokens = pieces.iter().filter(|piece| piece.id.is_some()).count();
            self.metrics.lock().add_tokens(tokens, (tokens == generator.written()).then(|| client.arrived.elapsed()));
            let bytes = tokens as u64 * client.token_bytes;
            if bytes == 0 || client.unsent.try_grow(bytes, self.assured_unsent_bytes) {
                let _ = client.deliveries.send(Delivery::Pieces { pieces, bytes });
            } else {
                let source = io::Error::other("stream it and read it as it comes, or ask for fewer logprobs");
                generator.ending = Some(Err(Error::Io { context: "the reply has outgrown its memory".into(), source }));
            }
        }
    }

    /// Frees the slots of answers that have ended, and of clients that have gone.
    fn retire(&mut self) {
        let is_over = |_: &u64, Slot { client, stream, .. }: &mut Slot| {
            stream.as_ref().is_some_and(|stream| stream.has_ended() || client.deliveries.is_closed())
        };
        let over: Vec<_> = self.slots.extract_if(.., is_over).map(|(_, slot)| slot).collect();
        for (mut stream, client) in over.into_iter().filter_map(|slot| Some((slot.stream?, slot.client))) {
            let kept = catching_panics(|| {
                self.scheduler.retire(&mut stream);
                Ok(())
            });
            kept.unwrap_or_else(|error| tracing::warn!("cannot add to the prompt cache: {error}"));
            let reason = stream.generator.ending.take().unwrap_or(Ok(FinishReason::Cancelled));
            let ending = Ending { reason, written: stream.generator.written(), work: stream.work };
            self.report_load();
            self.metrics.lock().add_answer(&ending, stream.generator.prompt().len(), client.arrived.elapsed());
            // The place is free before the client hears, so its next request cannot be refused for want of it.
            drop((stream, client.place));
            let _ = client.deliveries.send(Delivery::End(ending));
        }
    }

    fn report_load(&self) {
        let streams = self.slots.values().filter_map(|slot| slot.stream.as_ref());
        let without_room = streams.filter(|stream| stream.is_waiting_for_room()).count();
        let mut counts = self.metrics.lock();
        (counts.active, counts.waiting) = (self.slots.len() - without_room, self.queue.len() + without_room);
        (counts.cache_bytes, counts.set_aside) = (self.scheduler.cache_bytes(), self.scheduler.times_set_aside);
    }
}
