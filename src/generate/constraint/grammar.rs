//! The grammar of a whole answer: its reasoning, and then its calls in the model's own form, or its JSON.

use serde_json::{Value, json};

use super::arguments::{Gemma, Tagged, python_rule};
use super::lark::{Lark, literal, marker, spaced_marker};
use crate::Result;
use crate::text::ReasoningForm;
use crate::text::calls::{Body, CallForm, Grouping, HARMONY, Id, Named, Notation};
use crate::text::harmony::{CHANNEL, CONSTRAIN, MESSAGE, START};

/// A tool that may be called, with its arguments' schema as llguidance takes it.
pub(super) struct Callable<'a> {
    pub name: &'a str,
    pub schema: Value,
}

/// What an answer may be if it is not a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Otherwise<'a> {
    Nothing,
    /// Any text, which may also come before the calls.
    Prose,
    Json(&'a Value),
}

pub(super) struct Grammar {
    lark: Lark,
    /// The rule for all that follows the reasoning.
    answer: String,
    /// What stands between the end of the reasoning and that.
    after_reasoning: String,
}

impl Grammar {
    /// `has_header` says that the answer starts with one of Harmony's.
    pub fn new(
        calls: Option<(&CallForm, &[Callable])>,
        parallel: bool,
        otherwise: Otherwise,
        has_header: bool,
    ) -> Result<Self> {
        let (mut lark, mut bodies) = (Lark::new(), Vec::new());
        if let Some((form, tools)) = calls {
            bodies.push(Calls { lark: &mut lark, form, parallel, otherwise }.body(tools)?);
        }
        if let Otherwise::Json(schema) = otherwise {
            let header =
                has_header.then(|| lark.terminal(&format!("{} {}", literal(&format!("{CHANNEL}final")), header_end())));
            bodies.push(format!("{} {}", header.unwrap_or_default(), lark.json(schema.clone(), schema)?));
        }
        let answer = lark.rule(&bodies.join(" | "));
        let after_reasoning = if has_header { literal(&format!("{START}assistant")) } else { "WS?".to_owned() };
        Ok(Self { lark, answer, after_reasoning })
    }

    /// The answer with no reasoning. `spaced` allows white space before it, as a model writes after a marker.
    pub fn direct(&self, spaced: bool) -> String {
        self.lark.with_start(&format!("{} {}", if spaced { "WS?" } else { "" }, self.answer))
    }

    /// Reasoning, which is any text up to its closing marker, and then the answer.
    pub fn after_reasoning(&mut self, form: &ReasoningForm, is_open: bool) -> String {
        let opening = if is_open { String::new() } else { format!("WS? {}", literal(form.open)) };
        let reasoning = self.lark.shortest(&format!("{opening} ANY {}", literal(form.close)));
        self.lark.with_start(&format!("{reasoning} {} {}", self.after_reasoning, self.answer))
    }
}

struct Calls<'a> {
    lark: &'a mut Lark,
    form: &'a CallForm,
    parallel: bool,
    otherwise: Otherwise<'a>,
}

