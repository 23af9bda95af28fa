//! One conversation with a model: feeding tokens, and writing an answer.

use std::ops::ControlFlow;
use std::time::Duration;

use super::{
    EngineOptions, Event, EventReader, FinishReason, GenerateOptions, Generator, Prepared, Preparer, Request,
    Scheduler, Stream,
};
use crate::text::{ChatTemplate, Message, ToolCall};
use crate::{Logits, Model, Result, Sequence, Step};

/// A finished answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// All the text that was streamed.
    pub text: String,
    /// What a thinking model wrote before the text. [`Session::generate`] does not set it apart.
    pub reasoning: String,
    /// The tools that the model called.
    pub tool_calls: Vec<ToolCall>,
    /// The tokens drawn, without the one that ends generation.
    pub ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// How many tokens the prompt had.
    pub prompt_tokens: usize,
    /// The prompt's tokens that did not have to be read.
    pub cached_tokens: usize,
    /// The tokens that were guessed ahead.
    pub drafted_tokens: usize,
    /// The guesses that were right.
    pub accepted_tokens: usize,
    /// The time taken to read the prompt.
    pub prefill_time: Duration,
    /// The time taken after that.
    pub decode_time: Duration,
}

impl Answer {
    /// The answer as the assistant's turn, to add to the conversation.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant(&self.text);
        message.reasoning_content = Some(self.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
        message.tool_calls.clone_from(&self.tool_calls);
        message
    }

    pub(crate) fn begun(prompt_tokens: usize) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            ids: Vec::new(),
            finish_reason: FinishReason::Cancelled,
            prompt_tokens,
            cached_tokens: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        }
    }

    pub(crate) fn add(&mut self, event: &Event) {
        match event {
            Event::Text(text) => self.text += text,
            Event::Reasoning(text) => self.reasoning += text,
            Event::CallBegun { id, name } => self.tool_calls.push(ToolCall::new(id, name, "")),
            Event::Arguments(text) => {
                if let Some(call) = self.tool_calls.last_mut() {
                    call.function.arguments += text;
                }
            }
            Event::CallAbandoned => drop(self.tool_calls.pop()),
            Event::End { reason, .. } => self.finish_reason = *reason,
            Event::Markup(_) | Event::Logprobs(_) | Event::PromptLogprobs(_) | Event::Progress => {}
        }
    }
}

/// A sequence, and a cache of the earlier ones.
pub struct Session<'m> {
    model: &'m Model,
    scheduler: Scheduler<'m>,
    sequence: Sequence,
    logits: Vec<f32>,
    /// Made for the first request, since a session that is only fed tokens has no use for it.
    preparer: Option<Preparer>,
}

impl<'m> Session<'m> {
    /// An empty conversation, with the default [`EngineOptions`].
    pub fn new(model: &'m Model) -> Self {
        Self::with_scheduler(model, Scheduler::in_memory(model, &EngineOptions::default()))
    }

    /// An empty conversation. `draft` is a smaller model with the same vocabulary, to speculate with.
    pub fn with_options(model: &'m Model, draft: Option<&'m Model>, options: &EngineOptions) -> Result<Self> {
        Ok(Self::with_scheduler(model, Scheduler::new(model, draft, options)?))
    }

    fn with_scheduler(model: &'m Model, scheduler: Scheduler<'m>) -> Self {
        Self { model, scheduler, sequence: model.sequence(), logits: Vec::new(), preparer: None }
    }

    /// Renders later requests' messages with `template`, in place of the one in the model's file.
    pub fn set_chat_template(&mut self, template: ChatTemplate) {
        self.preparer = Some(Preparer::new(self.model, Some(template)));
    }

    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        self.sequence.tokens()
    }

    /// Appends tokens, and returns the wanted rows of logits.
    pub fn feed(&mut self, tokens: &[u32], wanted: Logits) -> Result<&[f32]> {
        self.model.forward(&mut [Step::new(&mut self.sequence, tokens, wanted)], &mut self.logits)?;
        Ok(&self.logits)
    }

    /// The assistant's next turn, with the model's own defaults. `messages` is the whole conversation so far.
    pub fn chat(&mut self, messages: &[Message]) -> Result<Answer> {
        self.respond(&Request::chat(messages), |_| ControlFlow::Continue(()))
    }

    /// Answers a request. What the session has already read of its prompt is not read again. `on_event` gets each event
    /// as it becomes certain, and can break off, after which it gets only [`Event::End`].
    pub fn respond(&mut self, request: &Request, on_event: impl FnMut(&Event) -> ControlFlow<()>) -> Result<Answer> {
        let preparer = self.preparer.get_or_insert_with(|| Preparer::new(self.model, None));
        let prepared = preparer.prepare(self.model, request)?;
        self.answer(prepared, on_event)
    }

    /// Answers `prompt`, which is the whole conversation so far: what the session has already read of it is not read
    /// again. `on_text` gets each piece of the answer as valid UTF-8, and can break off. It is also called with an empty
    /// piece between the passes over a long prompt.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer> {
        let generator = Generator::new(self.model, prompt.to_vec(), options)?;
        self.answer(Prepared { generator, reader: EventReader::new(prompt.len()) }, |event| match event {
            Event::Text(text) => on_text(text),
            Event::Progress => on_text(""),
            _ => ControlFlow::Continue(()),
        })
    }

    /// Calls `on_event` at least once for each token and for each pass.
    fn answer(&mut self, prepared: Prepared, mut on_event: impl FnMut(&Event) -> ControlFlow<()>) -> Result<Answer> {
        let Prepared { generator, mut reader } = prepared;
        let mut answer = Answer::begun(generator.prompt().len());
        let sequence = std::mem::replace(&mut self.sequence, self.model.sequence());
        let mut stream = Stream::new(self.model, generator, sequence);
        let ending = 'answer: loop {
            self.scheduler.step(&mut [&mut stream]);
            if stream.generator.pieces.is_empty()
                && stream.generator.ending.is_none()
                && on_event(&Event::Progress).is_break()
            {
                break Ok(FinishReason::Cancelled);
            }
            for piece in stream.generator.pieces.drain(..) {
                answer.ids.extend(piece.id);
                let events = reader.read(vec![piece]);
                events.iter().for_each(|event| answer.add(event));
                if events.iter().try_for_each(&mut on_event).is_break() {
                    break 'answer Ok(FinishReason::Cancelled);
                }
            }
            if let Some(ending) = stream.generator.ending.take() {
                break ending;
            }
        };
        let (work, elapsed) = (stream.work, stream.made.elapsed());
        self.scheduler.retire(&mut stream);
        self.sequence = stream.sequence;

        let last = reader.finish(ending?, work.cached)?;
        last.iter().for_each(|event| answer.add(event));
        // There is nothing left to break off.
        let _ = last.iter().try_for_each(on_event);
        let prefill_time = work.prefill_time.unwrap_or(elapsed);
        Ok(Answer {
            cached_tokens: work.cached,
            drafted_tokens: work.drafted,
            accepted_tokens: work.accepted,
            prefill_time,
            decode_time: elapsed - prefill_time,
            ..answer
        })
    }
}
