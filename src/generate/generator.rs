//! Turning rows of logits into one answer. It knows nothing of batches, caches or drafts, so they cannot change it.

use super::constraint::Constraint;
use super::transcript::{Transcript, plain_parser};
use super::{Event, FinishReason, Logprobs, Sampler, SamplerOptions};
use crate::text::{ReplyParser, Tokenizer};
use crate::{Error, Model, Result};

/// How an answer is drawn and when it ends. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// How each token is drawn.
    pub sampler: SamplerOptions,
    /// The most tokens in the answer; by default, as many as the context holds.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these.
    pub stops: Vec<String>,
}

/// A token and the events that it made certain. The prompt's probabilities, and what was held back until the end, come
/// with no token.
pub(crate) struct Piece {
    pub id: Option<u32>,
    pub(super) events: Vec<Event>,
    /// In the last piece, whether a limit or a stop string ended the answer before the model did.
    pub(super) cut_short: bool,
}

impl Piece {
    /// Whether it has the probabilities at a token of the prompt.
    pub fn scores_prompt(&self) -> bool {
        matches!(self.events[..], [Event::PromptLogprobs(_)])
    }
}

pub(crate) struct Generator {
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The length of `tokens` at which the answer is cut off.
    limit: usize,
    sampler: Sampler,
    transcript: Transcript,
    /// Whether penalties count the prompt's tokens as well as the answer's.
    pub(super) penalises_prompt: bool,
    pub constraint: Option<Constraint>,
    /// How many rivals to report with each token, if probabilities are wanted.
    pub top_logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    /// The position of the next token of the prompt to be scored. Nothing comes before the first, so it has no score.
    next_to_score: usize,
    /// Tokens that end the answer, besides the model's own.
    pub(super) stop_tokens: Vec<u32>,
    /// What has been written and not yet taken.
    pub pieces: Vec<Piece>,
    pub ending: Option<Result<FinishReason>>,
}

impl Generator {
    /// One whose output is all text.
    pub fn new(model: &Model, prompt: Vec<u32>, options: &GenerateOptions) -> Result<Self> {
        Self::with_parser(model.tokenizer()?, model.context(), prompt, options, plain_parser())
    }

    /// Makes every check that can be made before the model runs, so that one bad request cannot fail a batch.
    pub(super) fn with_parser(
        tokenizer: &Tokenizer,
        context: usize,
        prompt: Vec<u32>,
        options: &GenerateOptions,
        parser: ReplyParser,
    ) -> Result<Self> {
        let mut sampler = Sampler::new(options.sampler.clone())?;
        if prompt.is_empty() {
            return Err(Error::BadInput("the prompt has no tokens".to_owned()));
        }
        if prompt.len() > context {
            return Err(Error::ContextFull { needed: prompt.len(), context });
        }
        check_ids(tokenizer, "the prompt", prompt.iter().copied())?;
        check_ids(tokenizer, "logit_bias", options.sampler.logit_bias.iter().map(|&(id, _)| id))?;
        sampler.forbid(tokenizer.suppressed_tokens().iter().copied());
        Ok(Self {
            prompt_len: prompt.len(),
            limit: options.max_tokens.unwrap_or(usize::MAX).saturating_add(prompt.len()).min(context),
            tokens: prompt,
            sampler,
            transcript: Transcript::new(tokenizer, &options.stops, parser)?,
            penalises_prompt: true,
            constraint: None,
            top_logprobs: None,
            prompt_logprobs: None,
            next_to_score: 1,
            stop_tokens: Vec::new(),
            pieces: Vec::new(),
            ending: None,
        })
    }

