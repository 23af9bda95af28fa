//! The forms in which models write a tool call.
//!
//! A form is one [`CallForm`] record. Recognising it in a template, reading it, writing it and its grammar are all
//! derived from that record, so a family whose calls have a known [`Body`] needs only a new entry in `forms.rs`. A new
//! kind of body is a new variant, and the compiler then points at each place that must learn it.

mod arguments;
mod cursor;
mod detect;
mod forms;
mod kinds;
mod reader;
#[cfg(test)]
pub(crate) mod samples;
mod tagged;
mod value;
mod write;

pub(super) use cursor::{Cursor, Halt, Input, Step};
pub(crate) use detect::UnknownForm;
pub(crate) use forms::{FORMS, HARMONY, PLAIN_JSON};
pub(crate) use reader::name_of;
pub(super) use reader::{CallReader, Place};
pub(crate) use write::{gemma_key, in_gemma_notation, python_keyword};

/// What Gemma 4 writes on each side of a string. Nothing between two of them is escaped.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// How one family of models writes its calls. An empty marker is one that the form does not have.
#[derive(Debug, PartialEq)]
pub(crate) struct CallForm {
    pub name: &'static str,
    /// A template that does not render calls has this form if its source holds all of these. Empty for a form that is
    /// only known by rendering.
    pub signs: &'static [&'static str],
    pub open: &'static str,
    /// What some models of the family write in place of `open`.
    pub other_open: &'static str,
    pub close: &'static str,
    /// Whether the model usually leaves `open` out, and makes the call its whole answer.
    pub bare: bool,
    pub grouping: Grouping,
    /// The white space that the family writes between markers.
    pub gap: &'static str,
    pub body: Body,
}

/// How the calls of one turn are put together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grouping {
    /// Each call has its own `open` and `close`.
    Apart,
    /// One `open` and `close` hold all the calls, with this separator, or only white space, between them.
    Joined(&'static str),
    /// One `open` and `close` hold a list of the calls, between square brackets.
    List,
}

/// What stands between a form's `open` and `close`.
#[derive(Debug, PartialEq)]
pub(crate) enum Body {
    /// A JSON object with the function's `name`, its arguments under the key `arguments`, and perhaps the call's `id`.
    Object {
        arguments: &'static str,
        with_id: bool,
    },
    Named(Named),
}

/// A call that is `before_name`, the name, the id, `after_name`, the arguments and `end`.
#[derive(Debug, PartialEq)]
pub(crate) struct Named {
    pub before_name: &'static str,
    /// What introduces the id. It is read wherever it comes, and written as `id` says.
    pub before_id: &'static str,
    pub id: Id,
    pub after_name: &'static str,
    pub arguments: Notation,
    pub end: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Id {
    Absent,
    /// The id that the call's result will quote.
    Given,
    /// The call's place in its turn, from 0.
    Index,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Notation {
    Json,
    /// JSON with bare keys, and strings between [`GEMMA_QUOTE`]s.
    Gemma,
    /// Python's keyword arguments, between their round brackets.
    Python,
    Tagged(Tags),
}

/// Arguments that are each `key_open`, the key, `key_close`, `value_open`, the value and `value_close`. Strings are not
/// quoted, so only the tool's schema tells `"1"` from `1`.
#[derive(Debug, PartialEq)]
pub(crate) struct Tags {
    pub key_open: &'static str,
    pub key_close: &'static str,
    pub value_open: &'static str,
    pub value_close: &'static str,
    /// Whether a line break on each side of a value belongs to the form.
    pub padded: bool,
}

impl CallForm {
    /// Such a tag is as sure a sign of a call as the opening marker, which models leave out.
    pub fn body_opens_with_a_tag(&self) -> bool {
        matches!(&self.body, Body::Named(named) if named.before_name.starts_with('<'))
    }

    /// This form, then the others with the same opening marker, into which its models sometimes slip.
    fn with_relatives(&'static self) -> impl Iterator<Item = &'static Self> {
        let relatives = FORMS.iter().copied().filter(move |other| other.open == self.open && other.name != self.name);
        std::iter::once(self).chain(relatives)
    }

    /// The markers that a vocabulary may have as control tokens.
    pub fn markers(&'static self) -> impl Iterator<Item = &'static str> {
        let up_to_bracket = |text: &'static str| text.split_inclusive(['>', ']']).next();
        self.with_relatives().flat_map(Self::literals).filter_map(up_to_bracket)
    }

    /// All the fixed text of the form.
    fn literals(&self) -> Vec<&'static str> {
        let mut literals = vec![self.open, self.other_open, self.close];
        if let Body::Named(named) = &self.body {
            literals.extend([named.before_name, named.before_id, named.after_name, named.end]);
            match &named.arguments {
                Notation::Json | Notation::Python => {}
                Notation::Gemma => literals.push(GEMMA_QUOTE),
                Notation::Tagged(tags) => {
                    literals.extend([tags.key_open, tags.key_close, tags.value_open, tags.value_close]);
                }
            }
        }
        literals.retain(|literal| !literal.is_empty());
        literals
    }
}
