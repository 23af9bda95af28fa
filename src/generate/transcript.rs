//! From the tokens that are drawn to events, and where stop strings end them.
//!
//! Text goes through three stages. Stop strings that hold markup are looked for in all of it, control tokens included.
//! The parser then sets reasoning and calls apart. The other stop strings are looked for in the text that is left.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use super::Event;
use crate::Result;
use crate::text::{Parsed, ReplyParser, TextStream, Tokenizer};

/// Mistral's templates insist on nine letters or digits.
const CALL_ID_LENGTH: usize = 9;
/// A parser's markers that are shorter than this are punctuation, which an answer may well hold.
const SHORTEST_MARKER: usize = 3;

pub(super) struct Transcript {
    /// It has no stop strings, and only holds back half a character.
    characters: TextStream,
    markup_stops: MarkupStops,
    parser: ReplyParser,
    /// Control tokens whose text is passed on to the parser.
    markers: Vec<u32>,
    /// What the parser has been given and no event has shown, until the answer's text begins.
    preamble: Option<String>,
    text_stops: Stops,
    stops: Vec<String>,
    /// The stop string with which a control token's text began, as `<|im_start|>` does with `<|im`.
    stop_in_token: Option<String>,
    /// Whether a stop string holds a marker that may come in the middle of a call.
    may_stop_in_call: bool,
}

impl Transcript {
    pub fn new(tokenizer: &Tokenizer, stops: &[String], parser: ReplyParser) -> Result<Self> {
        let markers: Vec<&str> = parser.markers().collect();
        let stops: Vec<String> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        let (mut with_markup, mut plain) = (Vec::new(), Vec::new());
        for stop in &stops {
            let has_marker = markers.iter().any(|marker| marker.len() >= SHORTEST_MARKER && stop.contains(marker));
            // The two ways of encoding differ only in whether a control token's text is that token.
            let has_control_token = tokenizer.encode_markup(stop)? != tokenizer.encode_raw_prompt(stop)?;
            if has_marker || has_control_token { &mut with_markup } else { &mut plain }.push(stop.clone());
        }
        let is_inner = |marker: &&str| {
            parser.call_form().is_some_and(|form| *marker != form.close && form.markers().any(|own| own == *marker))
        };
        let inner_markers: Vec<&str> = markers.iter().copied().filter(is_inner).collect();
        Ok(Self {
            may_stop_in_call: with_markup.iter().any(|stop| inner_markers.iter().any(|marker| stop.contains(marker))),
            characters: TextStream::default(),
            markup_stops: MarkupStops { stream: Stops::new(with_markup), shown: VecDeque::new() },
            markers: markers.iter().filter_map(|marker| tokenizer.token_id(marker)).collect(),
            preamble: parser.call_form().is_none().then(String::new),
            parser,
            text_stops: Stops::new(plain),
            stops,
            stop_in_token: None,
        })
    }

    /// Whether a token's text is kept from the parser and the user.
    pub fn hides(&self, tokenizer: &Tokenizer, id: u32) -> bool {
        tokenizer.is_control(id) && !self.markers.contains(&id)
    }

    /// Whether a stop string has come.
    pub fn stopped(&self) -> bool {
        self.stop_in_token.is_some() || self.markup_stops.stream.stopped() || self.text_stops.stopped()
    }

    /// Which one has.
    pub fn stop_string(&self) -> Option<&str> {
        let in_text = || self.text_stops.which(&self.stops).or_else(|| self.markup_stops.stream.which(&self.stops));
        self.stop_in_token.as_deref().or_else(in_text)
    }

    /// Whether a stop string came where the model might have had more to say. A control token is its own way to end.
    pub fn was_cut(&self) -> bool {
        self.text_stops.stopped() || (self.may_stop_in_call && self.markup_stops.stream.stopped())
    }

