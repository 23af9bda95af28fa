//! Writing a grammar in llguidance's dialect of Lark.
//!
//! Its lexer never goes back: while a longer terminal can still match, a shorter one that has ended is forgotten. Text
//! that can compete with free text is therefore written as one terminal, not as a rule.

use serde_json::{Value, json};

use crate::{Error, Result};

/// With no bound on white space, a small model can write it for ever.
const SPACE: &str = r"[ \n\t]{1,20}";
/// Each argument that stands between tags repeats its tool's definitions, so a grammar can outgrow its request.
const LONGEST_GRAMMAR: usize = 4 << 20;

/// The definitions so far. `WS` is white space, and `ANY` is any text.
pub(super) struct Lark {
    text: String,
    names: usize,
}

impl Lark {
    pub fn new() -> Self {
        Self { text: format!("WS: /{SPACE}/\nANY: /(?s:.*)/\n"), names: 0 }
    }

    /// A name for a rule that [`define`](Self::define) will give its body.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        let name = self.name().to_uppercase();
        self.define(&name, body);
        name
    }

    /// A terminal that ends as soon as it matches.
    pub fn shortest(&mut self, body: &str) -> String {
        let (terminal, name) = (self.terminal(body), self.name());
        self.define(&format!("{name}[lazy]"), &terminal);
        name
    }

    /// A terminal for any text that holds none of `markers`.
    pub fn text_without(&mut self, markers: &[&str]) -> String {
        let markers: Vec<_> = markers.iter().filter(|marker| !marker.is_empty()).map(|text| literal(text)).collect();
        self.terminal(&format!("ANY & ~(ANY ({}) ANY)", markers.join(" | ")))
    }

    /// A rule for JSON that follows `schema`, which is a part of `root` or the whole of it.
    pub fn json(&mut self, mut schema: Value, root: &Value) -> Result<String> {
        if let Some(definitions) = root.get("$defs").filter(|_| schema.to_string().contains("\"$ref\"")) {
            schema["$defs"] = definitions.clone();
        }
        schema["x-guidance"] = root.get("x-guidance").cloned().unwrap_or_else(|| json!({}));
        schema["x-guidance"]["whitespace_pattern"] = SPACE.into();
        self.check_size()?;
        Ok(self.rule(&format!("%json {schema}")))
    }

    /// To be called before each piece of work that a `$ref` can multiply.
    pub fn check_size(&self) -> Result<()> {
        match self.text.len() > LONGEST_GRAMMAR {
            true => {
                Err(Error::BadInput(format!("the tools' grammar is past the limit of {} MB", LONGEST_GRAMMAR >> 20)))
            }
            false => Ok(()),
        }
    }

    /// A rule for the `members` of an object, each at most once, with `separator` between them. `others`, if given,
    /// may come any number of times.
    pub fn members(&mut self, mut members: Vec<Member>, others: Option<String>, separator: &str) -> String {
        if members.is_empty() {
            return self.rule(&others.map_or(literal(""), |other| format!("({other} ({separator} {other})*)?")));
        }
        if members.len() > u64::BITS as usize {
            return self.members_in_order(&members, separator);
        }
        // Models do not keep to the schema's order, so the rule carries one bit for each member that has come.
        members.sort_by_key(|member| !member.required);
        let required = members.iter().filter(|member| member.required).count();
        let later = self.name();
        let (mut first_bodies, mut later_bodies) = match required {
            0 => (vec![literal("")], vec![literal("")]),
            _ => (Vec::new(), vec![format!("\"\" %if is_ones([0:{required}])")]),
        };
        for (bit, Member { rule, .. }) in members.iter().enumerate() {
            first_bodies.push(format!("{rule} {later}::{:#x}", 1u64 << bit));
            later_bodies.push(format!("{separator} {rule} {later}::set_bit({bit}) %if bit_clear({bit})"));
        }
        if let Some(other) = others {
            first_bodies.push(format!("{other} {later}::0x0"));
            later_bodies.push(format!("{separator} {other} {later}::_"));
        }
        self.define(&format!("{later}::_"), &later_bodies.join("\n | "));
        self.rule(&first_bodies.join(" | "))
    }

    fn members_in_order(&mut self, members: &[Member], separator: &str) -> String {
        // The rules for the members from one on: when none has come before them, and when some have.
        let (mut first, mut later) = (literal(""), literal(""));
        for Member { rule, required } in members.iter().rev() {
            let or_skipped = |rest: &str| if *required { String::new() } else { format!(" | {rest}") };
            first = self.rule(&format!("{rule} {later}{}", or_skipped(&first)));
            later = self.rule(&format!("{separator} {rule} {later}{}", or_skipped(&later)));
        }
        first
    }

    /// The grammar whose whole is `start`.
    pub fn with_start(&self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }
}

pub(super) struct Member {
    pub rule: String,
    pub required: bool,
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// A literal, or nothing for a marker that the form does not have.
pub(super) fn marker(text: &str) -> String {
    if text.is_empty() { String::new() } else { literal(text) }
}

/// As [`marker`], with any white space before it.
pub(super) fn spaced_marker(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("WS? {}", literal(text)) }
}
