//! Reasoning and tool calls in each family's form.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use widelane::text::{ReplyParser, ReplyPart};

// As much of each template as shows its form.
const QWEN: &str = "<think></think><tool_call>";
const LLAMA: &str = "<|start_header_id|>ipython";
const MISTRAL: &str = "[THINK][/THINK][TOOL_CALLS]";
const QWEN_XML: &str = "</think><tool_call><function=<parameter=";
const GLM: &str = "</think><tool_call><arg_key><arg_value>";
const GRANITE: &str = "<|tool_call|>";
const GEMMA: &str = "<|channel>thought<channel|><|tool_call>";

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    calls: Vec<Value>,
}

fn parse_pieces<'a>(template: &str, prompt_end: &str, pieces: impl Iterator<Item = &'a str>) -> Parsed {
    let properties =
        json!({ "zip": { "type": "string" }, "note": { "anyOf": [{ "type": "string" }, { "type": "null" }] } });
    let tools =
        [json!({ "type": "function", "function": { "name": "f", "parameters": { "properties": properties } } })];
    let mut parser = ReplyParser::new(template, &tools, prompt_end);
    let parts: Vec<_> = pieces.flat_map(|piece| parser.push(piece)).collect();
    let mut parsed = Parsed::default();
    for part in parts.into_iter().chain(parser.finish()) {
        match part {
            ReplyPart::Reasoning(text) => parsed.reasoning += &text,
            ReplyPart::Text(text) => parsed.text += &text,
            ReplyPart::Call(call) if call.name == "f" => parsed.calls.push(call.arguments.parse().unwrap()),
            other => panic!("{other:?}"),
        }
    }
    parsed
}

/// Parses the output whole and a character at a time, which must agree.
#[track_caller]
fn parse(template: &str, prompt_end: &str, output: &str) -> Parsed {
    let whole = parse_pieces(template, prompt_end, [output].into_iter());
    assert_eq!(parse_pieces(template, prompt_end, output.split_inclusive(|_| true)), whole, "{output:?}");
    whole
}

fn parsed(reasoning: &str, text: &str, calls: &[Value]) -> Parsed {
    Parsed { reasoning: reasoning.into(), text: text.into(), calls: calls.into() }
}

