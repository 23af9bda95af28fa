//! Bodies that are mostly what a client might send, with any value in the odd place.

use arbitrary::Unstructured;
use serde_json::{Map, Value, json};

use super::dialects;

/// It stands for the user's text, wherever that can be.
pub const SECRET: &str = "hush";

const FIELDS: &str = "messages prompt tools tool_choice parallel_tool_calls response_format json_schema guided_json format \
    structured_outputs stream stream_options logprobs top_logprobs max_tokens max_completion_tokens n_predict stop \
    stop_token_ids temperature top_k top_p min_p repeat_penalty repetition_penalty repeat_last_n presence_penalty \
    frequency_penalty logit_bias ignore_eos seed chat_template_kwargs enable_thinking reasoning_effort think reasoning \
    thinking thinking_budget_tokens reasoning_format continue_final_message add_generation_prompt n echo grammar hush \
    suffix system instructions input previous_response_id store include text output_config stop_sequences options raw \
    keep_alive images input_extra";
pub const KEYS: &str =
    "a b hush type function name arguments parameters strict role content text id schema json mode tools 7";
pub const WORDS: &str = "a b f g hush none auto required low json text function allowed_tools json_object <think> </think> \
    <tool_call> </s> <s> { {\"a\": \u{1f999} \" \\";
const NUMBERS: &str = "0 1 2 3 -1 -2 7 100 0.5 -0.25 0.001 1e-9 1e30 1e308 -1e308 65536 4294967296 9007199254740993 \
    9223372036854775807 -9223372036854775808 18446744073709551615";
const TYPES: &str = "object array string integer number boolean null";
const REFERENCES: &str = "# #/$defs/a #/$defs/b #/definitions/a #/properties/a #/anyOf/0 #/items #hush hush";
const FORMATS: &str = "date date-time time duration email uuid uri ipv4 ipv6 hostname path binary hush";
const PATTERN_PARTS: &str =
    r"a hush . * + ? | ( ) (?: (?= (?! (?i) [a-z] [^a] [ ] \d \w \s \b \1 \p{L} \u0041 ^ $ {2} {1,40} {900} / \ é";

pub fn make(path: &str, input: &mut Unstructured) -> String {
    let mut choices = Choices(input);
    let mut body = dialects::prompt(path, &mut choices);
    for _ in 0..choices.below(5) {
        let (name, value) = match choices.below(7) {
            0 | 1 => dialects::schema_field(path, choices.schema(4)),
            2 => ("tools", choices.list(2, |choices| dialects::tool(path, choices))),
            3 => ("tool_choice", dialects::required_call(path)),
            4 => ("stream", true.into()),
            _ => (choices.word(FIELDS), choices.any(2)),
        };
        body[name] = value;
    }
    // More answers than these would only take longer.
    if body["n"].as_u64().is_some_and(|count| (4..1000).contains(&count)) {
        body["n"] = 3.into();
    }
    // The first of the names for a limit is the one that counts. To ollama, 0 is no limit.
    let least = u64::from(path.starts_with("/api/"));
    body["max_completion_tokens"] =
        body["max_completion_tokens"].as_u64().unwrap_or(u64::MAX).clamp(least, super::MOST_TOKENS as u64).into();
    // No Rust string can hold half a surrogate pair.
    body.to_string().replace("\u{1f999}\"", r#"\ud83e""#)
}

/// Once the input has run out, each choice is the first.
pub struct Choices<'a, 'b>(&'a mut Unstructured<'b>);

impl Choices<'_, '_> {
    pub fn below(&mut self, count: usize) -> usize {
        self.0.choose_index(count).unwrap_or(0)
    }

    pub fn word(&mut self, words: &'static str) -> &'static str {
        let words: Vec<_> = words.split(' ').collect();
        words[self.below(words.len())]
    }

    fn number(&mut self) -> Value {
        self.word(NUMBERS).parse().unwrap()
    }

    /// From one item to `most`.
    pub fn list(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> Value) -> Value {
        (0..=self.below(most)).map(|_| item(self)).collect()
    }

    fn map(&mut self, mut item: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.below(4)).map(|_| (self.word(KEYS), item(self))).collect()
    }

    pub fn any(&mut self, depth: usize) -> Value {
        match self.below(if depth == 0 { 4 } else { 6 }) {
            0 => (self.below(2) == 0).into(),
            1 => self.number(),
            2 => self.word(WORDS).into(),
            3 => Value::Null,
            4 => self.list(3, |choices| choices.any(depth - 1)),
            _ => self.map(|choices| choices.any(depth - 1)),
        }
    }

    pub fn message(&mut self) -> Value {
        let mut message =
            json!({ "role": self.word("user assistant system tool developer"), "content": self.word(WORDS) });
        match self.below(8) {
            4 => message["tool_calls"] = json!([{ "id": "a", "function": { "name": "f", "arguments": self.any(2) } }]),
            5 => message["prefix"] = true.into(),
            6 => message["reasoning_content"] = self.word(WORDS).into(),
            7 => message[self.word(KEYS)] = self.any(2),
            _ => {}
        }
        message
    }

    pub fn tool(&mut self) -> Value {
        let parameters = match self.below(4) {
            3 => self.schema(3),
            _ => json!({ "type": "object", "properties": self.map(|choices| choices.schema(2)), "required": ["a"] }),
        };
        let function =
            json!({ "name": self.word("f g hush \" <s>"), "parameters": parameters, "strict": self.below(2) == 0 });
        json!({ "type": "function", "function": function })
    }

    pub fn schema(&mut self, depth: usize) -> Value {
        let schema: Map<_, _> =
            (0..self.below(5)).map(|_| self.keyword(depth)).map(|(name, value)| (name.into(), value)).collect();
        schema.into()
    }

    fn keyword(&mut self, depth: usize) -> (&'static str, Value) {
        let inner = |choices: &mut Self| match choices.below(8) {
            6 => false.into(),
            7 => choices.any(1),
            _ => choices.schema(depth - 1),
        };
        match self.below(if depth == 0 { 11 } else { 17 }) {
            0 | 1 => ("type", self.word(TYPES).into()),
            2 => ("type", self.list(3, |choices| choices.word(TYPES).into())),
            3 => (self.word("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"), self.number()),
            4 => (
                self.word("minLength maxLength minItems maxItems minProperties maxProperties minContains"),
                self.number(),
            ),
            5 => ("pattern", (0..self.below(8)).map(|_| self.word(PATTERN_PARTS)).collect::<String>().into()),
            6 => ("format", self.word(FORMATS).into()),
            7 => ("$ref", self.word(REFERENCES).into()),
            8 => ("enum", self.list(3, |choices| choices.any(1))),
            9 => ("required", self.list(2, |choices| choices.word(KEYS).into())),
            10 => (
                self.word("const uniqueItems nullable default $id $anchor $schema x-guidance dependentRequired"),
                self.any(2),
            ),
            11 | 12 => (self.word("properties $defs definitions patternProperties dependentSchemas"), self.map(inner)),
            13 | 14 => (self.word("anyOf oneOf allOf prefixItems items"), self.list(3, inner)),
            15 => (self.word("items additionalProperties propertyNames"), inner(self)),
            _ => (self.word("not if then else contains additionalItems unevaluatedProperties"), inner(self)),
        }
    }
}
