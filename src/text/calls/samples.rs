//! Seeded random calls for the tests of parsers and grammars, and the reading of a whole answer.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::{Value, json};

use super::{CallForm, FORMS};
use crate::text::{FunctionCall, Parsed, ReplyParser, ToolCall};

pub struct Random(ChaCha8Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// `text` in pieces of 1 to 9 characters.
    pub fn cut<'a>(&mut self, mut text: &'a str) -> Vec<&'a str> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let end = text.char_indices().nth(1 + self.below(9)).map_or(text.len(), |(at, _)| at);
            pieces.push(text.split_at(end).0);
            text = &text[end..];
        }
        pieces
    }

    /// A JSON string whose text is apt to be taken for something else.
    fn string(&mut self) -> String {
        const PIECES: [&str; 26] = [
            "attic",
            " ",
            "\n",
            "\t",
            "\"",
            "'",
            "\\",
            "\\n",
            "{",
            "}",
            "[",
            "]",
            ",",
            ":",
            "<",
            "<b>",
            "</",
            "é",
            "🦙",
            "12",
            "true",
            "null",
            "None",
            "lamp",
            "a, b: c",
            "a line of some length that makes the call a long one.\n",
        ];
        let most = self.pick(&[2, 5, 14]);
        Value::from((0..self.below(most)).map(|_| self.pick(&PIECES)).collect::<String>()).to_string()
    }

    fn integer(&mut self) -> String {
        self.pick(&["0", "-7", "42", "89833000331541382329", "-9007199254740993"]).into()
    }

    fn list(&mut self, item: fn(&mut Self) -> String) -> String {
        format!("[{}]", (0..self.below(4)).map(|_| item(self)).collect::<Vec<_>>().join(","))
    }

    fn place(&mut self) -> String {
        let inner = if self.below(3) == 0 { format!(r#","within":{}"#, self.place()) } else { String::new() };
        format!(r#"{{"name":{}{inner}}}"#, self.string())
    }

    /// A valid call of one of [`tools`], with compact arguments in the schema's order.
    fn call(&mut self) -> ToolCall {
        let name = self.pick(&["lamp", "lamp", "lamp", "lamp_timer", "ping"]);
        let mut members = match name {
            "ping" => Vec::new(),
            "lamp_timer" => vec![("minutes", self.integer())],
            _ => vec![
                ("room", self.string()),
                ("level", self.integer()),
                ("ratio", self.pick(&["0.10", "1.0", "-2.5e-3", "3.141592653589793238462643"]).into()),
                ("on", self.pick(&["true", "false"]).into()),
                ("mode", self.pick(&[r#""1""#, "2", r#""true""#, r#""dim light""#]).into()),
                ("code", self.pick(&[r#""007""#, r#""12""#]).into()),
                ("note", self.pick(&["null", r#""5""#, r#""[1]""#]).into()),
                ("tags", self.list(Self::string)),
                ("places", self.list(Self::place)),
            ],
        };
        members.retain(|(key, _)| ["room", "minutes"].contains(key) || self.below(3) == 0);
        let members: Vec<_> = members.iter().map(|(key, value)| format!("\"{key}\":{value}")).collect();
        ToolCall::new("a1b2c3d4e", name, format!("{{{}}}", members.join(",")))
    }

    pub fn calls(&mut self) -> Vec<ToolCall> {
        (0..self.pick(&[1, 1, 2, 3])).map(|_| self.call()).collect()
    }
}

pub fn tool(name: &str, parameters: Value, strict: bool) -> Value {
    json!({ "type": "function", "function": { "name": name, "parameters": parameters, "strict": strict } })
}

pub fn tools(strict: bool) -> Vec<Value> {
    let closed = |properties: Value, required: &str| json!({ "type": "object", "properties": properties, "required": [required], "additionalProperties": false });
    let place = json!({ "$ref": "#/$defs/place" });
    let properties = json!({
        "room": { "type": "string" },
        "level": { "allOf": [{ "$ref": "#/$defs/count" }] },
        "ratio": { "type": "number" },
        "on": { "type": "boolean" },
        "mode": { "enum": ["1", 2, "true", "dim light"] },
        "code": { "$ref": "#/$defs/code" },
        "note": { "type": ["string", "null"] },
        "tags": { "anyOf": [{ "type": "array", "items": { "type": "string" }, "maxItems": 3 }, { "type": "null" }] },
        "places": { "type": "array", "items": place },
    });
    let mut lamp = closed(properties, "room");
    lamp["$defs"] = json!({
        "count": { "type": "integer" },
        "code": { "type": "string", "pattern": "^\\d+$", "minLength": 2, "maxLength": 3 },
        "place": closed(json!({ "name": { "type": "string" }, "within": place }), "name"),
    });
    let timer = closed(json!({ "minutes": { "type": "integer" } }), "minutes");
    vec![tool("lamp", lamp, strict), tool("lamp_timer", timer, strict), tool("ping", Value::Null, strict)]
}

pub fn form(name: &str) -> &'static CallForm {
    FORMS.iter().find(|form| form.name == name).unwrap()
}

pub fn functions(calls: &[ToolCall]) -> Vec<FunctionCall> {
    calls.iter().map(|call| call.function.clone()).collect()
}

#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<FunctionCall>,
}

/// Reads a whole answer, and checks what a client of the stream relies on: a call's pieces make up the call, and those of
/// an abandoned one are not JSON.
#[track_caller]
pub fn read(mut parser: ReplyParser, pieces: &[&str]) -> Reading {
    let parts: Vec<_> = pieces.iter().flat_map(|piece| parser.read(piece)).collect();
    let (mut reading, mut begun) = (Reading::default(), None);
    for part in parts.into_iter().chain(parser.end(false)) {
        match (part, &mut begun) {
            (Parsed::Reasoning(text), None) => reading.reasoning += &text,
            (Parsed::Text(text), None) => reading.text += &text,
            (Parsed::CallBegun(name), None) => begun = Some(FunctionCall { name, arguments: String::new() }),
            (Parsed::Arguments(text), Some(call)) => call.arguments += &text,
            (Parsed::Call(call), Some(_)) => {
                assert_eq!(begun.take().as_ref(), Some(&call));
                reading.calls.push(call);
            }
            (Parsed::CallAbandoned, Some(call)) => {
                assert!(serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_err());
                begun = None;
            }
            (part, _) => panic!("{part:?} is out of turn in {:?}", pieces.concat()),
        }
    }
    assert_eq!(begun, None);
    reading
}