    /// Keeps the model from ending the answer.
    pub(super) fn forbid_ends(&mut self, tokenizer: &Tokenizer) {
        self.sampler.forbid((0..tokenizer.len() as u32).filter(|&id| tokenizer.ends_generation(id)));
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub fn written(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// How many more tokens the answer may have.
    pub fn room(&self) -> usize {
        self.limit - self.tokens.len()
    }

    /// The stop string that ended the answer, if one did.
    pub fn stop_string(&self) -> Option<&str> {
        self.transcript.stop_string()
    }

    /// Whether some of the prompt's probabilities are still to come.
    pub(super) fn is_scoring(&self) -> bool {
        self.prompt_logprobs.is_some() && self.next_to_score < self.prompt_len
    }

    /// The position of the first token whose logits are needed.
    pub(super) fn first_needed(&self) -> usize {
        if self.is_scoring() { self.next_to_score - 1 } else { self.tokens.len() - 1 }
    }

    /// Takes the logits that follow the token at `position`, and reports the next token's probability if that is due.
    pub fn score(&mut self, tokenizer: &Tokenizer, position: usize, logits: &[f32]) {
        let Some(count) = self.prompt_logprobs.filter(|_| self.is_scoring() && position == self.first_needed()) else {
            return;
        };
        let logprobs = Logprobs::new(tokenizer, &logits[..tokenizer.len()], self.tokens[self.next_to_score], count);
        self.pieces.push(Piece { id: None, events: vec![Event::PromptLogprobs(logprobs)], cut_short: false });
        self.next_to_score += 1;
    }

    /// Draws a token from the logits that follow [`tokens`](Self::tokens), and returns it unless the answer has ended.
    pub fn write(&mut self, tokenizer: &Tokenizer, logits: &[f32]) -> Option<u32> {
        // A head may have more rows than the vocabulary has tokens.
        self.ending = self.draw(tokenizer, &logits[..tokenizer.len()]).transpose();
        let Some(ending) = &mut self.ending else { return self.tokens.last().copied() };
        let unfinished = !matches!(ending, Ok(FinishReason::Stop));
        let events = self.transcript.finish(unfinished);
        self.pieces.push(Piece { id: None, events, cut_short: unfinished || self.transcript.was_cut() });
        // What was held back may have had a stop string in it.
        if self.transcript.stopped() && ending.is_ok() {
            *ending = Ok(FinishReason::Stop);
        }
        None
    }

    fn draw(&mut self, tokenizer: &Tokenizer, logits: &[f32]) -> Result<Option<FinishReason>> {
        if self.room() == 0 {
            return Ok(Some(FinishReason::Length));
        }
        let allowed = match &mut self.constraint {
            Some(constraint) => constraint.mask(logits)?,
            None => logits,
        };
        let history = &self.tokens[if self.penalises_prompt { 0 } else { self.prompt_len }..];
        let id = self.sampler.sample(allowed, history)?;
        let logprobs = self.top_logprobs.map(|count| Event::Logprobs(Logprobs::new(tokenizer, logits, id, count)));
        if tokenizer.ends_generation(id) || self.stop_tokens.binary_search(&id).is_ok() {
            // Evaluations ask for one token after the prompt and drop the last score, which must not be the prompt's.
            if let Some(logprobs) = logprobs.filter(|_| self.prompt_logprobs.is_some()) {
                self.pieces.push(Piece { id: None, events: vec![logprobs], cut_short: false });
            }
            return Ok(Some(FinishReason::Stop));
        }
        self.tokens.push(id);
        let events = logprobs.into_iter().chain(self.transcript.push(tokenizer, id)).collect();
        self.pieces.push(Piece { id: Some(id), events, cut_short: false });
        let shown = if self.transcript.hides(tokenizer, id) { &[] } else { tokenizer.token_bytes(id) };
        let complete = self.constraint.as_mut().map_or(Ok(false), |constraint| constraint.advance(id, shown))?;
        if complete || self.transcript.stopped() {
            return Ok(Some(FinishReason::Stop));
        }
        Ok((self.room() == 0).then_some(FinishReason::Length))
    }
}

/// Refuses an id that is not in the vocabulary. `source` is where the user gave it.
pub(super) fn check_ids(tokenizer: &Tokenizer, source: &str, mut ids: impl Iterator<Item = u32>) -> Result<()> {
    match ids.find(|&id| id as usize >= tokenizer.len()) {
        Some(id) => {
            Err(Error::BadInput(format!("{source} names token {id}, but the model has only {}", tokenizer.len())))
        }
        None => Ok(()),
    }
}
