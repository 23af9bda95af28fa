//! Writing calls as a model would, for templates that do not render them.

use std::fmt::Write;

use super::value::{self, quoted};
use super::{Body, CallForm, GEMMA_QUOTE, Grouping, Id, Named, Notation, Tags};
use crate::text::ToolCall;

/// What is done to each of the form's own markers.
type Rewrite<'a> = &'a dyn Fn(&str) -> String;

impl CallForm {
    /// The calls of one turn.
    pub fn write(&self, calls: &[ToolCall]) -> String {
        self.write_marked(calls, &str::to_owned)
    }

    /// As [`write`](Self::write), with `rewrite` applied to the form's markers, and never to names or arguments.
    pub fn write_marked(&self, calls: &[ToolCall], rewrite: Rewrite) -> String {
        let (open, close, gap) = (rewrite(if self.bare { "" } else { self.open }), rewrite(self.close), self.gap);
        let wrap = |inside: String| format!("{open}{gap}{inside}{gap}{close}");
        let bodies = calls.iter().enumerate().map(|(index, call)| self.write_body(call, index, rewrite));
        match self.grouping {
            _ if calls.is_empty() => String::new(),
            Grouping::Apart => bodies.map(wrap).collect::<Vec<_>>().join(gap),
            Grouping::Joined(separator) => wrap(bodies.collect::<Vec<_>>().join(&format!("{separator}{gap}"))),
            Grouping::List => wrap(format!("[{}]", bodies.collect::<Vec<_>>().join(", "))),
        }
    }

    fn write_body(&self, call: &ToolCall, index: usize, rewrite: Rewrite) -> String {
        let name = &call.function.name;
        let json = Some(call.function.arguments.trim()).filter(|json| !json.is_empty()).unwrap_or("{}");
        match &self.body {
            Body::Object { arguments, with_id } => {
                let id = if *with_id { format!(", \"id\": {}", quoted(&call.id)) } else { String::new() };
                format!("{{\"name\": {}, \"{arguments}\": {json}{id}}}", quoted(name))
            }
            Body::Named(Named { before_name, before_id, id, after_name, arguments, end }) => {
                let id = match id {
                    Id::Absent => String::new(),
                    Id::Given => rewrite(before_id) + &call.id,
                    Id::Index => format!("{}{index}", rewrite(before_id)),
                };
                let arguments = match (arguments, value::read_whole(json).filter(|json| json.starts_with('{'))) {
                    (Notation::Gemma, Some(json)) => in_gemma_notation(&json, &rewrite(GEMMA_QUOTE)),
                    (Notation::Python, Some(json)) => as_keywords(&json),
                    (Notation::Tagged(tags), Some(json)) => between_tags(&json, tags, self.gap, rewrite),
                    // Arguments that are no object cannot be put in the form, and are kept as they are.
                    (Notation::Json, _) | (_, None) => json.to_owned(),
                };
                format!("{}{name}{id}{}{arguments}{}", rewrite(before_name), rewrite(after_name), rewrite(end))
            }
        }
    }
}

/// The first value of `json`, and what follows it.
fn split_value<T: serde::de::DeserializeOwned>(json: &str) -> Option<(T, &str)> {
    let mut values = serde_json::Deserializer::from_str(json).into_iter();
    Some((values.next()?.ok()?, &json[values.byte_offset()..]))
}

/// `json` is compact, so a string is a key exactly when a colon follows it.
pub(crate) fn in_gemma_notation(mut json: &str, quote: &str) -> String {
    let mut written = String::new();
    while let Some(start) = json.find('"')
        && let Some((text, rest)) = split_value::<String>(&json[start..])
    {
        written += &json[..start];
        written += &if rest.starts_with(':') { gemma_key(&text, quote) } else { [quote, &text, quote].concat() };
        json = rest;
    }
    written + json
}

/// A key is bare unless it holds something that would end it.
pub(crate) fn gemma_key(key: &str, quote: &str) -> String {
    let plain = !key.is_empty() && key.trim() == key && key.chars().all(value::is_bare_key_char);
    if plain { key.to_owned() } else { [quote, key, quote].concat() }
}

/// The keys of `json`, and the text of each one's value. It is a compact object, so one character stands before each.
fn members(mut json: &str) -> impl Iterator<Item = (String, &str)> {
    std::iter::from_fn(move || {
        let (key, after_key) = split_value::<String>(&json[1..])?;
        (_, json) = split_value::<serde::de::IgnoredAny>(&after_key[1..])?;
        Some((key, &after_key[1..after_key.len() - json.len()]))
    })
}

fn between_tags(json: &str, tags: &Tags, gap: &str, rewrite: Rewrite) -> String {
    let (mut written, pad) = (gap.to_owned(), if tags.padded { "\n" } else { "" });
    let [key_open, key_close, value_open, value_close] =
        [tags.key_open, tags.key_close, tags.value_open, tags.value_close].map(rewrite);
    for (key, value) in members(json) {
        let value = serde_json::from_str(value).unwrap_or_else(|_| value.to_owned());
        let _ = write!(written, "{key_open}{key}{key_close}{value_open}{pad}{value}{pad}{value_close}{gap}");
    }
    written
}

fn as_keywords(json: &str) -> String {
    let argument = |(key, value): (String, &str)| {
        let value = [("true", "True"), ("false", "False"), ("null", "None")]
            .into_iter()
            .find_map(|(in_json, in_python)| (value == in_json).then_some(in_python))
            .unwrap_or(value);
        format!("{}={value}", python_keyword(&key))
    };
    format!("({})", members(json).map(argument).collect::<Vec<_>>().join(", "))
}

/// A name is bare unless it holds something that would end it.
pub(crate) fn python_keyword(key: &str) -> String {
    let plain = !key.is_empty() && key.trim() == key && key.chars().all(value::is_keyword_char);
    if plain { key.to_owned() } else { quoted(key) }
}
