//! Many requests answered together, so that each pass over the weights serves them all.

use crate::generate::{EventReader, Prepared, Preparer, Scheduler, Stream};
use crate::text::ChatTemplate;
use crate::{Answer, EngineOptions, Event, FinishReason, Model, Request, Result};

/// Requests that are answered together, as a server's are. Each gets the answer that it would get alone.
///
/// Every request that has been pushed takes part in each pass, so push more as answers end rather than all at once.
pub struct Batch<'m> {
    model: &'m Model,
    scheduler: Scheduler<'m>,
    preparer: Preparer,
    /// The oldest is first.
    members: Vec<Member>,
    pushed: usize,
}

struct Member {
    number: usize,
    stream: Stream,
    reader: EventReader,
    events: Vec<Event>,
    ids: Vec<u32>,
}

impl<'m> Batch<'m> {
    /// An empty batch. `draft` is a smaller model with the same vocabulary, to speculate with.
    pub fn new(model: &'m Model, draft: Option<&'m Model>, options: &EngineOptions) -> Result<Self> {
        let (scheduler, preparer) = (Scheduler::new(model, draft, options)?, Preparer::new(model, None));
        Ok(Self { model, scheduler, preparer, members: Vec::new(), pushed: 0 })
    }

    /// Renders later requests' messages with `template`, in place of the one in the model's file.
    pub fn set_chat_template(&mut self, template: ChatTemplate) {
        self.preparer = Preparer::new(self.model, Some(template));
    }

    /// Adds a request, and returns its number. Those that are accepted are numbered from 0.
    pub fn push(&mut self, request: &Request) -> Result<usize> {
        let Prepared { generator, reader } = self.preparer.prepare(self.model, request)?;
        let (number, stream) = (self.pushed, Stream::new(self.model, generator, self.model.sequence()));
        self.members.push(Member { number, stream, reader, events: Vec::new(), ids: Vec::new() });
        self.pushed += 1;
        Ok(number)
    }

    /// Gives up a request, unless it has ended. What it has read is kept for later prompts.
    pub fn cancel(&mut self, number: usize) {
        for mut member in self.members.extract_if(.., |member| member.number == number) {
            self.scheduler.retire(&mut member.stream);
        }
    }

    /// How many answers have not ended.
    pub fn unfinished(&self) -> usize {
        self.members.len()
    }

    /// Runs one pass, and returns the answers that it ended. They and the events come with their request's number.
    /// A failure ends only the answer at fault.
    pub fn step(&mut self, mut on_event: impl FnMut(usize, &Event)) -> Vec<(usize, Result<Answer>)> {
        if !self.members.is_empty() {
            self.scheduler.step(&mut Vec::from_iter(self.members.iter_mut().map(|member| &mut member.stream)));
        }
        for member in &mut self.members {
            let pieces = std::mem::take(&mut member.stream.generator.pieces);
            member.ids.extend(pieces.iter().filter_map(|piece| piece.id));
            let events = member.reader.read(pieces);
            events.iter().for_each(|event| on_event(member.number, event));
            member.events.extend(events);
        }
        let ended = self.members.extract_if(.., |member| member.stream.has_ended());
        let finish = |mut member: Member| {
            self.scheduler.retire(&mut member.stream);
            (member.number, member.into_answer(&mut on_event))
        };
        ended.map(finish).collect()
    }
}

impl Member {
    fn into_answer(mut self, on_event: &mut impl FnMut(usize, &Event)) -> Result<Answer> {
        let (work, elapsed) = (self.stream.work, self.stream.made.elapsed());
        let reason = self.stream.generator.ending.take().unwrap_or(Ok(FinishReason::Cancelled))?;
        let last = self.reader.finish(reason, work.cached)?;
        last.iter().for_each(|event| on_event(self.number, event));

        let prefill_time = work.prefill_time.unwrap_or(elapsed);
        let mut answer = Answer {
            ids: self.ids,
            cached_tokens: work.cached,
            drafted_tokens: work.drafted,
            accepted_tokens: work.accepted,
            prefill_time,
            decode_time: elapsed - prefill_time,
            ..Answer::begun(self.stream.generator.prompt().len())
        };
        self.events.iter().chain(&last).for_each(|event| answer.add(event));
        Ok(answer)
    }
}
