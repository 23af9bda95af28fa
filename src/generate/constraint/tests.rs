//! Each form's grammar against its writer and its parser, on a vocabulary of bytes, markers and a few long tokens.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Constraint, Demands, Grammars};
use crate::generate::{Schema, ToolChoice};
use crate::text::calls::samples::{Random, Reading, form, functions, read, tool, tools};
use crate::text::calls::{CallForm, FORMS, HARMONY, PLAIN_JSON};
use crate::text::{ReplyParser, ToolCall};

const END: u32 = 256;
/// Ordinary tokens that reach across the end of a marker.
const LONG_WORDS: [&str; 5] = [">\n", ">{\"", ">Yes", "\"}", "\n<"];

/// Each token's bytes, and whether it is a control token.
static WORDS: LazyLock<Vec<(Vec<u8>, bool)>> = LazyLock::new(|| {
    let mut markers: Vec<_> = ReplyParser::all_markers().filter(|marker| marker.len() > 5).collect();
    markers.sort_unstable();
    markers.dedup();
    let bytes = (0..=255).map(|byte| (vec![byte], byte == 255));
    let controls = ["<end>", "<other>"].into_iter().chain(markers).map(|text| (text.into(), true));
    bytes.chain(controls).chain(LONG_WORDS.map(|text| (text.into(), false))).collect()
});

static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| {
    Grammars::from_words(WORDS.iter().map(|(bytes, control)| (bytes.as_slice(), *control)), &[END]).unwrap()
});

struct Case {
    form: &'static CallForm,
    tools: Vec<Value>,
    prompt_end: &'static str,
    choice: ToolChoice,
    parallel: bool,
    answer: Option<Value>,
}

impl Case {
    fn new(form: &'static CallForm, choice: ToolChoice) -> Self {
        Self { form, tools: tools(true), prompt_end: "", choice, parallel: true, answer: None }
    }

    fn start(&self) -> (ReplyParser, Constraint) {
        let mut parser = match *self.form == HARMONY {
            true => ReplyParser::new(&HARMONY.signs.concat(), &self.tools, "<|start|>assistant"),
            false => ReplyParser::in_form(self.form, &self.tools, self.prompt_end),
        };
        let answer = self.answer.clone().map(|schema| Schema::new(schema).unwrap());
        let demands = Demands { choice: &self.choice, parallel: self.parallel, answer: answer.as_ref() };
        let constraint = GRAMMARS.constrain(&mut parser, &demands);
        (parser, constraint.unwrap_or_else(|error| panic!("{}: {error}", self.form.name)))
    }

    /// Whether a model that wants to write `text` and then end is let do so.
    fn allows(&self, text: &str) -> bool {
        let (parser, mut constraint) = self.start();
        let shown = |id: usize| !WORDS[id].1 || parser.markers().any(|marker| marker.as_bytes() == WORDS[id].0);
        let (mut rest, mut complete) = (text.as_bytes(), false);
        while !rest.is_empty() {
            let fitting = (0..WORDS.len()).filter(|&id| rest.starts_with(&WORDS[id].0) && shown(id));
            let id = fitting.max_by_key(|&id| WORDS[id].0.len()).unwrap();
            if complete || !allowed(&mut constraint, id).contains(&id) {
                return false;
            }
            complete = constraint.advance(id as u32, &WORDS[id].0).unwrap();
            rest = &rest[WORDS[id].0.len()..];
        }
        complete || allowed(&mut constraint, END as usize).contains(&(END as usize))
    }

