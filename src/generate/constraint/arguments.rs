//! The grammars of arguments that are not written as JSON.
//!
//! Schemas here are as [`Schema::for_grammar`](crate::generate::Schema::for_grammar) gives them: each is `{}`, `false`,
//! a lone `$ref` into the root's `$defs`, an `anyOf`, an `enum`, or one `type` with its keywords.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::lark::{Lark, Member, literal, spaced_marker};
use super::strings::StringText;
use crate::text::calls::{CallForm, GEMMA_QUOTE, Named, Tags, gemma_key, in_gemma_notation, python_keyword};
use crate::{Error, Result};

/// A key that the schema does not name is kept to characters that no form gives a meaning.
const OTHER_KEY: &str = "/[a-zA-Z0-9_.-]{1,64}/";

/// The schemas of which `schema` allows any, with no `$ref` or `anyOf` among them.
fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let (mut found, mut followed, mut pending) = (Vec::new(), HashSet::new(), vec![schema]);
    while let Some(schema) = pending.pop() {
        if let Some(target) = schema["$ref"].as_str() {
            if followed.insert(target) {
                pending.extend(root.pointer(target.trim_start_matches('#')));
            }
        } else if let Some(parts) = schema["anyOf"].as_array() {
            pending.extend(parts.iter().rev());
        } else if *schema != false {
            found.push(schema);
        }
    }
    found
}

/// The members that an object's schema names, and the schema of any others that a model may add.
struct Properties<'a> {
    named: Vec<(&'a str, &'a Value, bool)>,
    others: Option<&'a Value>,
}

impl<'a> Properties<'a> {
    fn of(object: &'a Value) -> Self {
        static ANYTHING: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| json!({}));
        let required: Vec<_> = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let others = object.get("additionalProperties").unwrap_or(&ANYTHING);
        let declared = object["properties"].as_object().into_iter().flatten().filter(|(_, schema)| **schema != false);
        let mut named: Vec<_> = declared.map(|(key, schema)| (&**key, schema, required.contains(&&**key))).collect();
        let undeclared = required.iter().filter(|key| object["properties"].get(key).is_none());
        named.extend(undeclared.map(|key| (*key, others, true)));
        // Where a schema names its members and says nothing of others, leaving them out is always valid.
        let invited = *others != false && (named.is_empty() || (*others != true && *others != *ANYTHING));
        Self { named, others: invited.then_some(others) }
    }

    /// A terminal's body for a key that is not named.
    fn other_key(&self) -> String {
        self.named.iter().fold(OTHER_KEY.to_owned(), |all, (key, ..)| format!("{all} & ~{}", literal(key)))
    }
}

fn either(bodies: Vec<String>) -> Result<String> {
    match bodies.is_empty() {
        true => Err(Error::BadInput("a part of the schema allows no value".into())),
        false => Ok(bodies.join(" | ")),
    }
}

/// Arguments between tags.
pub(super) struct Tagged<'a> {
    lark: &'a mut Lark,
    tags: &'a Tags,
    root: &'a Value,
    /// The terminal for a value's text. It holds none of the form's markers, so that it has only one reading.
    text: String,
}

impl<'a> Tagged<'a> {
    pub fn rule(lark: &'a mut Lark, form: &CallForm, named: &Named, tags: &'a Tags, root: &'a Value) -> Result<String> {
        let outer = [form.open, form.close, named.before_name, named.end];
        let text = lark.text_without(&[&outer[..], &[tags.key_open, tags.value_open, tags.value_close]].concat());
        let mut this = Self { lark, tags, root, text };
        let objects = alternatives(root, root).into_iter().map(|object| this.object(object));
        let body = either(objects.collect::<Result<_>>()?)?;
        Ok(this.lark.rule(&body))
    }

    fn object(&mut self, object: &Value) -> Result<String> {
        let Tags { key_open, key_close, value_open, .. } = *self.tags;
        let before_value = spaced_marker(value_open);
        let member = |this: &mut Self, key: String, schema: &Value| -> Result<String> {
            let key = this.lark.terminal(&format!("{} ({key}) {}", literal(key_open), literal(key_close)));
            let value = this.value(schema)?;
            Ok(this.lark.rule(&format!("WS? {key} {before_value} ({value})")))
        };
        let properties = Properties::of(object);
        let mut members = Vec::new();
        for &(key, schema, required) in &properties.named {
            members.push(Member { rule: member(self, literal(key), schema)?, required });
        }
        let others = properties.others.map(|schema| member(self, properties.other_key(), schema)).transpose()?;
        Ok(self.lark.members(members, others, ""))
    }

