//! The markers of reasoning, and the reading of one stretch of it.

use serde_json::Value;

use super::scanner::{Rules, Scanner};
use super::{Parsed, add_text, harmony};
use crate::text::FunctionCall;
use crate::text::calls::{CallForm, Cursor, HARMONY, Input, Step};

#[derive(Debug, PartialEq)]
pub(crate) struct ReasoningForm {
    pub open: &'static str,
    /// A word that follows `open`. A family that has one opens and closes its channel anywhere in an answer.
    pub label: &'static str,
    pub close: &'static str,
}

/// Those of Seed, MiniMax M3, Qwen and most others, Mistral, and Gemma 4. The first that a template mentions is taken,
/// since the first two families' templates also mention `</think>`.
pub(crate) static REASONING: [ReasoningForm; 5] = [
    ReasoningForm { open: "<seed:think>", label: "", close: "</seed:think>" },
    ReasoningForm { open: "<mm:think>", label: "", close: "</mm:think>" },
    ReasoningForm { open: "<think>", label: "", close: "</think>" },
    ReasoningForm { open: "[THINK]", label: "", close: "[/THINK]" },
    ReasoningForm { open: "<|channel>", label: "thought", close: "<channel|>" },
];

impl ReasoningForm {
    pub(crate) fn of_template(source: &str) -> Option<&'static Self> {
        let usual = || REASONING.iter().find(|form| source.contains(form.close));
        HARMONY.is_shown_by(source).then_some(&harmony::ANALYSIS).or_else(usual)
    }

    /// Looks for the closing marker from `*searched` on. If it has not come, `*searched` is left where it may begin.
    pub(super) fn find_close(&self, text: &str, searched: &mut usize) -> bool {
        let found = text[*searched..].find(self.close);
        let begun = || (1..self.close.len()).rev().find(|&len| text[*searched..].ends_with(&self.close[..len]));
        *searched = found.map_or_else(|| text.len() - begun().unwrap_or(0), |offset| *searched + offset);
        found.is_some()
    }

    /// Passes over white space and further copies of the opening marker.
    pub(super) fn skip_opening(&self, cursor: &mut Cursor) -> Step {
        loop {
            cursor.at = cursor.text.len() - cursor.rest().trim_start().len();
            let mut ahead = *cursor;
            if !ahead.eat(self.open)? {
                return Ok(());
            }
            ahead.eat(self.label)?;
            *cursor = ahead;
        }
    }
}

/// One stretch of reasoning. Models draft calls in it, and sometimes make their real call before they close it. A call
/// there is therefore held back: it is reasoning if anything else follows it, and a call if the answer then ends.
#[derive(Clone, Debug)]
pub(super) struct Thought {
    scanner: Scanner,
    /// Where the text that has not been given out begins.
    given: usize,
    /// Where the closing marker is, or may yet be.
    searched: usize,
    /// The calls since the last prose.
    drafts: Vec<FunctionCall>,
}

impl Thought {
    pub fn new(start: usize) -> Self {
        Self { scanner: Scanner::in_reasoning(start), given: start, searched: start, drafts: Vec::new() }
    }

    /// Gives out what is certain, and returns where the answer goes on if the reasoning has closed.
    pub fn advance(
        &mut self,
        form: &ReasoningForm,
        (calls, tools): (Option<&'static CallForm>, &[Value]),
        (text, input): (&str, Input),
        parts: &mut Vec<Parsed>,
    ) -> Option<usize> {
        let closed = form.find_close(text, &mut self.searched);
        if !closed && input != Input::Open {
            self.searched = text.len();
        }
        let (rules, mut found) = (Rules { reasoning: None, calls, tools, json_answer: false }, Vec::new());
        self.scanner.advance(&rules, &text[..self.searched], if closed { Input::Ended } else { input }, &mut found);
        for part in found {
            match part {
                Parsed::Text(_) => self.drafts.clear(),
                Parsed::Call(call) => self.drafts.push(call),
                _ => {}
            }
        }
        if self.given < self.scanner.prose_end() {
            add_text(parts, Parsed::Reasoning, &text[self.given..self.scanner.prose_end()]);
            self.given = self.scanner.prose_end();
        }
        closed.then_some(self.searched + form.close.len())
    }

    /// Gives out nothing from before `end`, even what is now held back.
    pub fn withhold_until(&mut self, end: usize) {
        self.given = end;
    }

    /// Gives out the calls that were held back as the reasoning that they turned out to be.
    pub fn dismiss_drafts(self, text: &str, parts: &mut Vec<Parsed>) {
        add_text(parts, Parsed::Reasoning, text[self.given.min(self.searched)..self.searched].trim_end());
    }

    pub fn into_drafts(self) -> Vec<FunctionCall> {
        self.drafts
    }
}