    /// What a model writes that picks among the allowed tokens at random, with a liking for those that close things.
    fn wander(&self, random: &mut Random) -> Option<(String, Reading, Constraint)> {
        let (parser, mut constraint) = self.start();
        let mut written = Vec::new();
        for _ in 0..600 {
            let choices = allowed(&mut constraint, b'a'.into());
            let closes = |id: &usize| WORDS[*id].1 || b"\"]},\n".contains(&WORDS[*id].0[0]);
            let closing: Vec<_> = choices.iter().copied().filter(closes).collect();
            let freely = closing.is_empty() || random.below(2) == 0;
            let id = random.pick(if freely { &choices } else { &closing });
            written.extend(WORDS[id].0.iter().filter(|_| id != END as usize));
            if id == END as usize || constraint.advance(id as u32, &WORDS[id].0).unwrap() {
                let written = String::from_utf8(written).unwrap();
                let reading = read(parser, &[&written]);
                return Some((written, reading, constraint));
            }
        }
        None
    }
}

/// The tokens that are allowed when the model likes `likeliest` best.
fn allowed(constraint: &mut Constraint, likeliest: usize) -> Vec<usize> {
    let logits: Vec<f32> = (0..WORDS.len()).map(|id| f32::from(id == likeliest)).collect();
    let masked = constraint.mask(&logits).unwrap();
    (0..masked.len()).filter(|&id| masked[id].is_finite()).collect()
}

fn written(form: &CallForm, calls: &[(&str, &str)]) -> String {
    form.write(&calls.iter().map(|&(name, json)| ToolCall::new("a1b2c3d4e", name, json)).collect::<Vec<_>>())
}