    /// A rule's body for a value and its closing tag.
    fn value(&mut self, schema: &Value) -> Result<String> {
        self.lark.check_size()?;
        let (mut texts, mut counted, mut in_json) = (Vec::new(), Vec::new(), Vec::new());
        for schema in alternatives(schema, self.root) {
            match (schema["enum"].as_array(), schema["type"].as_str()) {
                (Some(choices), _) => texts.extend(choices.iter().map(|choice| match choice {
                    Value::String(text) => literal(text),
                    other => literal(&other.to_string()),
                })),
                (_, Some("string")) => match StringText::new(&self.text, schema) {
                    StringText::Plain(text) => texts.push(text),
                    StringText::Counted(text) => counted.push(text),
                },
                // Some templates write these as Python does, and their models follow.
                (_, Some("null")) => texts.extend(["null", "None"].map(literal)),
                (_, Some("boolean")) => texts.extend(["true", "false", "True", "False"].map(literal)),
                (_, Some(_)) => in_json.push(schema),
                (_, None) => texts.push(self.text.clone()),
            }
        }
        let (close, mut bodies) = (literal(self.tags.value_close), Vec::new());
        if !texts.is_empty() {
            let text = self.lark.terminal(&texts.join(" | "));
            bodies.push(self.lark.terminal(&match self.tags.padded {
                true => format!(r#"("\n" {text} "\n" | {text} & ~(("\n" | ">\n") ANY | ANY "\n")) {close}"#),
                false => format!("{text} {close}"),
            }));
        }
        let pad = if self.tags.padded { r#""\n"?"# } else { "" };
        bodies.extend(counted.iter().map(|text| self.lark.shortest(&format!("{pad} ({text}) {pad} {close}"))));
        if !in_json.is_empty() {
            let json = self.lark.json(json!({ "anyOf": in_json }), self.root)?;
            bodies.push(format!(r#""\n"? {json} "\n"? {close}"#));
        }
        either(bodies)
    }
}

/// A rule for Python's keyword arguments and their brackets. Values are JSON, or Python's words for three of them.
pub(super) fn python_rule(lark: &mut Lark, root: &Value) -> Result<String> {
    let member = |lark: &mut Lark, key: String, schema: &Value| -> Result<String> {
        let mut values = vec![lark.json(schema.clone(), root)?];
        for schema in alternatives(schema, root).into_iter().filter(|schema| schema["enum"].is_null()) {
            let words = [("boolean", "True"), ("boolean", "False"), ("null", "None")].into_iter();
            let allowed = words.filter(|(kind, _)| schema["type"].is_null() || schema["type"] == *kind);
            values.extend(allowed.map(|(_, word)| literal(word)));
        }
        let key = lark.terminal(&format!(r#"({key}) "=""#));
        Ok(lark.rule(&format!("{key} ({})", values.join(" | "))))
    };
    let mut objects = Vec::new();
    for properties in alternatives(root, root).into_iter().map(Properties::of) {
        let mut members = Vec::new();
        for &(key, schema, required) in &properties.named {
            members.push(Member { rule: member(lark, literal(&python_keyword(key)), schema)?, required });
        }
        let others = properties.others.map(|schema| member(lark, properties.other_key(), schema)).transpose()?;
        objects.push(lark.members(members, others, r#""," " "?"#));
    }
    Ok(lark.rule(&format!(r#""(" ({}) ")""#, either(objects)?)))
}

/// Arguments in Gemma's notation.
pub(super) struct Gemma<'a> {
    lark: &'a mut Lark,
    root: &'a Value,
    /// The terminal for a string's text.
    text: String,
    /// The rule of each schema that has been met, by its address, since schemas can refer to themselves.
    rules: HashMap<*const Value, String>,
    /// Schemas whose rules are named and not yet defined. A list keeps the stack flat however long their chain is.
    pending: Vec<(String, &'a Value)>,
}

impl<'a> Gemma<'a> {
    pub fn rule(lark: &'a mut Lark, root: &'a Value) -> Result<String> {
        let text = lark.text_without(&[GEMMA_QUOTE]);
        let mut this = Self { lark, root, text, rules: HashMap::new(), pending: Vec::new() };
        let rule = this.value(root);
        while let Some((name, schema)) = this.pending.pop() {
            this.lark.check_size()?;
            let bodies = alternatives(schema, root).into_iter().map(|schema| this.body(schema));
            let body = either(bodies.collect::<Result<_>>()?)?;
            this.lark.define(&name, &body);
        }
        Ok(rule)
    }

    fn value(&mut self, schema: &'a Value) -> String {
        let rule = self.rules.entry(schema).or_insert_with(|| {
            let name = self.lark.name();
            self.pending.push((name.clone(), schema));
            name
        });
        rule.clone()
    }

    fn body(&mut self, schema: &'a Value) -> Result<String> {
        if let Some(choices) = schema["enum"].as_array() {
            let written = |choice: &Value| literal(&in_gemma_notation(&choice.to_string(), GEMMA_QUOTE));
            return either(choices.iter().map(written).collect());
        }
        Ok(match schema["type"].as_str() {
            Some("string") => self.string(schema),
            Some("array") => self.array(schema),
            Some("object") => self.object(schema),
            Some(_) => self.lark.json(schema.clone(), self.root)?,
            None => {
                let scalar = self.lark.json(json!({ "type": ["number", "boolean", "null"] }), self.root)?;
                [scalar, self.string(schema), self.array(schema), self.object(schema)].join(" | ")
            }
        })
    }

    fn string(&mut self, schema: &Value) -> String {
        let quote = literal(GEMMA_QUOTE);
        let (StringText::Plain(text) | StringText::Counted(text)) = StringText::new(&self.text, schema);
        self.lark.shortest(&format!("{quote} ({text}) {quote}"))
    }

    fn array(&mut self, schema: &'a Value) -> String {
        let count = |keyword: &str| schema[keyword].as_u64().map(|count| count as usize);
        let (least, most) = (count("minItems").unwrap_or(0), count("maxItems").unwrap_or(usize::MAX));
        let prefix = schema["prefixItems"].as_array().map_or(&[][..], |prefix| &prefix[..prefix.len().min(most)]);
        let comma = |index| if index == 0 { "" } else { r#""," " "?"# };
        let optional = |index| if index < least { "" } else { "?" };

        // The rule is built from the last item to the first, since each may come only if the one before it has.
        let mut rest = String::new();
        if schema["items"] != false && most > prefix.len() {
            let (item, index) = (self.value(&schema["items"]), prefix.len());
            let more = if most == usize::MAX { String::new() } else { (most - index - 1).to_string() };
            let repeated = match more.as_str() {
                "0" => String::new(),
                _ => format!("({} {item}){{{},{more}}}", comma(1), least.saturating_sub(index + 1)),
            };
            rest = self.lark.rule(&format!("({} {item} {repeated}){}", comma(index), optional(index)));
        }
        for (index, item) in prefix.iter().enumerate().rev() {
            let item = self.value(item);
            rest = self.lark.rule(&format!("({} {item} {rest}){}", comma(index), optional(index)));
        }
        format!(r#""[" {rest} "]""#)
    }

    fn object(&mut self, schema: &'a Value) -> String {
        let member = |this: &mut Self, key: String, schema| {
            let (key, value) = (this.lark.terminal(&format!(r#"({key}) ":""#)), this.value(schema));
            this.lark.rule(&format!(r#"{key} " "? {value}"#))
        };
        let properties = Properties::of(schema);
        let mut members = Vec::new();
        for &(key, schema, required) in &properties.named {
            members.push(Member { rule: member(self, literal(&gemma_key(key, GEMMA_QUOTE)), schema), required });
        }
        let others = properties.others.map(|schema| member(self, properties.other_key(), schema));
        format!(r#""{{" {} "}}""#, self.lark.members(members, others, r#""," " "?"#))
    }
}
