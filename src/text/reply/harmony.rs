//! gpt-oss answers in Harmony: several messages, each with a header that names its channel and perhaps a recipient. A
//! header's fields come in any order, so each header is rewritten here to one fixed marker, or to nothing, which the
//! parser then reads as it does any family's.

use super::reasoning::ReasoningForm;
use crate::text::calls::{HARMONY, Input};

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
pub(super) const MARKERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];

pub(super) static ANALYSIS: ReasoningForm = ReasoningForm { open: "<|channel|>analysis", label: MESSAGE, close: END };

/// What follows an opening marker for longer than this, in bytes, is no header.
const LONGEST_HEADER: usize = 1024;
const RECIPIENT: &str = "to=";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// After the role that ends the prompt, or after a message. A header is due, but the model may leave it out.
    Between,
    Header,
    Analysis,
    Body,
}

#[derive(Clone, Debug)]
pub(super) struct Headers {
    place: Place,
    /// The output that has not been rewritten yet.
    held: String,
}

impl Headers {
    pub fn after_prompt(prompt_end: &str) -> Self {
        let place = match prompt_end {
            _ if prompt_end.ends_with(&[ANALYSIS.open, MESSAGE].concat()) => Place::Analysis,
            _ if prompt_end.ends_with(MESSAGE) => Place::Body,
            _ => Place::Between,
        };
        Self { place, held: String::new() }
    }

    /// Whether the answer's own header is still to come.
    pub fn answer_needs_header(&self) -> bool {
        self.place != Place::Body
    }

    /// Takes more output, and appends to `out` what is now certain.
    pub fn rewrite(&mut self, text: &str, input: Input, out: &mut String) {
        self.held += text;
        while let Some((used, next)) = self.step(input, out) {
            self.held.drain(..used);
            if std::mem::replace(&mut self.place, next) == next {
                break;
            }
        }
    }

    /// Returns how many of the held bytes it has dealt with, and the place after them.
    fn step(&self, input: Input, out: &mut String) -> Option<(usize, Place)> {
        let held = self.held.as_str();
        match self.place {
            Place::Between => {
                let (start, openings) = (held.trim_start(), [START, CHANNEL, MESSAGE, RECIPIENT]);
                if openings.iter().any(|opening| start.starts_with(opening)) {
                    return Some((0, Place::Header));
                }
                let may_open =
                    held.len() <= LONGEST_HEADER && openings.iter().any(|opening| opening.starts_with(start));
                (!may_open || input != Input::Open).then_some((0, Place::Body))
            }
            Place::Header => match held.find(MESSAGE).filter(|&end| end <= LONGEST_HEADER) {
                Some(end) => Some((end + MESSAGE.len(), rewrite_header(&held[..end], out))),
                None if held.len() < LONGEST_HEADER + MESSAGE.len() && input == Input::Open => None,
                // An answer that is cut off in a header has said nothing more.
                None if held.len() <= LONGEST_HEADER && input == Input::Cut => None,
                None => {
                    let end = held.floor_char_boundary(LONGEST_HEADER);
                    *out += &held[..end];
                    Some((end, Place::Body))
                }
            },
            Place::Analysis | Place::Body => {
                let enders = [END, START, CHANNEL];
                let Some(end) = enders.iter().filter_map(|ender| held.find(ender)).min() else {
                    let may_begin = |&at: &usize| enders.iter().any(|ender| ender.starts_with(&held[at..]));
                    let certain =
                        held.rfind('<').filter(may_begin).filter(|_| input == Input::Open).unwrap_or(held.len());
                    *out += &held[..certain];
                    return Some((certain, self.place));
                };
                *out += &held[..end];
                *out += if self.place == Place::Analysis { END } else { "" };
                Some((if held[end..].starts_with(END) { end + END.len() } else { end }, Place::Between))
            }
        }
    }
}

fn rewrite_header(header: &str, out: &mut String) -> Place {
    let word_after =
        |marker: &str| header.split_once(marker)?.1.split(|next: char| next.is_whitespace() || next == '<').next();
    if let Some(recipient) = word_after(RECIPIENT).filter(|&recipient| !["", "assistant", "user"].contains(&recipient))
    {
        out.extend([HARMONY.open, recipient.strip_prefix("functions.").unwrap_or(recipient), MESSAGE]);
    } else if word_after(CHANNEL) == Some("analysis") {
        out.extend([ANALYSIS.open, MESSAGE]);
        return Place::Analysis;
    }
    Place::Body
}
