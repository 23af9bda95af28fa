//! Random calls in every form, whole, cut into tokens, and with a marker dropped or doubled.

use serde_json::json;

use super::{Parsed, ReplyParser};
use crate::text::calls::samples::{Random, Reading, form, functions, read, tool, tools};
use crate::text::calls::{Body, CallForm, FORMS, HARMONY, UnknownForm};
use crate::text::{ChatOptions, ChatTemplate, ToolCall};

/// Reads `output` whole and in random pieces, which must agree.
#[track_caller]
fn parse(form: &'static CallForm, prompt_end: &str, output: &str, random: &mut Random) -> Reading {
    let parser = ReplyParser::in_form(form, &tools(false), prompt_end);
    let whole = read(parser.clone(), &[output]);
    assert_eq!(read(parser, &random.cut(output)), whole, "{output:?}");
    whole
}

#[test]
fn random_calls_come_back_exactly() {
    let mut random = Random::new(1);
    for form in FORMS {
        for _ in 0..60 {
            let (calls, reasoning) = (random.calls(), random.pick(&["", "Dark, so {lamp}."]));
            let text = if form.bare { "" } else { random.pick(&["", "A lamp, a < b."]) };
            let output = format!("<think>{reasoning}</think>\n{text}\n{}", form.write(&calls));
            let expected = Reading { reasoning: reasoning.into(), text: text.into(), calls: functions(&calls) };
            assert_eq!(parse(form, "", &output, &mut random), expected, "{output:?}");
        }
    }
}

/// The calls' text with each of its markers in turn written `times` times.
fn with_each_marker(form: &CallForm, calls: &[ToolCall], times: usize) -> Vec<String> {
    let fenced = form.write_marked(calls, &|marker| format!("\0{marker}\0"));
    let pieces: Vec<_> = fenced.split('\0').collect();
    // A second `>` before an unquoted value that shares its line is simply a call with another value.
    let starts_a_value = |marker: &str| matches!((form.name, marker), ("Seed", ">") | ("MiniMax M2", "\">"));
    let markers = (1..pieces.len()).step_by(2).filter(|&at| !pieces[at].is_empty());
    let markers = markers.filter(|&at| times == 0 || !starts_a_value(pieces[at]));
    markers.map(|at| [pieces[..at].concat(), pieces[at].repeat(times), pieces[at + 1..].concat()].concat()).collect()
}

#[test]
fn a_dropped_or_doubled_marker_gives_the_call_or_the_text() {
    let mut random = Random::new(2);
    for form in FORMS {
        for _ in 0..12 {
            // Two like calls with no arguments and no marker between them are one call with its tag doubled.
            let mut calls = random.calls();
            calls.dedup();
            for output in [0, 2].into_iter().flat_map(|times| with_each_marker(form, &calls, times)) {
                let reading = parse(form, "", &output, &mut random);
                let mut meant = calls.iter().map(|call| &call.function);
                let all_were_meant = reading.calls.iter().all(|call| meant.any(|meant| meant == call));
                assert!(all_were_meant, "{output:?} gave {reading:?}");
                assert!(reading.calls.len() == calls.len() || !reading.text.is_empty(), "{output:?} lost a call");
                assert!(!reading.calls.is_empty() || reading.text == output, "{output:?} gave {reading:?}");
            }
        }
    }
}

#[test]
fn a_dropped_or_doubled_bracket_gives_the_call_or_the_text() {
    let arguments = r#"{"places":[{"within":{"name":"a"},"name":"b"},{"name":"c"}],"tags":["d","e"],"level":3}"#;
    let (calls, mut random) = ([ToolCall::new("a1b2c3d4e", "lamp", arguments)], Random::new(7));
    for form in FORMS {
        let written = form.write(&calls);
        for ((at, bracket), times) in written.match_indices(['{', '}', '[', ']']).flat_map(|at| [(at, 0), (at, 2)]) {
            let output = [&written[..at], &bracket.repeat(times), &written[at + 1..]].concat();
            let reading = parse(form, "", &output, &mut random);
            assert!(reading.calls == functions(&calls) || reading.text == output, "{output:?} gave {reading:?}");
        }
    }
}

