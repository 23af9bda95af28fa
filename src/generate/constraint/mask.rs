//! Applying a grammar to each token of an answer.
//!
//! A mask leaves a model that wanted something else with whatever remains, however unlikely. Two such choices would be
//! ruinous: opening reasoning that it never meant to close, and making one more call for ever. So both are open to a
//! model only while its likeliest token is allowed.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::{CallSchemas, unusable};
use crate::Result;
use crate::text::{Parsed, ReplyParser, TextStream};

pub(super) struct Setup {
    /// The grammar of an answer with no reasoning, while the output may still be one.
    pub direct: Option<Matcher>,
    /// The grammar of reasoning and then an answer, likewise.
    pub reasoned: Option<Matcher>,
    /// A copy of the answer's parser.
    pub parser: ReplyParser,
    pub schemas: CallSchemas,
    pub allows_prose: bool,
    /// Other forms' markers. The grammar takes them for text, but this answer would not show them.
    pub hidden: Vec<u32>,
    pub ends: Arc<[u32]>,
}

pub(crate) struct Constraint {
    setup: Setup,
    text: TextStream,
    /// How many calls the parser has given out.
    calls: usize,
    masked: Vec<f32>,
}

impl Constraint {
    pub(super) fn new(setup: Setup) -> Self {
        Self { setup, text: TextStream::new(Vec::new()), calls: 0, masked: Vec::new() }
    }

    pub fn call_schemas(&self) -> CallSchemas {
        self.setup.schemas.clone()
    }

    /// `logits`, with negative infinity for each token that would break the grammar.
    pub fn mask<'a>(&'a mut self, logits: &'a [f32]) -> Result<&'a [f32]> {
        let likelier = |best: (u32, f32), next: (u32, f32)| if next.1 > best.1 { next } else { best };
        let (likeliest, _) = (0..).zip(logits.iter().copied()).fold((0, f32::NEG_INFINITY), likelier);
        let mut allowed = self.allowed(likeliest)?;
        self.setup.hidden.iter().for_each(|&id| allowed.disallow_token(id));
        if !allowed.is_allowed(likeliest) && self.should_end(likeliest, &allowed) {
            allowed.set_all(false);
            self.setup.ends.iter().for_each(|&id| allowed.allow_token(id));
        }
        self.masked.clear();
        let masked = |(id, &logit)| if allowed.is_allowed(id) { logit } else { f32::NEG_INFINITY };
        self.masked.extend((0..).zip(logits).map(masked));
        Ok(&self.masked)
    }

    fn allowed(&mut self, likeliest: u32) -> Result<SimpleVob> {
        let mask = |matcher: &mut Option<Matcher>| {
            matcher.as_mut().map(|matcher| matcher.compute_mask_or_eos().map_err(unusable)).transpose()
        };
        match (mask(&mut self.setup.direct)?, mask(&mut self.setup.reasoned)?) {
            (Some(mut direct), Some(reasoned)) if reasoned.is_allowed(likeliest) => {
                direct.or(&reasoned);
                Ok(direct)
            }
            (direct, reasoned) => direct.or(reasoned).ok_or_else(|| unusable("a token broke the grammar")),
        }
    }

    /// Whether to end the answer now that the model's likeliest token is barred. It ends after its calls, and, if the
    /// model wants to, after calls that the grammar did not see: those inside reasoning, or with a marker missing.
    fn should_end(&self, likeliest: u32, allowed: &SimpleVob) -> bool {
        let wants_to_end = self.setup.ends.contains(&likeliest);
        let may_end = self.setup.ends.iter().any(|&id| allowed.is_allowed(id));
        if self.setup.parser.call_form().is_none() || !(wants_to_end || may_end) {
            return false;
        }
        let mut calls = self.calls;
        for part in self.setup.parser.clone().end(false) {
            match part {
                Parsed::Call(call) if may_end || self.setup.schemas.check(&call).is_ok() => calls += 1,
                Parsed::Call(_) | Parsed::CallAbandoned | Parsed::Text(_) => return false,
                _ => {}
            }
        }
        calls > 0 || (self.setup.allows_prose && wants_to_end && self.setup.parser.is_reasoning())
    }

    /// Takes the token that was drawn and the bytes that it shows, and tells whether the answer is complete.
    pub fn advance(&mut self, id: u32, bytes: &[u8]) -> Result<bool> {
        let parts = self.setup.parser.read(&self.text.push(bytes));
        self.calls += parts.iter().filter(|part| matches!(part, Parsed::Call(_))).count();
        let Setup { direct, reasoned, parser, .. } = &mut self.setup;
        if direct.is_some() && reasoned.is_some() {
            reasoned.take_if(|matcher| matcher.consume_token(id).is_err());
            // Prose would take the opening of reasoning for text.
            direct
                .take_if(|matcher| matcher.consume_token(id).is_err() || (reasoned.is_some() && parser.is_reasoning()));
        } else if let Some(matcher) = direct.as_mut().or(reasoned.as_mut()) {
            matcher.consume_token(id).map_err(unusable)?;
        }
        match (direct, reasoned) {
            (None, None) => Err(unusable("a token broke the grammar")),
            (direct, reasoned) => Ok(direct.iter().chain(reasoned.iter()).all(Matcher::is_stopped)),
        }
    }
}
