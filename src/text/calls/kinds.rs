//! The types that a tool's schema gives an argument, however the schema says so.

use serde_json::Value;

const NULL: u8 = 1;
const BOOLEAN: u8 = 2;
const INTEGER: u8 = 4;
const FRACTION: u8 = 8;
const ARRAY: u8 = 16;
const OBJECT: u8 = 32;
const STRING: u8 = 64;
/// Set beside `STRING` when any text at all will do.
const ANY_STRING: u8 = 128;
const ALL: u8 = u8::MAX;

/// References can form cycles and share parts, so a walk stops at this depth, and after this many schemas.
const DEEPEST_SCHEMA: usize = 32;
const MOST_SCHEMAS: usize = 4096;

#[derive(Clone, Debug)]
pub(super) struct Kinds {
    bits: u8,
    /// The strings that an `enum` or `const` names.
    strings: Vec<String>,
    /// Whether the tool names the argument among its `properties`.
    pub declared: bool,
}

impl Kinds {
    /// The types of the argument `key` of a tool whose schema is `parameters`.
    pub fn of(parameters: &Value, key: &str) -> Self {
        let mut walk = Walk { root: parameters, key, visits: 0, strings: Vec::new(), declared: false };
        let bits = walk.combine(parameters, 0, Walk::argument_of).unwrap_or(ALL);
        Self { bits, strings: walk.strings, declared: walk.declared }
    }

    pub fn allow_string(&self) -> bool {
        self.bits & STRING != 0
    }

    /// Whether the type of the JSON value `json` is one of these.
    pub fn allow(&self, json: &str) -> bool {
        self.bits & kind_of(json) != 0
    }

    /// Whether unquoted text is a string whatever else it looks like, null apart.
    pub fn prefer_string(&self) -> bool {
        self.bits != ALL && (self.bits & ANY_STRING != 0 || self.bits & !NULL == STRING)
    }

    /// Whether unquoted `text`, which also reads as the JSON value `json`, means that value.
    pub fn read_as(&self, text: &str, json: &str) -> bool {
        if self.strings.iter().any(|string| string == text) {
            return false;
        }
        match kind_of(json) {
            _ if !self.allow_string() => true,
            STRING => self.bits == ALL && text.trim_start().starts_with('"'),
            NULL => self.allow(json),
            _ => self.allow(json) && !self.prefer_string(),
        }
    }
}

fn kind_of(json: &str) -> u8 {
    match json.as_bytes().first() {
        Some(b'n') => NULL,
        Some(b't' | b'f') => BOOLEAN,
        Some(b'[') => ARRAY,
        Some(b'{') => OBJECT,
        Some(b'"') => STRING,
        _ if json.parse::<f64>().is_ok_and(|number| number.fract() == 0.0) => INTEGER,
        _ => FRACTION,
    }
}

/// Hand-written schemas also use Python's names, and Google's use capitals.
fn named_kinds(name: &str) -> u8 {
    match name.to_ascii_lowercase().as_str() {
        "null" => NULL,
        "boolean" | "bool" => BOOLEAN,
        "integer" | "int" => INTEGER,
        "number" | "float" => INTEGER | FRACTION,
        "array" | "list" => ARRAY,
        "object" | "dict" => OBJECT,
        "string" | "str" => STRING | ANY_STRING,
        _ => ALL,
    }
}

struct Walk<'a> {
    root: &'a Value,
    key: &'a str,
    visits: usize,
    strings: Vec<String>,
    declared: bool,
}

/// What one schema says by its own keywords, or nothing if it is silent.
type Own<'a> = fn(&mut Walk<'a>, &'a Value, usize) -> Option<u8>;

impl<'a> Walk<'a> {
    /// What `own` finds in `schema` and in the schemas that it refers to or is made of.
    fn combine(&mut self, schema: &'a Value, depth: usize, own: Own<'a>) -> Option<u8> {
        self.visits += 1;
        if depth > DEEPEST_SCHEMA || self.visits > MOST_SCHEMAS {
            return None;
        }
        let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten().take(MOST_SCHEMAS);
        let target = schema["$ref"].as_str().and_then(|target| self.resolve(target));
        let mut demands = vec![own(self, schema, depth)];
        demands.extend(target.into_iter().chain(list("allOf")).map(|part| self.combine(part, depth + 1, own)));
        for keyword in ["anyOf", "oneOf"] {
            demands.push(list(keyword).filter_map(|part| self.combine(part, depth + 1, own)).reduce(|a, b| a | b));
        }
        let bits = demands.into_iter().flatten().reduce(|a, b| a & b)?;
        Some(if schema["nullable"] == true { bits | NULL } else { bits })
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        self.root.pointer(&percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
    }

    fn argument_of(&mut self, object: &'a Value, depth: usize) -> Option<u8> {
        let declared = object["properties"].get(self.key);
        self.declared |= declared.is_some();
        let schema = declared.or(object.get("additionalProperties").filter(|others| others.is_object()))?;
        self.combine(schema, depth + 1, Self::value_of)
    }

    fn value_of(&mut self, schema: &'a Value, _depth: usize) -> Option<u8> {
        let has = |keywords: &[&str]| keywords.iter().any(|keyword| schema.get(keyword).is_some());
        let mut bits = match &schema["type"] {
            Value::String(name) => named_kinds(name),
            Value::Array(names) => {
                names.iter().filter_map(Value::as_str).fold(0, |bits, name| bits | named_kinds(name))
            }
            _ if has(&["pattern", "minLength", "maxLength"]) => STRING | ANY_STRING,
            _ => ALL,
        };
        if bits != ALL && has(&["pattern", "format", "maxLength"]) {
            bits &= !ANY_STRING;
        }
        let choices = schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice));
        if let Some(choices) = choices {
            self.strings.extend(choices.iter().filter_map(Value::as_str).map(str::to_owned));
            bits &= choices.iter().fold(0, |bits, choice| bits | kind_of(&choice.to_string()));
        }
        Some(bits)
    }
}
