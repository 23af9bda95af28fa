//! Telling prose from calls. Each byte is read once: what a malformed call has passed over is text, and is never
//! searched for another call.

use serde_json::Value;

use super::reasoning::ReasoningForm;
use super::{Parsed, add_call, add_text};
use crate::text::calls::{CallForm, CallReader, Cursor, Halt, Input, Place, Step};

/// A call is announced once it has this many bytes of arguments. What has been streamed cannot be taken back, so a short
/// call waits until it is known to be well formed.
const ANNOUNCED_AFTER: usize = 128;

pub(super) struct Rules<'a> {
    pub reasoning: Option<&'static ReasoningForm>,
    pub calls: Option<&'static CallForm>,
    pub tools: &'a [Value],
    /// Whether an answer that is not a call is JSON, in whose strings markers are only text.
    pub json_answer: bool,
}

/// Where the scanner stopped for reasoning.
pub(super) enum Opening {
    /// Reasoning begins at this byte.
    Certain(usize),
    /// A part of the marker is missing, so reasoning begins at this byte only if its closing marker ever comes.
    Doubtful(usize),
}

#[derive(Clone, Debug)]
enum State {
    Prose,
    Call(Box<OpenCall>),
    /// Passing over what closes a call. `closed` tells whether the form's closing marker has come.
    AfterCall {
        trailing: [&'static str; 4],
        closed: bool,
    },
}

#[derive(Clone, Debug)]
struct OpenCall {
    reader: CallReader,
    start: usize,
    /// How many bytes of the arguments have been given out.
    sent: usize,
}

/// Places are bytes of the whole output, with `given` and `prose_end` at or before `at`.
#[derive(Clone, Debug)]
pub(super) struct Scanner {
    state: State,
    at: usize,
    /// Where the text that has been neither given out nor dropped begins.
    given: usize,
    /// The end of the last character that is sure to be prose. White space after it is dropped if a call follows.
    prose_end: usize,
    /// Where the text that the prompt already holds ends.
    withheld: usize,
    in_reasoning: bool,
    /// Whether the answer has had no prose and no call.
    fresh: bool,
    /// Whether it has had prose. Until then, even an answer that must be JSON may hold one more call.
    has_prose: bool,
    /// Whether white space is dropped until something else comes, as it is after a marker.
    after_marker: bool,
    /// Whether the last call was malformed. What is left of it must not be taken for a call with no opening marker.
    after_malformed: bool,
    /// Whether it is known that no marker will close any reasoning from here on.
    no_more_reasoning: bool,
}

impl Scanner {
    pub fn in_answer() -> Self {
        Self {
            state: State::Prose,
            at: 0,
            given: 0,
            prose_end: 0,
            withheld: 0,
            in_reasoning: false,
            fresh: true,
            has_prose: false,
            after_marker: false,
            after_malformed: false,
            no_more_reasoning: false,
        }
    }

    pub fn in_reasoning(start: usize) -> Self {
        Self { at: start, given: start, in_reasoning: true, fresh: false, ..Self::in_answer() }
    }

    pub fn prose_end(&self) -> usize {
        self.prose_end
    }

    /// Whether nothing but white space and markers has come.
    pub fn is_fresh(&self) -> bool {
        self.fresh && matches!(self.state, State::Prose)
    }

    /// Goes on from `at`, after a marker.
    pub fn resume_at(&mut self, at: usize) {
        (self.at, self.given, self.after_marker) = (at, at, true);
    }

    /// Gives out no prose from before `end`, even what is now held back.
    pub fn withhold_until(&mut self, end: usize) {
        self.withheld = end;
    }

    /// Goes on from a doubtful opening that no marker closed.
    pub fn rule_out_reasoning(&mut self) {
        self.no_more_reasoning = true;
    }

