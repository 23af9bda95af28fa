//! The thread that runs a model: it admits requests between passes, and drops those whose clients have gone.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;

use super::intake::Place;
use super::metrics::{Load, Metrics};
use super::models::{InUse, Setup};
use super::reply::Times;
use crate::generate::{Drawers, Generator, Lease, Piece, Scheduler, Stream, Work, catching_panics};
use crate::{Error, FinishReason, Model, Result};

/// The most tokens of prompts in a pass, unless each pass sends weights to a device. Arrivals and
/// departures are noticed between passes.
const LONGEST_CHUNK: usize = 256;
/// The longest wait for tokens that are drawn under a grammar. A stream that is later misses passes until it is back.
const LONGEST_WAIT_FOR_DRAWS: Duration = Duration::from_millis(10);

pub enum Order {
    Answer(Box<Job>),
    /// Changes the memory for sequences. `done` is dropped once no more than that is held.
    SetRoom {
        bytes: u64,
        done: Sender<()>,
    },
    /// Ends the thread once it has no answer left to write.
    Finish,
}

pub struct Job {
    pub generator: Generator,
    pub client: Client,
}

pub struct Client {
    /// Which of its request's answers this is.
    pub choice: usize,
    /// It never fills, so a slow reader holds up nobody. `unsent` bounds what is in it.
    pub deliveries: UnboundedSender<(usize, Delivery)>,
    pub arrived: Instant,
    /// What all the request's choices hold, until the last has ended.
    pub held: Arc<(Place, InUse)>,
    pub unsent: Arc<Lease>,
    /// What each token adds to `unsent`.
    pub token_bytes: u64,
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
    pub stop_string: Option<String>,
    pub times: Times,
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
    is_finishing: bool,
    /// What the metrics count for this model.
    reported: Load,
}

impl<'m> Worker<'m> {
    pub fn new(model: &'m Model, draft: Option<&'m Model>, room: u64, setup: &Setup) -> Result<Self> {
        let mut scheduler = Scheduler::new(model, draft, &setup.options.engine)?;
        if !model.streams_weights() {
            scheduler.chunk = scheduler.chunk.min(LONGEST_CHUNK);
        }
        scheduler.room = room;
        scheduler.leaves_grammars_undrawn = true;
        setup.metrics.lock().models += 1;
        Ok(Self {
            model,
            scheduler,
            metrics: Arc::clone(&setup.metrics),
            parallel: setup.options.parallel,
            assured_unsent_bytes: setup.assured_unsent_bytes,
            queue: VecDeque::new(),
            slots: BTreeMap::new(),
            admitted: 0,
            is_finishing: false,
            reported: Load::default(),
        })
    }

    /// Returns when it has been told to finish, or no more orders can arrive, and no job is left.
    pub fn run(mut self, orders: &Receiver<Order>, drawers: &Drawers) {
        loop {
            if self.slots.is_empty() && self.queue.is_empty() {
                let Some(order) = (!self.is_finishing).then(|| orders.recv().ok()).flatten() else { return };
                self.obey(order);
            }
            orders.try_iter().for_each(|order| self.obey(order));
            self.admit();
            self.step();
            self.draw_under_grammars(drawers);
            self.deliver();
            self.retire();
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Answer(job) => self.queue.push_back(*job),
            Order::SetRoom { bytes, done } => {
                let (scheduler, mut streams) = self.streams_at_hand();
                scheduler.set_room(bytes, &mut streams);
                drop(done);
            }
            Order::Finish => self.is_finishing = true,
        }
    }

    fn admit(&mut self) {
        let before = self.queue.len();
        self.queue.retain(|job| !job.client.deliveries.is_closed());
        self.metrics.lock().cancelled += before - self.queue.len();
        while self.slots.len() < self.parallel
            && let Some(Job { generator, client }) = self.next_job()
        {
            let stream = Some(Box::new(Stream::new(self.model, generator, self.model.sequence())));
            let slot = Slot { client, stream, claim: 0, draws_slowly: false, handed_over: Instant::now() };
            self.slots.insert(self.admitted, slot);
            self.admitted += 1;
        }
        self.report_load();
    }

    /// The oldest of those whose requests have the fewest slots, so that a list of prompts holds up no other request.
    fn next_job(&mut self) -> Option<Job> {
        let slots_of =
            |job: &Job| self.slots.values().filter(|slot| Arc::ptr_eq(&slot.client.held, &job.client.held)).count();
        let next = (0..self.queue.len()).min_by_key(|&index| slots_of(&self.queue[index]))?;
        self.queue.remove(next)
    }

    /// The scheduler, and the streams that are not with the drawers.
    fn streams_at_hand(&mut self) -> (&mut Scheduler<'m>, Vec<&mut Stream>) {
        let away = self.slots.values().filter(|slot| slot.stream.is_none());
        self.scheduler.claimed_elsewhere = away.map(|slot| slot.claim).sum();
        (&mut self.scheduler, self.slots.values_mut().filter_map(|slot| slot.stream.as_deref_mut()).collect())
    }

    fn step(&mut self) {
        let (scheduler, mut streams) = self.streams_at_hand();
        if !streams.is_empty() {
            scheduler.step(&mut streams);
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
            let are_first = tokens > 0 && tokens == generator.written();
            self.metrics.lock().add_tokens(tokens, are_first.then(|| client.arrived.elapsed()));
            let scored = pieces.iter().filter(|piece| piece.scores_prompt()).count();
            let bytes = (tokens + scored) as u64 * client.token_bytes;
            if bytes == 0 || client.unsent.try_grow(bytes, self.assured_unsent_bytes) {
                let _ = client.deliveries.send((client.choice, Delivery::Pieces { pieces, bytes }));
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
            let (stop_string, taken) = (stream.generator.stop_string().map(str::to_owned), stream.made.elapsed());
            let reading = stream.work.prefill_time.unwrap_or(taken);
            let times = Times { waiting: stream.made - client.arrived, reading, writing: taken - reading };
            let ending = Ending { reason, stop_string, times, work: stream.work };
            self.report_load();
            self.metrics.lock().add_answer(&ending, stream.generator.prompt().len(), client.arrived.elapsed());
            // The place is free before the client hears, so its next request cannot be refused for want of it.
            drop((stream, client.held));
            let _ = client.deliveries.send((client.choice, Delivery::End(ending)));
        }
    }

    fn report_load(&mut self) {
        let streams = self.slots.values().filter_map(|slot| slot.stream.as_ref());
        let without_room = streams.filter(|stream| stream.is_waiting_for_room()).count();
        let load = Load {
            active: self.slots.len() - without_room,
            waiting: self.queue.len() + without_room,
            cache_bytes: self.scheduler.cache_bytes(),
            set_aside: self.scheduler.times_set_aside,
        };
        self.metrics.lock().replace_load(std::mem::replace(&mut self.reported, load), load);
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let mut counts = self.metrics.lock();
        counts.replace_load(self.reported, Load { set_aside: self.reported.set_aside, ..Load::default() });
        counts.models -= 1;
    }
}