#[test]
fn each_form_gives_the_prose_and_the_calls() {
    let expected = parsed("", "I’ll look.", &[json!({ "zip": "10", "n": [1, { "a": true }] }), json!({})]);
    let arguments = r#"{"zip": "10", "n": [1, {"a": true}]}"#;
    let json = format!(r#"{{"name": "f", "arguments": {arguments}}}"#);
    let tagged = "<parameter=zip>\n10\n</parameter>\n<parameter=n>\n[1, {\"a\": true}]\n</parameter>\n";
    for (template, calls) in [
        (QWEN, format!("\n<tool_call>\n{json}\n</tool_call>\n<tool_call>{{\"name\": \"f\"}}</tool_call>")),
        (
            QWEN,
            format!(
                "\n\n<tool_call>\n<function=f>\n{tagged}</function>\n</tool_call><tool_call><function=f></function>"
            ),
        ),
        (
            LLAMA,
            format!(
                r#"<|python_tag|>{}; {{"name": "f", "parameters": {{}}}}"#,
                json.replace("arguments", "parameters")
            ),
        ),
        (MISTRAL, format!(r#"[TOOL_CALLS][{json}, {{"name": "f", "arguments": "{{}}", "id": "abcdefghi"}}]"#)),
        (MISTRAL, format!("[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{arguments}[TOOL_CALLS]f[ARGS]{{}}")),
        (
            GEMMA,
            r#"<|tool_call>call:f{zip:<|"|>10<|"|>,n:[1,{a:true}]}<tool_call|><|tool_call>call:f{}<tool_call|>"#.into(),
        ),
    ] {
        assert_eq!(parse(template, "", &format!("I’ll look.{calls}")), expected, "{calls}");
    }
    assert_eq!(parse(LLAMA, "", r#" {"name": "f", "parameters": {"n": 1}}"#).calls, [json!({ "n": 1 })]);
}

#[test]
fn arguments_keep_their_text_and_take_the_schemas_types() {
    let quoted = r#"<tool_call>{"name": "f", "arguments": {"zip": "</tool_call>"}}</tool_call>"#;
    assert_eq!(parse(QWEN, "", quoted), parsed("", "", &[json!({ "zip": "</tool_call>" })]));
    let tagged = "<tool_call><function=f><parameter=zip>\n  true\n\n</parameter><parameter=note>None</parameter>\
                  <parameter=on>\nTrue\n</parameter><parameter=other>a b</parameter></function></tool_call>";
    assert_eq!(parse(QWEN, "", tagged).calls, [json!({ "zip": "  true\n", "note": null, "on": true, "other": "a b" })]);
    let gemma = r#"<|tool_call>call:f{zip:<|"|>a:"b",}\n<|"|>,n:-1.5}<tool_call|>"#;
    assert_eq!(parse(GEMMA, "", gemma).calls, [json!({ "zip": r#"a:"b",}\n"#, "n": -1.5 })]);
}

#[test]
fn a_malformed_call_is_the_raw_text() {
    let deep = format!("<|tool_call>call:f{{n:{}", "[".repeat(100_000));
    for (template, output) in [
        (QWEN, "Well.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": }\n</tool_call>\n"),
        (QWEN, r#"<tool_call>{"name": "no such tool", "arguments": {}}</tool_call>"#),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=zip>\ncut sho"),
        (QWEN, " a < b <tool_ca"),
        (LLAMA, r#"{"name": "f", "age": 3} is JSON."#),
        (MISTRAL, "[TOOL_CALLS][][TOOL_CALLS]f[ARGS]3"),
        (GEMMA, &deep),
    ] {
        assert_eq!(parse(template, "", output), parsed("", output, &[]));
    }
    let mixed = r#"<tool_call>oops</tool_call><tool_call>{"name": "f"}</tool_call>"#;
    assert_eq!(parse(QWEN, "", mixed), parsed("", "<tool_call>oops</tool_call>", &[json!({})]));
}

#[test]
fn reasoning_is_set_apart_whoever_opened_it() {
    for (template, prompt_end, output) in [
        (QWEN, "", "<think>\nSo <tool_call>.\n</think>\n\nYes <think>."),
        (QWEN, "assistant\n<think>\n", "So <tool_call>.\n</think>\n\nYes <think>."),
        (MISTRAL, "", "[THINK]So <tool_call>.[/THINK]Yes <think>."),
        (GEMMA, "", "<|channel>thought\nSo <tool_call>.\n<channel|>Yes <think>."),
    ] {
        assert_eq!(parse(template, prompt_end, output), parsed("So <tool_call>.", "Yes <think>.", &[]));
    }
    assert_eq!(parse(QWEN, "<think>\n", "cut sho"), parsed("cut sho", "", &[]));
    assert_eq!(parse(QWEN, "<think>\n\n</think>\n\n", "Yes."), parsed("", "Yes.", &[]));
    assert_eq!(parse("", "", " <think>a</think> "), parsed("", " <think>a</think> ", &[]));
}

#[test]
fn a_call_that_strays_and_has_one_reading_is_that_call() {
    let expected = parsed("", "", &[json!({ "zip": "10", "note": "a" })]);
    for (template, output) in [
        (QWEN_XML, "<function=f>\n<parameter=zip>\n10\n</parameter>\n<parameter=note>\na\n</parameter>\n</function>"),
        (QWEN_XML, "<tool_call><function=f><parameter=zip>\n10\n<parameter=note>\na\n</parameter></tool_call>"),
        (QWEN_XML, "<function=f><function=f><parameter=zip><parameter=zip>10<parameter=note>a</parameter></function>"),
        (QWEN_XML, r#"<tool_call>{"name": "f", "arguments": {"zip": "10", "note": "a"}}</tool_call>"#),
        (GLM, "<tool_call>f<arg_key>zip<arg_value>10<arg_key>note</arg_key>a</arg_value></tool_call>"),
        (GLM, "<tool_call>f\nzip</arg_key>\n10</arg_value>\nnote</arg_key>\n<arg_value>a</arg_value>\n</tool_call>"),
        (
            GLM,
            "<tool_call>f\n<arg_key>zip</arg_key>\n<arg_value>10\n<arg_key>note</arg_key>\n<arg_value>a</arg_value></tool_call>",
        ),
        (GEMMA, r#"<|tool_call>call:f{zip:10<|"|>,note:'a'}<tool_call|>"#),
        (GEMMA, r#"call:f{"zip": "10", note:<|"|>a<|"|>,}<tool_call|>"#),
        (QWEN, r#"<tool_call>{"name": "f", "arguments": {"zip": "10", "note": "a"}</tool_call>"#),
        (QWEN, r#"<tool_call>{'arguments': {'zip': 10, 'note': 'a'}, 'name': 'f'}}</tool_call>"#),
        (MISTRAL, r#"[TOOL_CALLS]f{"zip": "10", "note": "a"}"#),
        (GRANITE, r#"<tool_call>[{"arguments": {"zip": "10", "note": "a"}, "name": "f"}]"#),
        (GRANITE, r#"[{"name": "f", "arguments": {"zip": "10", "note": "a"}}]"#),
        (LLAMA, r#"{"type": "function", "name": "f", "parameters": {"zip": "10", "note": "a"}}"#),
    ] {
        assert_eq!(parse(template, "", output), expected, "{output}");
    }
    let first_left_open = "<tool_call>\n<function=f>\n<parameter=zip>\n1\n</function>\n</tool_call>\n\
                           <tool_call>\n<function=f>\n<parameter=zip>\n2\n</parameter>\n</function>\n</tool_call>";
    assert_eq!(parse(QWEN_XML, "", first_left_open).calls, [json!({ "zip": "1" }), json!({ "zip": "2" })]);
}

#[test]
fn what_has_two_readings_or_only_looks_like_a_call_is_text() {
    for (template, output) in [
        (QWEN_XML, "<tool_call><function=f><parameter=zip>\n1\n<parameter=other>\n2\n</parameter></function>"),
        (QWEN_XML, "<tool_call><function=f><parameter=n>1</parameter><parameter=n>2</parameter></function>"),
        (QWEN_XML, "#include <functional> and <function=g></function>"),
        (QWEN, r#"Send {"name": "f", "arguments": {}} to it."#),
        (QWEN, r#"<tool_call>{"name": "f", "arguments": {"a": {"b": 1}}, "c": 2}</tool_call>"#),
        (QWEN, r#"<tool_call>{"name": "f", "arguments": {"a": {"b": 1, "c": 2}}</tool_call>"#),
        (GEMMA, r#"<|tool_call>call:f{zip:<|"|>1,note:<|"|>}<|"|>}<tool_call|>"#),
        (GLM, "Call f or f(x), if you like f"),
        (MISTRAL, "f {} is a function."),
    ] {
        assert_eq!(parse(template, "", output), parsed("", output, &[]));
    }
}

#[test]
fn markers_inside_a_value_are_its_text() {
    for value in ["a </parameter> b", "x <parameter=note> y", "a\n</function>\nb", "\n<tool_call>\n", "</tool_call>"] {
        let output =
            format!("<tool_call>\n<function=f>\n<parameter=zip>\n{value}\n</parameter>\n</function>\n</tool_call>");
        assert_eq!(parse(QWEN_XML, "", &output), parsed("", "", &[json!({ "zip": value })]));
    }
    let output = "<tool_call>f<arg_key>zip</arg_key><arg_value></tool_call> <arg_key> </think></arg_value></tool_call>";
    assert_eq!(parse(GLM, "", output).calls, [json!({ "zip": "</tool_call> <arg_key> </think>" })]);
}

#[test]
fn a_value_has_its_schemas_type_and_the_models_digits() {
    let arguments = |template: &str, schema: &Value, output: String| {
        let parameters = json!({
            "allOf": [{ "$ref": "#/$defs/all%20of%20it" }],
            "$defs": { "all of it": { "properties": { "a": schema } }, "zip": { "type": "string" }, "self": schema },
        });
        let mut parser =
            ReplyParser::new(template, &[json!({ "function": { "name": "f", "parameters": parameters } })], "");
        match [parser.push(&output), parser.finish()].concat().as_slice() {
            [ReplyPart::Call(call)] => call.arguments.clone(),
            other => panic!("{other:?}"),
        }
    };
    let digits = "89833000331541382329";
    for (schema, text, json) in [
        (json!({ "type": "integer" }), digits, digits),
        (json!({ "type": ["number", "null"] }), "1.10", "1.10"),
        (json!({ "$ref": "#/$defs/zip" }), "10", r#""10""#),
        (json!({ "anyOf": [{ "$ref": "#/$defs/zip" }, { "type": "null" }] }), "true", r#""true""#),
        (json!({ "oneOf": [{ "const": "1" }, { "const": 2 }] }), "2", "2"),
        (json!({ "enum": ["1", "2"] }), "1", r#""1""#),
        (json!({ "const": "1.0" }), "1.0", r#""1.0""#),
        (json!({ "type": "BOOLEAN" }), "false", "false"),
        (json!({ "anyOf": [{ "$ref": "#/$defs/self" }, { "type": "array" }] }), "[1.0]", "[1.0]"),
    ] {
        let expected = format!(r#"{{"a":{json}}}"#);
        for (template, output) in [
            (QWEN_XML, format!("<tool_call><function=f><parameter=a>\n{text}\n</parameter></function>")),
            (GLM, format!("<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>")),
            (GEMMA, format!("<|tool_call>call:f{{a:{text}}}<tool_call|>")),
            (LLAMA, format!(r#"{{"name": "f", "parameters": {{"a": {text}}}}}"#)),
        ] {
            assert_eq!(arguments(template, &schema, output), expected, "{schema}");
        }
    }
    let quoted = format!(r#"{{"name": "f", "parameters": {{"a": "{digits}"}}}}"#);
    assert_eq!(arguments(LLAMA, &json!({ "type": "integer" }), quoted), format!(r#"{{"a":{digits}}}"#));
}

#[test]
fn stray_markers_of_reasoning_do_not_reach_the_answer() {
    for (template, output, reasoning) in [
        (GEMMA, "<|channel><|channel>thought\nPlan.<channel|>Done.", "Plan."),
        (GEMMA, "<|channel>thought\n<|channel>thought\nPlan.<channel|><channel|>Done.<channel|>", "Plan."),
        (GEMMA, "thought\nPlan.<channel|>Done.", "Plan."),
        (GEMMA, "<|channel>Plan.<channel|>Done.", "Plan."),
        (GEMMA, "Done.<|channel>thought\nPlan.<channel|>", "Plan."),
        (GEMMA, "<|channel>Do<channel|>Done.", "Do"),
        (GEMMA, "<|channel>Done.", ""),
        (QWEN, "<think><think>Plan.</think>\n</think>Done.</think>", "Plan."),
        (MISTRAL, "[/THINK]Done.", ""),
    ] {
        assert_eq!(parse(template, "", output), parsed(reasoning, "Done.", &[]), "{output}");
    }
    let called = parsed("", "One moment.", &[json!({})]);
    assert_eq!(parse(GEMMA, "", "One moment.<channel|><|tool_call>call:f{}<tool_call|>"), called);
    assert_eq!(parse(QWEN, "", "One moment.\n</think>\n<tool_call>{\"name\": \"f\"}</tool_call>"), called);
    for prose in ["End it with </think> there.", "thought\nis a noun."] {
        assert_eq!(parse(QWEN, "", prose).text, prose);
        assert_eq!(parse(GEMMA, "", prose).text, prose);
    }
}

#[test]
fn text_is_given_out_as_soon_as_it_is_certain() {
    let mut parser = ReplyParser::new(QWEN, &[json!({ "function": { "name": "f" } })], "");
    assert_eq!(parser.push("<think>One </th"), [ReplyPart::Reasoning("One".into())]);
    assert_eq!(parser.push("ink> Two <to"), [ReplyPart::Text("Two".into())]);
    assert_eq!(parser.push("p>"), [ReplyPart::Text(" <top>".into())]);
}

const FRAGMENTS: &str = r#"<think>~</think>~<tool_call>~</tool_call>~[THINK]~[/THINK]~[TOOL_CALLS]~[ARGS]~<|python_tag|>~;~<|channel>thought~<channel|>~<|tool_call>~<tool_call|>~call:f~<|"|>~<function=f>~</function>~<parameter=zip>~</parameter>~<arg_key>zip</arg_key>~<arg_value>~</arg_value>~<|channel>~"~{"name": "f"}~{~}~[~]~:~,~f~1~é~<~ ~
"#;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_output_parses_the_same_however_it_is_cut(
        fragments in prop::collection::vec(prop::sample::select(FRAGMENTS.split('~').collect::<Vec<_>>()), 0..12),
    ) {
        for template in [QWEN, QWEN_XML, GLM, LLAMA, MISTRAL, GRANITE, GEMMA] {
            parse(template, "", &fragments.concat());
            parse(template, "<think>", &fragments.concat());
        }
    }
}