    /// Gives out all of `text` that is certain, unless reasoning opens first.
    pub fn advance(&mut self, rules: &Rules, text: &str, input: Input, parts: &mut Vec<Parsed>) -> Option<Opening> {
        let opening = loop {
            let cursor = Cursor { text, at: self.at, input };
            let step = match self.state {
                State::Prose => self.read_prose(rules, cursor, parts),
                State::Call(_) => self.read_call(rules, cursor, parts).map(|()| None),
                State::AfterCall { trailing, closed } => {
                    self.read_after_call(rules, cursor, trailing, closed).map(|()| None)
                }
            };
            match step {
                Ok(None) => {}
                Ok(opening) => break opening,
                Err(_) => break None,
            }
        };
        let space_is_certain = match input {
            Input::Open => rules.calls.is_none() && !(self.fresh && rules.reasoning.is_some()),
            Input::Ended | Input::Cut => true,
        };
        if opening.is_none() && space_is_certain && !self.in_reasoning {
            self.prose_end = self.at;
        }
        self.give_prose(text, parts);
        opening
    }

    fn give_prose(&mut self, text: &str, parts: &mut Vec<Parsed>) {
        let start = self.given.max(self.withheld);
        if start < self.prose_end {
            add_text(parts, Parsed::Text, &text[start..self.prose_end]);
            self.given = self.prose_end;
        }
    }

    fn take_as_prose(&mut self, text: &str, end: usize) {
        (self.at, self.prose_end) = (end, text[..end].trim_end().len());
        (self.state, self.fresh, self.has_prose, self.after_marker) = (State::Prose, false, true, false);
    }

    /// Reads one character or marker.
    fn read_prose(&mut self, rules: &Rules, cursor: Cursor, parts: &mut Vec<Parsed>) -> Step<Option<Opening>> {
        let mut after = cursor;
        if after.next_char()?.is_whitespace() {
            self.at = after.at;
            if self.after_marker || (self.fresh && rules.json_answer) {
                self.given = self.at;
            }
            return Ok(None);
        }
        if !(rules.json_answer && self.has_prose) {
            if let Some(form) = rules.reasoning {
                let opening = self.reasoning_opening(form, cursor)?;
                if opening.is_some() {
                    self.prose_end = if self.fresh { self.prose_end } else { self.at };
                    return Ok(opening);
                }
                if self.drop_stray_marker(form, rules, cursor, parts)? {
                    return Ok(None);
                }
            }
            if self.try_call(rules, cursor, self.unmarked_place(rules))? {
                return Ok(None);
            }
        }
        self.take_as_prose(cursor.text, after.at);
        Ok(None)
    }

    fn reasoning_opening(&self, form: &ReasoningForm, mut cursor: Cursor) -> Step<Option<Opening>> {
        if form.label.is_empty() {
            return Ok((self.fresh && cursor.eat(form.open)?).then_some(Opening::Certain(cursor.at)));
        }
        let opened = cursor.eat_doubled(form.open)?;
        let labelled = (opened || self.fresh) && cursor.eat(form.label)?;
        if opened && labelled {
            return Ok(Some(Opening::Certain(cursor.at)));
        }
        let doubtful = opened || (labelled && cursor.sees("\n")?);
        Ok((doubtful && !self.no_more_reasoning).then_some(Opening::Doubtful(cursor.at)))
    }

    /// Drops a marker of reasoning that opens or closes none. Since prose can mention `</think>`, that is stray only
    /// at an end of the answer or before a call.
    fn drop_stray_marker(
        &mut self,
        form: &ReasoningForm,
        rules: &Rules,
        mut cursor: Cursor,
        parts: &mut Vec<Parsed>,
    ) -> Step<bool> {
        let anywhere = !form.label.is_empty();
        let is_marker = cursor.eat(form.close)? || (anywhere && cursor.eat(form.open)?);
        if !is_marker {
            return Ok(false);
        }
        let next = cursor.after_space()?;
        let before_call = next.sees(rules.calls.map_or("", |calls| calls.open))?;
        if !(anywhere || self.fresh || before_call || next.peek()?.is_none()) {
            return Ok(false);
        }
        if !self.fresh && !before_call {
            self.prose_end = self.at;
        }
        self.give_prose(cursor.text, parts);
        (self.at, self.given) = (cursor.at, cursor.at);
        self.after_marker |= self.fresh;
        Ok(true)
    }