const ATTIC: (&str, &str) = ("lamp", r#"{"room": "attic"}"#);

/// One form of each kind of body and grouping.
fn kinds_of_form() -> [&'static CallForm; 8] {
    ["LFM2", "Hermes", "Qwen's XML", "GLM", "Gemma 4", "Mistral", "Granite 3", "Llama 3"].map(form)
}

#[test]
fn each_grammar_accepts_what_its_writer_writes_and_its_parser_reads_that() {
    let mut random = Random::new(5);
    for form in FORMS.into_iter().chain([&PLAIN_JSON]) {
        for round in 0..8 {
            let mut case = Case::new(form, if round % 2 == 0 { ToolChoice::Required } else { ToolChoice::Auto });
            case.tools = tools(round < 6);
            case.answer = (round % 4 >= 2).then(|| json!({ "type": "object" }));
            let calls = [random.calls(), random.calls()].concat();
            let text = form.write(&calls);
            assert!(case.allows(&text), "{} in round {round}: {text:?}", form.name);
            let expected = Reading { calls: functions(&calls), ..Reading::default() };
            assert_eq!(read(case.start().0, &random.cut(&text)), expected, "{} in round {round}", form.name);
        }
    }
}

#[test]
fn what_a_grammar_allows_is_read_as_valid_calls() {
    let mut random = Random::new(6);
    for (form, choice) in FORMS.into_iter().flat_map(|form| [(form, ToolChoice::Required), (form, ToolChoice::Auto)]) {
        let answer = matches!(choice, ToolChoice::Auto).then(|| json!({ "const": 7 }));
        let case = Case { answer, ..Case::new(form, choice) };
        let finished: Vec<_> = (0..12).filter_map(|_| case.wander(&mut random)).collect();
        assert!(finished.len() >= 8, "{}", form.name);
        for (written, reading, constraint) in finished {
            let text = if reading.calls.is_empty() && case.answer.is_some() { "7" } else { "" };
            assert!(
                reading.text == text && text.is_empty() != reading.calls.is_empty(),
                "{written:?} gave {reading:?}"
            );
            for call in reading.calls {
                // A random exponent can be too large for the checker to hold.
                if serde_json::from_str::<Value>(&call.arguments).is_ok() {
                    constraint.call_schemas().check(&call).unwrap_or_else(|error| panic!("{written:?}: {error}"));
                }
            }
        }
    }
}

#[test]
fn strict_holds_every_call_and_leaves_prose_free() {
    for form in kinds_of_form() {
        let case = Case::new(form, ToolChoice::Auto);
        assert!(case.allows("Is a < b? {\"name\": \"Ann\"}") && case.allows("{\"name\": \"Ann\"}"), "{}", form.name);
        assert!(form.bare || case.allows(&format!("One moment.\n{}", written(form, &[ATTIC, ATTIC]))), "{}", form.name);
        for wrong in [
            "{}",
            r#"{"room": "a", "level": "high"}"#,
            r#"{"room": "a", "mode": "3"}"#,
            r#"{"room": "a", "code": "1a"}"#,
            r#"{"room": "a", "code": "1234"}"#,
            r#"{"room": "a", "tags": ["a", "b", "c", "d"]}"#,
            r#"{"room": "a", "places": [{"name": "a", "within": {}}]}"#,
            r#"{"room": "a", "other": 1}"#,
        ] {
            assert!(!case.allows(&written(form, &[("lamp", wrong)])), "{}: {wrong}", form.name);
            assert!(!case.allows(&written(form, &[ATTIC, ("lamp", wrong)])), "{}: {wrong}", form.name);
        }
    }
    let (form, case) = (form("Qwen's XML"), Case::new(form("Qwen's XML"), ToolChoice::Auto));
    let unopened = |call| written(form, &[call]).replace("<tool_call>", "So:");
    assert!(case.allows(&unopened(("lamp", r#"{"level": 1, "room": "in any order"}"#))));
    assert!(!case.allows(&unopened(("lamp", "{}"))));
}

#[test]
fn a_choice_limits_the_tools_and_the_number_of_calls() {
    for form in kinds_of_form() {
        let (one, two, other) = (written(form, &[ATTIC]), written(form, &[ATTIC; 2]), written(form, &[("ping", "{}")]));
        let outcomes = |case: Case| [&*one, &two, &other, "No.", ""].map(|text| case.allows(text));
        assert_eq!(outcomes(Case::new(form, ToolChoice::Required)), [true, true, true, false, false], "{}", form.name);
        assert_eq!(outcomes(Case::new(form, ToolChoice::Named("lamp".into()))), [true, false, false, false, false]);
        let single = Case { parallel: false, ..Case::new(form, ToolChoice::Auto) };
        assert_eq!(outcomes(single), [true, false, true, true, true], "{}", form.name);
    }
}

#[test]
fn reasoning_is_free_and_is_followed_by_a_call_or_the_answer() {
    let schema = json!({ "type": "object", "properties": { "n": { "type": "integer" } }, "required": ["n"] });
    for form in kinds_of_form() {
        let call = written(form, &[ATTIC]);
        for (prompt_end, opening) in [("", "<think>"), ("<think>", "")] {
            let case = Case { prompt_end, answer: Some(schema.clone()), ..Case::new(form, ToolChoice::Auto) };
            let after = |answer: &str| case.allows(&format!("{opening}Use {} or {{.</think>{answer}", form.open));
            let outcomes = [&*call, "{\"n\": 5}", "\n\n{\"n\": 5}", "{}", "Yes", ""].map(after);
            assert_eq!(outcomes, [true, true, true, false, false, false], "{}", form.name);
            assert!(!case.allows(&format!("{opening}I give up.")));
        }
        let off = Case { prompt_end: "</think>", ..Case::new(form, ToolChoice::Required) };
        assert!(off.allows(&call) && !off.allows(&format!("<think></think>{call}")));
        let strict = Case::new(form, ToolChoice::Auto);
        assert!(strict.allows(&format!("<think>Use {}, then.</think>\nYes.", form.open)), "{}", form.name);
        assert!(strict.allows("<think>I give up."));
    }
}

#[test]
fn an_answer_may_end_on_a_valid_call_inside_its_reasoning() {
    for form in kinds_of_form().into_iter().filter(|form| !form.bare) {
        let case = Case { prompt_end: "<think>", ..Case::new(form, ToolChoice::Required) };
        for close in ["", "</think>"] {
            assert!(case.allows(&format!("Dark.\n{}{close}", written(form, &[ATTIC]))), "{}", form.name);
            assert!(!case.allows(&format!("Dark.\n{}{close}", written(form, &[("lamp", "{}")]))), "{}", form.name);
        }
    }
}

#[test]
fn a_model_that_wants_prose_is_pushed_neither_into_reasoning_nor_into_more_calls() {
    let (_, mut constraint) = Case::new(form("Hermes"), ToolChoice::Required).start();
    let think = WORDS.iter().position(|(bytes, _)| bytes == b"<think>").unwrap();
    assert!(
        allowed(&mut constraint, think).contains(&think) && !allowed(&mut constraint, b'a'.into()).contains(&think)
    );
    for byte in written(form("Hermes"), &[ATTIC]).bytes() {
        constraint.advance(byte.into(), &[byte]).unwrap();
    }
    assert_eq!(allowed(&mut constraint, b'a'.into()), [END as usize]);
}

#[test]
fn a_token_that_the_answer_would_hide_is_barred() {
    let (_, mut constraint) = Case::new(form("Hermes"), ToolChoice::Auto).start();
    let choices = allowed(&mut constraint, b'a'.into());
    let has = |text: &str| choices.iter().any(|&id| WORDS[id].0 == text.as_bytes());
    assert_eq!(["<tool_call>", "[TOOL_CALLS]", "<other>"].map(has), [true, false, false]);
}

#[test]
fn wide_and_unusual_schemas_are_held_in_every_notation() {
    let keys: Vec<_> = (0..70).map(|index| format!("k{index}")).collect();
    let properties: serde_json::Map<_, _> =
        keys.iter().map(|key| (key.clone(), json!({ "type": "integer" }))).collect();
    let only = |schema: Value| json!({ "properties": { "a": schema }, "required": ["a"] });
    let formatted = |format: &str| only(json!({ "type": "string", "format": format }));
    let pair = json!({ "type": "array", "prefixItems": [{ "type": "integer" }, { "const": "x" }], "minItems": 2 });
    for (parameters, good, bad) in [
        (json!({ "properties": properties, "required": ["k68"] }), r#"{"k1": 1, "k68": 2}"#, r#"{"k1": 1}"#),
        (json!({ "additionalProperties": { "type": "integer" } }), r#"{"x": 1, "y": 2}"#, r#"{"x": "one"}"#),
        (only(pair), r#"{"a": [1, "x", {"b": [null]}]}"#, r#"{"a": [1]}"#),
        (formatted("date"), r#"{"a": "2026-02-03"}"#, r#"{"a": "Monday"}"#),
        (formatted("uuid"), r#"{"a": "01234567-89ab-cdef-0123-456789abcdef"}"#, r#"{"a": "0123"}"#),
        (formatted("duration"), r#"{"a": "P1DT2H"}"#, r#"{"a": "P"}"#),
        (formatted("hostname"), r#"{"a": "a-b.example"}"#, r#"{"a": "a b"}"#),
        (formatted("ipv6"), r#"{"a": "2001:db8::1"}"#, r#"{"a": "1::2::3"}"#),
        (formatted("uri"), r#"{"a": "https://example.com/a%20b?c=d"}"#, r#"{"a": "not a uri"}"#),
        (only(json!({ "type": "string", "pattern": "^a/|b$" })), r#"{"a": "xb"}"#, r#"{"a": "bx"}"#),
        (only(json!({ "type": "string", "minLength": 1 })), r#"{"a": "<b>"}"#, r#"{"a": ""}"#),
        (
            only(json!({ "type": "string", "minLength": 3, "maxLength": 20000 })),
            r#"{"a": "<b>c</b>"}"#,
            r#"{"a": "ab"}"#,
        ),
        (only(json!({ "type": ["string", "null"], "maxLength": 3 })), r#"{"a": null}"#, r#"{"a": "abcde"}"#),
        (only(json!({ "enum": ["north", null] })), r#"{"a": null}"#, r#"{"a": "nor"}"#),
        (only(json!({ "type": "number", "exclusiveMinimum": 0, "maximum": 0.5 })), r#"{"a": 0.25}"#, r#"{"a": 0}"#),
    ] {
        for form in ["Hermes", "Qwen's XML", "GLM", "Gemma 4"].map(form) {
            let case =
                Case { tools: vec![tool("f", parameters.clone(), true)], ..Case::new(form, ToolChoice::Required) };
            assert!(case.allows(&written(form, &[("f", good)])), "{}: {good}", form.name);
            assert!(!case.allows(&written(form, &[("f", bad)])), "{}: {bad}", form.name);
        }
    }
}

#[test]
fn only_a_strict_tool_is_refused_for_its_schema() {
    let broken = json!({ "properties": { "a": { "$ref": "#/nowhere" } } });
    let constrain = |strict| {
        let mut parser = ReplyParser::in_form(form("Hermes"), &[tool("f", broken.clone(), strict)], "");
        GRAMMARS.constrain(&mut parser, &Demands { choice: &ToolChoice::Required, parallel: true, answer: None })
    };
    assert!(constrain(false).is_ok());
    assert!(constrain(true).err().unwrap().to_string().contains("the tool f"));
}

#[test]
fn a_grammar_goes_on_from_a_prefill() {
    let schema = Schema::new(json!({ "enum": ["one", "two"] })).unwrap();
    let constrain = |prefill| {
        let mut parser = ReplyParser::new("</think>", &[], "");
        parser.continue_after(prefill);
        GRAMMARS.constrain(&mut parser, &Demands { choice: &ToolChoice::Auto, parallel: true, answer: Some(&schema) })
    };
    assert_eq!(allowed(&mut constrain("<think>So.</think>\"t").unwrap(), 0), [usize::from(b'w')]);
    assert!(constrain("three").is_err());
}

#[test]
fn a_definition_that_many_arguments_repeat_cannot_swell_the_grammar() {
    let words: Vec<_> = (0..400).map(|index| format!("{index:060}")).collect();
    let properties: serde_json::Map<_, _> =
        (0..400).map(|index| (format!("k{index}"), json!({ "$ref": "#/$defs/word" }))).collect();
    let tools = [tool("f", json!({ "properties": properties, "$defs": { "word": { "enum": words } } }), true)];
    for form in ["Qwen's XML", "Gemma 4"].map(form) {
        let demands = Demands { choice: &ToolChoice::Required, parallel: true, answer: None };
        let refusal = GRAMMARS.constrain(&mut ReplyParser::in_form(form, &tools, ""), &demands).err().unwrap();
        assert!(refusal.to_string().contains("past the limit"), "{refusal}");
    }
}

#[test]
fn harmonys_answers_are_held_after_their_headers() {
    const THOUGHT: &str = "<|channel|>analysis<|message|>Any text.<|end|><|start|>assistant";
    let call = |header: &str, json: &str| format!("{header}<|message|>{json}");
    let late = "<|channel|>commentary to=functions.lamp <|constrain|>json";
    let early = " to=functions.lamp<|channel|>commentary json";
    let mut json = Case::new(&HARMONY, ToolChoice::Auto);
    json.answer = Some(json!({ "type": "integer" }));
    for thought in ["", THOUGHT] {
        let allows = |case: &Case, rest: String| case.allows(&format!("{thought}{rest}"));
        for case in [&Case::new(&HARMONY, ToolChoice::Required), &Case::new(&HARMONY, ToolChoice::Auto), &json] {
            for header in [late, early] {
                assert!(allows(case, call(header, ATTIC.1)), "{thought}{header}");
                assert!(!allows(case, call(header, r#"{"room": 3}"#)), "{thought}{header}");
            }
            let is_free = case.choice == ToolChoice::Auto && case.answer.is_none();
            assert_eq!(allows(case, call("<|channel|>final", "Text.")), is_free);
        }
        assert!(allows(&json, call("<|channel|>final", "12")));
        assert!(allows(&json, call("<|channel|>final <|constrain|>json", "12")) && !allows(&json, "12".into()));
    }
}
