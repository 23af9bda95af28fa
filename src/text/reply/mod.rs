//! Separating a model's output into reasoning, text and tool calls, as it arrives.

pub(crate) mod harmony;
mod reasoning;
mod scanner;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

use self::harmony::Headers;
use self::reasoning::Thought;
pub(crate) use self::reasoning::{REASONING, ReasoningForm};
use self::scanner::{Opening, Rules, Scanner};
use super::calls::{CallForm, Cursor, FORMS, HARMONY, Input, PLAIN_JSON, UnknownForm};
use super::{ChatOptions, ChatTemplate, FunctionCall};
use crate::Result;

/// A piece of a model's output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// What a thinking model wrote before its answer.
    Reasoning(String),
    /// The answer, which includes any call that is malformed or names no tool.
    Text(String),
    /// A call of one of the tools.
    Call(FunctionCall),
}

/// A [`ReplyPart`], or news of a call that is still being written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Parsed {
    Reasoning(String),
    Text(String),
    /// A call of the tool with this name has begun. `Call` or `CallAbandoned` ends it.
    CallBegun(String),
    /// More of the call's arguments. Their closing brace comes only when the call is known to be well formed.
    Arguments(String),
    /// The whole call, whose arguments are all its `Arguments` joined.
    Call(FunctionCall),
    /// The call that had begun is malformed or cut short. What the model wrote for it follows as `Text`.
    CallAbandoned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Answer,
    /// Waiting to see whether a marker closes reasoning that begins at `start`.
    Doubtful {
        start: usize,
        searched: usize,
    },
    /// Reasoning has opened, and its text begins here or later.
    Opened(usize),
    Reasoning,
}

/// Parses one answer. Joined up, the parts are the same however the output is cut into pushes, and no output is an error.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    reasoning: Option<&'static ReasoningForm>,
    calls: Option<&'static CallForm>,
    tools: Arc<[Value]>,
    json_answer: bool,
    /// Whether the prompt has told the model not to reason.
    reasoning_is_off: bool,
    /// For a model that answers in Harmony.
    headers: Option<Headers>,
    /// All the output so far, with any headers rewritten.
    text: String,
    phase: Phase,
    answer: Scanner,
    /// The latest reasoning, until something follows it.
    thought: Option<Thought>,
    /// Where the output after the latest reasoning begins.
    answer_start: usize,
}

impl ReplyParser {
    /// A parser for the forms that the Jinja source `template` uses. `tools` are as in
    /// [`ChatOptions`](super::ChatOptions), and `prompt_end` shows whether the prompt has opened the reasoning.
    pub fn new(template: &str, tools: &[Value], prompt_end: &str) -> Self {
        let headers = HARMONY.is_shown_by(template).then(|| Headers::after_prompt(prompt_end));
        let reasoning = ReasoningForm::of_template(template);
        let ends_with = |marker: &str| prompt_end.trim_end().ends_with(marker);
        let opened = reasoning.is_some_and(|form| ends_with(&[form.open, form.label].concat()));
        Self {
            reasoning,
            calls: CallForm::first_with_signs(template).filter(|_| !tools.is_empty()),
            tools: tools.into(),
            json_answer: false,
            reasoning_is_off: reasoning.is_none_or(|form| ends_with(form.close)),
            headers,
            text: String::new(),
            phase: if opened { Phase::Opened(0) } else { Phase::Answer },
            answer: Scanner::in_answer(),
            thought: None,
            answer_start: 0,
        }
    }

    /// A parser for the form in which `template` renders a call. Tools are refused if that form cannot be read.
    /// `must_call` is for a model that a grammar will force to call, which needs no form of its own.
    pub(crate) fn for_template(
        template: &ChatTemplate,
        options: &ChatOptions,
        prompt_end: &str,
        must_call: bool,
    ) -> Result<Self> {
        let source = template.source(options);
        let mut parser = Self::new(source, &options.tools, prompt_end);
        parser.reasoning_is_off |= options.thinks() == Some(false);
        if !options.tools.is_empty() {
            parser.calls = match template.call_form() {
                Err(UnknownForm::Absent) if must_call => Some(&PLAIN_JSON),
                form => Some(form?),
            };
        }
        Ok(parser)
    }