    /// Where a call with no opening marker would be, if one is believed here.
    fn unmarked_place(&self, rules: &Rules) -> Option<Place> {
        let needs_opening = |form: &CallForm| !form.bare && !form.body_opens_with_a_tag();
        let ruled_out = self.after_malformed || (rules.json_answer && rules.calls.is_some_and(needs_opening));
        (!ruled_out).then_some(if self.fresh { Place::Start } else { Place::Prose })
    }

    fn try_call(&mut self, rules: &Rules, cursor: Cursor, unmarked: Option<Place>) -> Step<bool> {
        let Some(form) = rules.calls else { return Ok(false) };
        let Some(place) = form.may_begin(cursor, unmarked)? else { return Ok(false) };
        self.state = State::Call(Box::new(OpenCall { reader: CallReader::new(form, place), start: self.at, sent: 0 }));
        self.after_malformed |= cursor.sees(form.open)?;
        Ok(true)
    }

    fn read_call(&mut self, rules: &Rules, mut cursor: Cursor, parts: &mut Vec<Parsed>) -> Step {
        let State::Call(mut open) = std::mem::replace(&mut self.state, State::Prose) else { return Ok(()) };
        let outcome = open.reader.read(&mut cursor, rules.tools);
        let name = open.reader.name(rules.tools);
        self.at = cursor.at;
        match outcome {
            Ok(call) => {
                self.give_prose(cursor.text, parts);
                add_call(parts, call, open.sent);
                self.resume_at(cursor.at);
                (self.fresh, self.after_malformed) = (false, false);
                self.state = State::AfterCall { trailing: open.reader.trailing_markers(), closed: false };
            }
            Err(Halt::NeedsMore) => {
                self.give_prose(cursor.text, parts);
                if let (Some(name), Some(arguments)) = (name, open.reader.arguments_so_far())
                    && arguments.len() >= ANNOUNCED_AFTER
                {
                    parts.extend((open.sent == 0).then(|| Parsed::CallBegun(name.to_owned())));
                    add_text(parts, Parsed::Arguments, &arguments[open.sent..]);
                    open.sent = arguments.len();
                }
                self.state = State::Call(open);
                return Err(Halt::NeedsMore);
            }
            Err(Halt::Malformed) => {
                parts.extend((open.sent > 0).then_some(Parsed::CallAbandoned));
                self.after_malformed |= name.is_some();
                self.take_as_prose(cursor.text, cursor.at.max(cursor.text.ceil_char_boundary(open.start + 1)));
            }
        }
        Ok(())
    }

    fn read_after_call(
        &mut self,
        rules: &Rules,
        mut cursor: Cursor,
        trailing: [&'static str; 4],
        closed: bool,
    ) -> Step {
        cursor.at = cursor.text.len() - cursor.rest().trim_start().len();
        self.resume_at(cursor.at);
        cursor.peek()?.ok_or(Halt::Malformed)?;
        if cursor.eat(rules.calls.map_or("", |form| form.close))? {
            self.state = State::AfterCall { trailing, closed: true };
        } else if closed || !trailing.iter().try_fold(false, |eaten, marker| Ok(eaten || cursor.eat(marker)?))? {
            // Until the closing marker, another call needs no opening one.
            let sees_reasoning = rules.reasoning.map_or(Ok(false), |form| cursor.sees_any(&[form.open, form.close]))?;
            if closed || sees_reasoning || !self.try_call(rules, cursor, Some(Place::Marked))? {
                self.state = State::Prose;
            }
        }
        self.resume_at(cursor.at);
        Ok(())
    }
}