    /// Takes the next token, and returns the events that are now certain.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Vec<Event> {
        let (bytes, mut events) = (tokenizer.token_bytes(id), Vec::new());
        let text = if self.hides(tokenizer, id) {
            self.stop_in_token = self.stops.iter().find(|stop| bytes.starts_with(stop.as_bytes())).cloned();
            self.markup_stops.push(&String::from_utf8_lossy(bytes), false)
        } else {
            self.markup_stops.push(&self.characters.push(bytes), true)
        };
        self.parse(text, &mut events);
        events
    }

    /// Ends the answer, and returns what was held back. `unfinished` is whether a limit or an error ended it.
    pub fn finish(&mut self, unfinished: bool) -> Vec<Event> {
        let (held, mut events) = (self.markup_stops.finish(), Vec::new());
        self.parse(held, &mut events);
        for part in std::mem::replace(&mut self.parser, plain_parser()).end(unfinished || self.was_cut()) {
            self.add(part, &mut events);
        }
        add_text(Event::Text, self.text_stops.finish(), &mut events);
        add_text(Event::Markup, self.preamble.take().unwrap_or_default(), &mut events);
        events
    }

    fn parse(&mut self, text: String, events: &mut Vec<Event>) {
        if let Some(preamble) = &mut self.preamble {
            preamble.push_str(&text);
        }
        for part in self.parser.read(&text) {
            self.add(part, events);
        }
    }

    fn add(&mut self, part: Parsed, events: &mut Vec<Event>) {
        if self.text_stops.stopped() {
            return;
        }
        match part {
            Parsed::Reasoning(text) => {
                self.add_markup_before(&text, events);
                events.push(Event::Reasoning(text));
            }
            Parsed::Text(text) => {
                self.add_markup_before(&text, events);
                self.preamble = None;
                add_text(Event::Text, self.text_stops.push(&text), events);
            }
            Parsed::CallBegun(name) => {
                // No stop string runs across a call, so what was held back for one goes first.
                add_text(Event::Text, self.text_stops.finish(), events);
                events.push(Event::CallBegun { id: random_id(CALL_ID_LENGTH), name });
            }
            Parsed::Arguments(text) => add_text(Event::Arguments, text, events),
            Parsed::CallAbandoned => events.push(Event::CallAbandoned),
            Parsed::Call(_) => {}
        }
    }

    /// Shows what the parser left out on its way to `part`.
    fn add_markup_before(&mut self, part: &str, events: &mut Vec<Event>) {
        let Some(preamble) = &mut self.preamble else { return };
        // The parser gives text out as soon as it can, so the part is near the end.
        match preamble.rfind(part) {
            Some(start) => {
                add_text(Event::Markup, preamble[..start].to_owned(), events);
                preamble.drain(..start + part.len());
            }
            None => preamble.clear(),
        }
    }
}

/// A parser that knows no marker, and so passes everything on as text.
pub(super) fn plain_parser() -> ReplyParser {
    ReplyParser::new("", &[], "")
}

fn add_text(kind: fn(String) -> Event, text: String, events: &mut Vec<Event>) {
    if !text.is_empty() {
        events.push(kind(text));
    }
}

/// A [`TextStream`] that can tell which string stopped it.
struct Stops {
    stream: TextStream,
    /// What it has been given and has not passed on. Once it has stopped, this begins with the stop string.
    withheld: String,
}

impl Stops {
    fn new(stops: Vec<String>) -> Self {
        Self { stream: TextStream::new(stops), withheld: String::new() }
    }

    fn stopped(&self) -> bool {
        self.stream.stopped()
    }

    /// Of those that begin at the same place, the shortest was the first to be completed.
    fn which<'s>(&self, stops: &'s [String]) -> Option<&'s str> {
        let found = stops.iter().filter(|stop| self.stopped() && self.withheld.starts_with(*stop));
        found.min_by_key(|stop| stop.len()).map(String::as_str)
    }

    fn push(&mut self, text: &str) -> String {
        self.withheld += text;
        let certain = self.stream.push(text.as_bytes());
        self.withheld.drain(..certain.len());
        certain
    }

    fn finish(&mut self) -> String {
        let held = self.stream.finish();
        self.withheld.drain(..held.len());
        held
    }
}

/// Looks for stop strings in text of which only some is to be shown.
struct MarkupStops {
    stream: Stops,
    /// For each character that the stream holds back, whether it is to be shown.
    shown: VecDeque<bool>,
}

impl MarkupStops {
    fn push(&mut self, text: &str, shown: bool) -> String {
        self.shown.extend(text.chars().map(|_| shown));
        let certain = self.stream.push(text);
        self.without_hidden(certain)
    }

    fn finish(&mut self) -> String {
        let held = self.stream.finish();
        self.without_hidden(held)
    }

    fn without_hidden(&mut self, mut text: String) -> String {
        text.retain(|_| self.shown.pop_front() == Some(true));
        text
    }
}

/// Letters and digits that differ from call to call.
pub(crate) fn random_id(len: usize) -> String {
    let (digits, random) = (b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", RandomState::new());
    (0..len).map(|index| char::from(digits[random.hash_one(index) as usize % digits.len()])).collect()
}