    /// The text of the tokens that the parser must be shown, even if they are control tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let reasoning = self.reasoning.into_iter().flat_map(|form| [form.open, form.close]);
        let headers = self.headers.is_some().then_some(harmony::MARKERS).into_iter().flatten();
        reasoning.chain(headers).chain(self.calls.into_iter().flat_map(CallForm::markers))
    }

    /// A parser of calls in `form`, after reasoning between `<think>` and `</think>`.
    #[cfg(test)]
    pub(crate) fn in_form(form: &'static CallForm, tools: &[Value], prompt_end: &str) -> Self {
        Self { calls: Some(form), ..Self::new("</think>", tools, prompt_end) }
    }

    /// The markers of every form.
    pub(crate) fn all_markers() -> impl Iterator<Item = &'static str> {
        let reasoning = REASONING.iter().flat_map(|form| [form.open, form.close]);
        reasoning.chain(harmony::MARKERS).chain(FORMS.iter().copied().flat_map(CallForm::markers))
    }

    /// Takes more output, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        whole_parts(self.read(text))
    }

    /// Ends the answer, and returns what was held back.
    pub fn finish(self) -> Vec<ReplyPart> {
        // The caller does not say why the answer ended, so only a call that is closed counts.
        whole_parts(self.close(Input::Cut, true))
    }

    /// As [`push`](Self::push), with news of calls that are still being written.
    pub(crate) fn read(&mut self, text: &str) -> Vec<Parsed> {
        self.append(text, Input::Open);
        self.advance(Input::Open)
    }

    fn append(&mut self, text: &str, input: Input) {
        match &mut self.headers {
            Some(headers) => headers.rewrite(text, input, &mut self.text),
            None => self.text += text,
        }
    }

    /// Whether the answer will begin with one of Harmony's headers.
    pub(crate) fn expects_header(&self) -> bool {
        self.headers.as_ref().is_some_and(Headers::answer_needs_header)
    }

    /// Ends the answer. `cut_short` is whether anything but the model's own choice ended it.
    pub(crate) fn end(self, cut_short: bool) -> Vec<Parsed> {
        self.close(if cut_short { Input::Cut } else { Input::Ended }, !cut_short)
    }

    /// Takes the start of the answer, which the prompt already holds, and gives none of it out.
    pub(crate) fn continue_after(&mut self, prefill: &str) {
        self.read(prefill);
        self.answer.withhold_until(self.text.len());
        if let Some(thought) = &mut self.thought {
            thought.withhold_until(self.text.len());
        }
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.phase, Phase::Opened(_) | Phase::Reasoning)
    }

    pub(crate) fn knows_reasoning(&self) -> bool {
        self.reasoning.is_some()
    }

    /// The markers of reasoning, if it is open or the model is free to open it.
    pub(crate) fn expected_reasoning(&self) -> Option<&'static ReasoningForm> {
        let may_open = !self.reasoning_is_off && self.text.trim().is_empty();
        self.reasoning.filter(|_| may_open || self.is_reasoning())
    }

    /// What has come since the reasoning closed.
    pub(crate) fn answer_so_far(&self) -> &str {
        if self.is_reasoning() || self.answer.is_fresh() { "" } else { self.text[self.answer_start..].trim_start() }
    }

    pub(crate) fn call_form(&self) -> Option<&'static CallForm> {
        self.calls
    }

    pub(crate) fn tools(&self) -> &[Value] {
        &self.tools
    }

    /// Leaves an answer that is not a call exactly as it is, since it is JSON.
    pub(crate) fn expect_json_answer(&mut self) {
        self.json_answer = true;
    }

    fn close(mut self, input: Input, drafts_count: bool) -> Vec<Parsed> {
        self.append("", input);
        let mut parts = self.advance(input);
        match self.thought {
            Some(thought) if drafts_count => {
                thought.into_drafts().into_iter().for_each(|call| add_call(&mut parts, call, 0));
            }
            Some(thought) => thought.dismiss_drafts(&self.text, &mut parts),
            None => {}
        }
        parts
    }

    fn advance(&mut self, input: Input) -> Vec<Parsed> {
        let mut parts = Vec::new();
        while let Some(next) = self.advance_in_phase(input, &mut parts) {
            self.phase = next;
        }
        parts
    }

    /// Gives out what it can in this phase, and returns the next phase if it has been reached.
    fn advance_in_phase(&mut self, input: Input, parts: &mut Vec<Parsed>) -> Option<Phase> {
        let text = self.text.as_str();
        match &mut self.phase {
            Phase::Answer => {
                let (reasoning, calls, json_answer) = (self.reasoning, self.calls, self.json_answer);
                let (rules, mut found) = (Rules { reasoning, calls, tools: &self.tools, json_answer }, Vec::new());
                let opening = self.answer.advance(&rules, text, input, &mut found);
                if let Some(thought) = self.thought.take_if(|_| !found.is_empty()) {
                    thought.dismiss_drafts(text, parts);
                }
                parts.append(&mut found);
                opening.map(|opening| match opening {
                    Opening::Certain(start) => Phase::Opened(start),
                    Opening::Doubtful(start) => Phase::Doubtful { start, searched: start },
                })
            }
            Phase::Doubtful { start, searched } => {
                if self.reasoning?.find_close(text, searched) {
                    return Some(Phase::Opened(*start));
                }
                (input != Input::Open).then(|| {
                    self.answer.rule_out_reasoning();
                    Phase::Answer
                })
            }
            Phase::Opened(start) => {
                let mut cursor = Cursor { text, at: *start, input };
                let skipped = self.reasoning?.skip_opening(&mut cursor);
                *start = cursor.at;
                skipped.ok()?;
                if let Some(earlier) = self.thought.replace(Thought::new(cursor.at)) {
                    earlier.dismiss_drafts(text, parts);
                }
                Some(Phase::Reasoning)
            }
            Phase::Reasoning => {
                let thought = self.thought.as_mut()?;
                self.answer_start =
                    thought.advance(self.reasoning?, (self.calls, &self.tools), (text, input), parts)?;
                self.answer.resume_at(self.answer_start);
                Some(Phase::Answer)
            }
        }
    }
}

fn whole_parts(parts: Vec<Parsed>) -> Vec<ReplyPart> {
    let whole = |part| match part {
        Parsed::Reasoning(text) => Some(ReplyPart::Reasoning(text)),
        Parsed::Text(text) => Some(ReplyPart::Text(text)),
        Parsed::Call(call) => Some(ReplyPart::Call(call)),
        Parsed::CallBegun(_) | Parsed::Arguments(_) | Parsed::CallAbandoned => None,
    };
    parts.into_iter().filter_map(whole).collect()
}

fn add_text(parts: &mut Vec<Parsed>, kind: fn(String) -> Parsed, text: &str) {
    if !text.is_empty() {
        parts.push(kind(text.to_owned()));
    }
}

/// Gives out a finished call, of whose arguments `sent` bytes have gone already.
fn add_call(parts: &mut Vec<Parsed>, call: FunctionCall, sent: usize) {
    parts.extend((sent == 0).then(|| Parsed::CallBegun(call.name.clone())));
    parts.extend([Parsed::Arguments(call.arguments[sent..].to_owned()), Parsed::Call(call)]);
}