impl Calls<'_> {
    fn body(mut self, tools: &[Callable]) -> Result<String> {
        let calls = tools.iter().map(|tool| self.call(tool)).collect::<Result<Vec<_>>>()?;
        let call = self.lark.rule(&calls.join(" | "));
        let (open, close) = (marker(self.form.open), spaced_marker(self.form.close));
        let before_name = match &self.form.body {
            Body::Named(named) => named.before_name,
            Body::Object { .. } => "",
        };
        let whole_call = format!("WS? {} {call}", marker(before_name));
        let more = |body: String| if self.parallel { format!("({body})*") } else { String::new() };

        // All that follows the first call, and then all that follows the first opening marker.
        let after_first = match self.form.grouping {
            Grouping::Apart => format!("{close} {}", more(format!("WS? {open} {whole_call} {close}"))),
            Grouping::Joined(separator) => {
                format!("{} {close}", more(format!("WS? {} {whole_call}", marker(separator))))
            }
            Grouping::List => format!(r#"{} WS? "]" {close}"#, more(format!(r#"WS? "," {whole_call}"#))),
        };
        let after_first = self.lark.rule(&format!("{after_first} WS?"));
        let bracket = if self.form.grouping == Grouping::List { r#"WS? "[""# } else { "" };
        let after_open = format!("{bracket} {whole_call} {after_first}");

        let openers = [self.form.open, self.form.other_open].into_iter().filter(|open| !open.is_empty());
        // Harmony's recipient may also come before its channel.
        let early_recipient = (*self.form == HARMONY).then_some(" to=functions.");
        let openers: Vec<_> = openers.chain(early_recipient).map(literal).collect();
        let mut bodies = Vec::from_iter(self.form.bare.then(|| format!("{call} {after_first}")));
        let lead = self.prose(tools);
        if !openers.is_empty() {
            bodies.push(format!("{} {after_open}", self.ending_in(&lead, &openers.join(" | "))));
        }
        if self.form.body_opens_with_a_tag() {
            bodies.push(format!("{} {call} {after_first}", self.ending_in(&lead, &literal(before_name))));
        }
        bodies.extend(lead.map(|prose| format!("{prose}?")));
        Ok(bodies.join(" | "))
    }

    /// The terminal for text that is not a call, if any is allowed.
    fn prose(&mut self, tools: &[Callable]) -> Option<String> {
        let names: Vec<_> = tools.iter().map(|tool| literal(&Value::from(tool.name).to_string())).collect();
        (self.otherwise == Otherwise::Prose).then(|| match self.form.bare {
            true => self.lark.terminal(&format!("ANY & ~(WS? {OBJECT_HEAD} ({}) ANY)", names.join(" | "))),
            false => "ANY".to_owned(),
        })
    }

    /// The first of `markers`, with any prose before it.
    fn ending_in(&mut self, prose: &Option<String>, markers: &str) -> String {
        match prose {
            Some(prose) => self.lark.shortest(&format!("({prose} ({markers})) & {prose}")),
            None => format!("({markers})"),
        }
    }

    /// A rule for one call, from after its `before_name`.
    fn call(&mut self, tool: &Callable) -> Result<String> {
        let body = match &self.form.body {
            Body::Object { arguments, with_id } => self.object(tool, arguments, *with_id)?,
            Body::Named(named) => self.named(tool, named)?,
        };
        Ok(self.lark.rule(&body))
    }

    fn object(&mut self, Callable { name, schema }: &Callable, key: &str, with_id: bool) -> Result<String> {
        if self.form.bare && matches!(self.otherwise, Otherwise::Json(_)) {
            // A bare call begins as a JSON answer may, so both must be cut into the same terminals.
            let mut arguments = schema.clone();
            arguments.as_object_mut().map(|keywords| keywords.shift_remove("$defs"));
            let properties = json!({ "name": { "enum": [name] }, key: arguments });
            let call = json!({
                "type": "object", "properties": properties, "required": ["name", key], "additionalProperties": false,
            });
            return self.lark.json(call, schema);
        }
        let name = literal(&Value::from(*name).to_string());
        let key = r#"("\"arguments\"" | "\"parameters\"")"#;
        let head = self.lark.terminal(&format!(r#"WS? {OBJECT_HEAD} {name} WS? "," WS? {key} WS? ":""#));
        let id = if with_id { r#"(WS? "," WS? "\"id\"" WS? ":" WS? /"[a-zA-Z0-9]{9}"/)?"# } else { "" };
        Ok(format!(r#"{head} WS? {} {id} WS? "}}""#, self.lark.json(schema.clone(), schema)?))
    }

    fn named(&mut self, Callable { name, schema }: &Callable, named: &Named) -> Result<String> {
        let id = match named.id {
            _ if named.before_id.is_empty() => String::new(),
            Id::Index => format!("{} /[0-9]{{1,4}}/", literal(named.before_id)),
            Id::Absent | Id::Given => format!("({} /[a-zA-Z0-9]{{1,32}}/)?", literal(named.before_id)),
        };
        let after_name = match *self.form == HARMONY {
            true => format!("{}? {}", literal(&format!("{CHANNEL}commentary")), header_end()),
            false => marker(named.after_name),
        };
        let head = self.lark.terminal(&format!("{} {id} {after_name}", literal(name)));
        let arguments = match &named.arguments {
            Notation::Json => format!("WS? {}", self.lark.json(schema.clone(), schema)?),
            Notation::Gemma => Gemma::rule(self.lark, schema)?,
            Notation::Python => python_rule(self.lark, schema)?,
            Notation::Tagged(tags) => Tagged::rule(self.lark, self.form, named, tags, schema)?,
        };
        Ok(format!("{head} {arguments} {}", spaced_marker(named.end)))
    }
}

/// The end of one of Harmony's headers, which may say that JSON follows.
fn header_end() -> String {
    format!(r#"(" "? {}? "json")? {}"#, literal(CONSTRAIN), literal(MESSAGE))
}

/// What comes before the tool's name in a call that is a JSON object.
const OBJECT_HEAD: &str = r#""{" WS? "\"name\"" WS? ":" WS?"#;