fn attic() -> [ToolCall; 1] {
    [ToolCall::new("a1b2c3d4e", "lamp", r#"{"room":"attic","level":3}"#)]
}

#[test]
fn a_dropped_or_doubled_outer_marker_has_one_reading_in_every_form() {
    let mut random = Random::new(3);
    for form in FORMS {
        let written = form.write(&attic());
        for (marker, times) in [(form.open, 0), (form.open, 2), (form.close, 0), (form.close, 2)] {
            let output = written.replacen(marker, &marker.repeat(times), 1);
            let expected = Reading { calls: functions(&attic()), ..Reading::default() };
            assert_eq!(parse(form, "", &output, &mut random), expected, "{output:?}");
        }
        if !form.bare && (matches!(form.body, Body::Named(_)) || form.name == "Hermes") {
            let output = format!("One moment.\n\n{}", written.replacen(form.open, "", 1));
            let expected = Reading { text: "One moment.".into(), calls: functions(&attic()), ..Reading::default() };
            assert_eq!(parse(form, "", &output, &mut random), expected, "{output:?}");
        }
    }
}

#[test]
fn a_call_in_reasoning_counts_only_if_nothing_follows_it() {
    let mut random = Random::new(4);
    for form in FORMS.into_iter().filter(|form| !form.bare) {
        let (call, calls) = (form.write(&attic()), functions(&attic()));
        let draft = format!("Dark.\n{call}");
        for (output, reasoning, text, calls) in [
            (draft.clone(), "Dark.".into(), "", calls.clone()),
            (format!("{draft}\n</think>\n"), "Dark.".into(), "", calls.clone()),
            (format!("{draft}\n</think>\n{call}"), draft.clone(), "", calls.clone()),
            (format!("{draft}\nNo.</think>"), format!("{draft}\nNo."), "", Vec::new()),
            (format!("{draft}</think>No need."), draft.clone(), "No need.", Vec::new()),
            (format!("Use {}</think>{call}", form.open), format!("Use {}", form.open), "", calls.clone()),
        ] {
            let expected = Reading { reasoning, text: text.into(), calls };
            assert_eq!(parse(form, "<think>", &output, &mut random), expected, "{output:?}");
        }
        let mut parser = ReplyParser::in_form(form, &tools(false), "<think>");
        parser.read(&draft);
        assert_eq!(parser.end(true), [Parsed::Reasoning(format!("\n{call}"))], "a model that was cut off");
    }
}

#[test]
fn long_arguments_stream_and_a_cut_call_is_abandoned() {
    let lines = "a line of a long file\\n".repeat(40);
    for form in FORMS {
        for arguments in [format!(r#"{{"room":"{lines}END"}}"#), format!(r#"{{"tags":["{lines}END"]}}"#)] {
            let written = form.write(&[ToolCall::new("a1b2c3d4e", "lamp", arguments)]);
            let unfinished = written.split("END").next().unwrap();
            let mut parser = ReplyParser::in_form(form, &tools(false), "");
            let parts: Vec<_> = unfinished.split_inclusive("file").flat_map(|line| parser.read(line)).collect();
            assert_eq!(parts[0], Parsed::CallBegun("lamp".into()));
            assert!(parts.len() > 30 && parts[1..].iter().all(|part| matches!(part, Parsed::Arguments(_))));
            assert_eq!(parser.end(true), [Parsed::CallAbandoned, Parsed::Text(unfinished.into())], "{}", form.name);
        }
    }
}

#[test]
fn every_prefix_of_a_call_is_the_call_or_text() {
    for form in FORMS {
        let written = form.write(&attic());
        for (end, _) in written.char_indices() {
            let mut parser = ReplyParser::in_form(form, &tools(false), "");
            for part in [parser.read(&written[..end]), parser.end(true)].concat() {
                assert!(!matches!(part, Parsed::Call(call) if call != attic()[0].function), "{:?}", &written[..end]);
            }
        }
    }
}

/// Each of these would take hours if a push read again what earlier ones had.
#[test]
fn long_answers_are_read_in_one_pass() {
    const COUNT: usize = 30_000;
    for (name, start, repeated) in [
        ("Hermes", r#"<tool_call>{"name": "lamp", "arguments": {"room": ""#, "<tool_call> "),
        ("Hermes", "<think>", "<tool_call>{ "),
        ("Hermes", "", "           \n"),
        ("Qwen's XML", "<tool_call><function=lamp><parameter=room>\n", "<tool_call> <"),
        ("Qwen's XML", "<tool_call><function=lamp><parameter=other>\n[", "1234567890, "),
        ("Gemma 4", "", "<|tool_call>call:lamp{tags:[["),
        ("GLM", "", "lamp lamp_ti "),
    ] {
        let pieces = [&[start][..], &[repeated; COUNT]].concat();
        let reading = read(ReplyParser::in_form(form(name), &tools(false), ""), &pieces);
        assert!(reading.calls.is_empty() && reading.text.len() + reading.reasoning.len() >= COUNT * repeated.len() - 1);
    }
}

#[test]
fn a_json_answer_keeps_the_markers_in_its_strings() {
    let answer = format!("{{\"a\": {}}}", json!(form("Qwen's XML").write(&attic()).replace('\n', "") + "</think>"));
    let mut parser = ReplyParser::in_form(form("Qwen's XML"), &tools(false), "");
    parser.expect_json_answer();
    assert_eq!(read(parser, &["\n", &answer]), Reading { text: answer, ..Reading::default() });
}

#[test]
fn a_json_answer_that_resembles_a_call_is_the_answer() {
    let answer = r#"{"name": "lamp", "arguments": {"room": "attic"}}"#;
    for form in FORMS.into_iter().filter(|form| !form.bare) {
        let mut parser = ReplyParser::in_form(form, &tools(false), "");
        parser.expect_json_answer();
        assert_eq!(read(parser, &[answer]), Reading { text: answer.into(), ..Reading::default() }, "{}", form.name);
    }
}

#[test]
fn a_prefill_is_not_given_out_again() {
    // Each prefill ends in something that the parser holds back.
    for prefill in ["one, two, ", "a <", "the lamp", "so </th"] {
        for (prompt_end, reasoning, text) in [("", "", "x."), ("<think>", "x.", "")] {
            let mut parser = ReplyParser::in_form(form("GLM"), &tools(false), prompt_end);
            parser.continue_after(prefill);
            let expected = Reading { reasoning: reasoning.into(), text: text.into(), calls: Vec::new() };
            assert_eq!(read(parser, &["x."]), expected, "{prefill:?}");
        }
    }
}

/// The name of the form of a template that renders each call as `call`, and also holds `remark`.
fn form_of(remark: &str, call: &str) -> Result<&'static str, UnknownForm> {
    let source = format!(
        "{{# {remark} #}}{{{{ tools | tojson }}}}{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ m.content }}}}\
         {{% for call in m.tool_calls or [] %}}{{% set f = call.function %}}{call}{{% endfor %}}<end>{{% endfor %}}\
         {{{{ '<assistant>' if add_generation_prompt }}}}"
    );
    let template = ChatTemplate::from_source(&source, &crate::gguf::Metadata::default()).unwrap();
    let form = CallForm::of(&source, &|messages, options| template.render_verbatim(messages, options));
    let options = ChatOptions { tools: vec![tool("f", json!({}), false)], ..ChatOptions::default() };
    assert_eq!(ReplyParser::for_template(&template, &options, "", false).is_ok(), form.is_ok());
    form.map(|form| form.name)
}

#[test]
fn a_template_is_known_by_the_call_that_it_renders() {
    let json = "{{ f.arguments | tojson }}";
    let each = |text: &str| format!("{{% for key, value in f.arguments | items %}}{text}{{% endfor %}}");
    let glm = each("<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n");
    for (call, name) in [
        (
            format!(r#"<think></think><tool_call>{{"name": "{{{{ f.name }}}}", "arguments": {json} }}</tool_call>"#),
            "Hermes",
        ),
        (format!("<tool_call>{{{{ f.name }}}}\n{glm}</tool_call>"), "GLM"),
        (format!(r#"{{"name": "{{{{ f.name }}}}", "parameters": {json} }}"#), "Llama 3"),
        (format!("<function={{{{ f.name }}}}>{json}</function>"), "Functionary 3.1"),
        (format!(r#"<tool_call>{{"arguments": {json}, "name": "{{{{ f.name }}}}"}}</tool_call>"#), "Hermes"),
        ("[TOOL_CALLS] [{{ f | tojson }}]".into(), "Mistral's list"),
        ("<|python_tag|>{{ f | tojson }}".into(), "Llama 3"),
        (format!("[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{json}"), "Mistral"),
    ] {
        assert_eq!(form_of("<|tool_call> <|start_header_id|>ipython", &call), Ok(name));
        let wrapped = form_of("", &format!("<act>{call}</act>"));
        assert!(matches!(&wrapped, Err(UnknownForm::Unread(shown)) if shown.starts_with("`<act>")), "{wrapped:?}");
    }
    let python = format!("<|tool_call_start|>[{{{{ f.name }}}}({})]", each("{{ key }}={{ value }},"));
    assert!(matches!(form_of("<tool_call>", &python), Err(UnknownForm::Unread(_))));
    let python =
        format!("<|tool_call_start|>[{{{{ f.name }}}}({})]<|tool_call_end|>", each("{{ key }}={{ value | tojson }},"));
    assert_eq!(form_of("<tool_call>", &python), Ok("LFM2"));
}

#[test]
fn a_template_that_renders_no_call_is_known_by_what_it_asks_for() {
    for call in ["", "{{ call | tojson }}"] {
        let hermes = r#"in <tool_call></tool_call> tags: <tool_call>{"name": NAME, "arguments": JSON}</tool_call>"#;
        assert_eq!(form_of(hermes, call), Ok("Hermes"));
        assert_eq!(form_of("write <|tool_call|> and a JSON list", call), Ok("Granite 3"));
        assert_eq!(form_of("<|start_header_id|>ipython <function=NAME>{JSON}</function>", call), Ok("Functionary 3.1"));
        assert_eq!(form_of("nothing", call), Err(UnknownForm::Absent));
        for other in ["<tool_call><invoke name=NAME></invoke></tool_call>", "<tool_call>NAME(KEY=VALUE)</tool_call>"] {
            assert_eq!(form_of(other, call), Err(UnknownForm::Unread(format!("`{other}`"))));
        }
    }
}

#[test]
fn only_a_forms_own_markers_are_rewritten() {
    let call = ToolCall::new("1", "<|tool_call>", r#"{"a": "<tool_call|>"}"#);
    let written = form("Gemma 4").write_marked(&[call], &|marker| "#".repeat(marker.len().min(1)));
    assert_eq!(written, "##<|tool_call>{a:#<tool_call|>#}#");
}

#[test]
fn pythons_calls_are_read_with_its_own_quotes_and_words() {
    let output = "<|tool_call_start|>[lamp(room='it\\'s', on=True, note=None, tags=['a']), ping()]<|tool_call_end|>On.";
    let arguments = r#"{"room":"it's","on":true,"note":null,"tags":["a"]}"#;
    let calls = functions(&[ToolCall::new("", "lamp", arguments), ToolCall::new("", "ping", "{}")]);
    let expected = Reading { text: "On.".into(), calls, ..Reading::default() };
    assert_eq!(parse(form("LFM2"), "", output, &mut Random::new(8)), expected);
    let shown = "Write [ping()] to call it.";
    assert_eq!(parse(form("LFM2"), "", shown, &mut Random::new(8)).text, shown);
}

#[test]
fn harmonys_messages_are_told_apart_by_their_headers() {
    const THOUGHT: &str = "<|channel|>analysis<|message|>Dark, a < b.<|end|><|start|>assistant";
    let (mut random, attic) = (Random::new(9), attic());
    let json = &attic[0].function.arguments;
    let mut parse = |prompt_end: &str, output: &str| {
        let parser = ReplyParser::new(&HARMONY.signs.concat(), &tools(false), prompt_end);
        let whole = read(parser.clone(), &[output]);
        (0..20).for_each(|_| assert_eq!(read(parser.clone(), &random.cut(output)), whole, "{output:?}"));
        whole
    };
    for (rest, text, calls) in [
        ("<|channel|>final<|message|>Set to=5.".to_owned(), "Set to=5.", 0),
        ("<|channel|>final <|constrain|>json<|message|>{}".into(), "{}", 0),
        ("to say it with no header".into(), "to say it with no header", 0),
        (format!("<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{json}"), "", 1),
        (format!(" to=functions.lamp<|channel|>commentary json<|message|>{json}"), "", 1),
        (format!("<|channel|>analysis to=functions.lamp<|channel|>commentary code<|message|>{json}"), "", 1),
        (
            format!("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=lamp<|message|>{json}"),
            "Wait.",
            1,
        ),
    ] {
        let expected = Reading { text: text.into(), calls: functions(&attic[..calls]), ..Reading::default() };
        assert_eq!(parse("<|start|>assistant", &rest), expected, "{rest:?}");
        if !rest.starts_with("to say") {
            let reasoned = Reading { reasoning: "Dark, a < b.".into(), ..expected };
            assert_eq!(parse("<|start|>assistant", &[THOUGHT, &rest].concat()), reasoned, "{rest:?}");
        }
    }
    let unknown = parse("assistant", "<|channel|>commentary to=browser.open<|message|>{}");
    assert!(unknown.calls.is_empty() && unknown.text.contains("browser.open"));
    assert_eq!(parse("<|channel|>final<|message|>", "to=5").text, "to=5");
    let long = format!("<|channel|>{}", "é".repeat(2000));
    assert_eq!(parse("assistant", &long).text, long);
}
