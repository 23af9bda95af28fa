//! Finding out which form of call a template uses.

use std::fmt;

use serde_json::{Value, json};

use super::forms::UNREAD;
use super::{Body, CallForm, CallReader, Cursor, FORMS, Grouping, HARMONY, Named, Notation, Place};
use crate::text::reply::REASONING;
use crate::text::{ChatOptions, Message, ToolCall};
use crate::{Error, Result};

const QUESTION: &str = "Probe the template.";
const TOOL: &str = "probe_tool";
const TEXT_ARGUMENT: &str = "probe_text";
/// How many characters of a call that cannot be read are quoted in the refusal.
const LONGEST_QUOTATION: usize = 120;

/// Why a template's calls cannot be read.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum UnknownForm {
    /// It has a form with no record, which has this name or looks like this.
    Unread(String),
    /// Nothing in it shows a form.
    Absent,
}

impl fmt::Display for UnknownForm {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unread(form) => write!(
                formatter,
                "the model's form of tool call ({form}) is not supported; leave the tools out, or use another model"
            ),
            Self::Absent => write!(formatter, "this model's form of call is unknown, so set tool_choice"),
        }
    }
}

impl From<UnknownForm> for Error {
    fn from(unknown: UnknownForm) -> Self {
        Self::Unsupported(unknown.to_string())
    }
}

type Render<'a> = &'a dyn Fn(&[Message], &ChatOptions) -> Result<String>;

impl CallForm {
    /// The form in which `render` writes a call, or, if it writes none, the form that the Jinja `source` asks for.
    pub fn of(source: &str, render: Render) -> Result<&'static Self, UnknownForm> {
        if HARMONY.is_shown_by(source) {
            return Ok(&HARMONY);
        }
        let Some(probe) = Probe::new(render) else { return Self::by_signs(source) };
        let find = |fits: fn(&Probe, &'static Self) -> bool| FORMS.iter().copied().find(|form| fits(&probe, form));
        let found = find(Probe::is_written_in).or_else(|| find(Probe::is_read_as));
        found.ok_or_else(|| UnknownForm::Unread(unread_name(source).unwrap_or_else(|| probe.quotation())))
    }

    /// The form that the Jinja `source` shows.
    pub(in crate::text) fn by_signs(source: &str) -> Result<&'static Self, UnknownForm> {
        if let Some(name) = unread_name(source) {
            return Err(UnknownForm::Unread(name));
        }
        let form = Self::first_with_signs(source).ok_or(UnknownForm::Absent)?;
        let examples: Vec<_> = form.examples(source).collect();
        match examples.first() {
            Some(first) if !examples.iter().any(|example| form.resembles(example)) => {
                Err(UnknownForm::Unread(quote(&format!("{}{first}{}", form.open, form.close))))
            }
            _ => Ok(form),
        }
    }

    pub(in crate::text) fn first_with_signs(source: &str) -> Option<&'static Self> {
        std::iter::once(&HARMONY).chain(FORMS).find(|form| form.is_shown_by(source))
    }

    pub(in crate::text) fn is_shown_by(&self, source: &str) -> bool {
        !self.signs.is_empty() && self.signs.iter().all(|sign| source.contains(sign))
    }

    /// What `source` puts between the form's markers. Many forms share `<tool_call>`, and differ only inside it.
    fn examples<'a>(&self, source: &'a str) -> impl Iterator<Item = &'a str> {
        let inside = source.split(self.open).skip(1).filter_map(|after| Some(after.split_once(self.close)?.0));
        inside.filter(|example| example.contains(['<', '{', '(', '[', '=', ':']))
    }

    fn resembles(&self, example: &str) -> bool {
        match &self.body {
            Body::Object { .. } => example.contains("name") && example.contains("arguments") && example.contains('{'),
            Body::Named(named) if matches!(named.arguments, Notation::Tagged(_) | Notation::Python) => true,
            Body::Named(_) => example.contains('{'),
        }
    }
}

fn unread_name(source: &str) -> Option<String> {
    UNREAD.iter().find(|(sign, _)| source.contains(sign)).map(|(_, name)| (*name).to_owned())
}

fn quote(call: &str) -> String {
    let words = call.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("`{}`", words.chars().take(LONGEST_QUOTATION).collect::<String>())
}

/// A call, and what a template wrote for it and for a plain answer, each from the end of the question on.
struct Probe {
    tools: Vec<Value>,
    call: ToolCall,
    with_call: String,
    without_call: [String; 2],
}

impl Probe {
    /// Nothing if the template leaves calls out, or only dumps the API's own JSON, which shows no form.
    fn new(render: Render) -> Option<Self> {
        // The keys are in alphabetical order, since some templates sort them.
        let properties = json!({
            "count": { "type": "integer", "description": "A number." },
            "label": { "type": "string", "description": "A word." },
        });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["count", "label"] });
        let function = json!({ "name": TOOL, "description": "A probe.", "parameters": parameters });
        let tools = vec![json!({ "type": "function", "function": function })];
        let call = ToolCall::new("a1b2c3d4e", TOOL, format!(r#"{{"count":3,"label":"{TEXT_ARGUMENT}"}}"#));
        let after_question = |later: &[Message], add_generation_prompt| {
            let options = ChatOptions { tools: tools.clone(), add_generation_prompt, ..ChatOptions::default() };
            let text = render(&[&[Message::user(QUESTION)], later].concat(), &options).ok()?;
            Some(text.rsplit_once(QUESTION)?.1.to_owned())
        };

        let calling = Message { tool_calls: vec![call.clone()], ..Message::assistant("") };
        let result = Message { name: Some(TOOL.into()), ..Message::tool(&call.id, "Done.") };
        let turns = [calling, result];
        let with_call = after_question(&turns[..1], false).or_else(|| after_question(&turns, true))?;
        let is_dump = essence(&with_call).replace('\'', "\"").contains("\"function\":{");
        let without_call = [after_question(&[Message::assistant("Done.")], false), after_question(&[], true)];
        (with_call.contains(TEXT_ARGUMENT) && !is_dump).then(|| Self {
            tools,
            call,
            with_call,
            without_call: without_call.map(Option::unwrap_or_default),
        })
    }

    /// Whether the template wrote just what `form` does. A parser is too forgiving to tell related forms apart.
    fn is_written_in(&self, form: &CallForm) -> bool {
        let (rendered, written) = (essence(&self.with_call), essence(&form.write(std::slice::from_ref(&self.call))));
        rendered.split_once(&written).is_some_and(|(before, _)| {
            let before = before.strip_suffix(form.open).filter(|_| form.bare).unwrap_or(before);
            self.is_plain_opening(before)
        })
    }

    /// Whether the template wrote the values of `form` in its own way, as with other quotes or keys in another order.
    fn is_read_as(&self, form: &'static CallForm) -> bool {
        let rendered = essence(&self.with_call);
        let Some(start) = rendered.find(form.open).or(rendered.find('{').filter(|_| form.bare)) else { return false };
        let mut cursor = Cursor::whole(&rendered[start..]);
        let is_list = cursor.rest().trim_start_matches(form.open).starts_with('[');
        matches!(form.body, Body::Object { .. } | Body::Named(Named { arguments: Notation::Python, .. }))
            && is_list == (form.grouping == Grouping::List)
            && self.is_plain_opening(&rendered[..start])
            && CallReader::new(form, Place::Marked).read(&mut cursor, &self.tools).as_ref() == Ok(&self.call.function)
            && cursor.rest().trim_start_matches(']').starts_with(form.close)
    }

    /// Whether `before` a call there is nothing that a plain answer would not have, and so no marker of another form.
    fn is_plain_opening(&self, before: &str) -> bool {
        self.without_call.iter().any(|plain| essence(plain).starts_with(before))
    }

    /// The rendered call, from about where it differs from a plain answer.
    fn quotation(&self) -> String {
        let mut pairs = self.with_call.char_indices().zip(self.without_call[0].chars());
        let differs = pairs.find(|((_, first), second)| first != second).map_or(0, |((at, _), _)| at);
        let in_marker = self.with_call[..differs].rfind(['<', '>']).filter(|&at| self.with_call[at..].starts_with('<'));
        quote(&self.with_call[in_marker.unwrap_or(differs)..])
    }
}

/// `text` without white space or empty reasoning, in which templates of one form differ.
fn essence(text: &str) -> String {
    REASONING.iter().fold(text.split_whitespace().collect(), |text: String, form| {
        text.replace(&[form.open, form.label].concat(), "").replace(form.close, "")
    })
}
