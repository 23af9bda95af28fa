//! Conversations as clients send them back, through small templates with the habits of real ones.

use serde_json::json;
use widelane::text::{ChatOptions, ChatTemplate, Message, Tokenizer, ToolCall};

use super::{controls, encode, render};

/// Shows each message as `[role text]`. `check` runs first for each, and `call` shows each of its calls `f`.
fn template(check: &str, call: &str) -> String {
    let calls = format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}");
    let calls = if call.is_empty() { "" } else { &calls };
    format!(
        "{{# tools #}}{{% set ns = namespace(turn=0) %}}{{% for m in messages %}}{check}\
         [{{{{ m.role }}}} {{{{ m.content }}}}{calls}]{{% endfor %}}{{{{ '[assistant ' if add_generation_prompt }}}}"
    )
}

fn refuse_if(condition: &str) -> String {
    format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}")
}

fn skip_if(condition: &str) -> String {
    format!("{{% if {condition} %}}{{% continue %}}{{% endif %}}")
}

/// As Mistral's: questions and answers alternate, and calls and results do not count.
fn alternation() -> String {
    let check = refuse_if("(m.role == 'user') != (ns.turn % 2 == 0)");
    format!(
        "{{% if m.role in ['user', 'assistant'] and not m.tool_calls %}}{check}{{% set ns.turn = ns.turn + 1 %}}{{% endif %}}"
    )
}

const CALL: &str = "({{ f.name }} {{ f.arguments | tojson }})";

fn calling(text: &str, calls: &[(&str, &str)]) -> Message {
    let mut message = Message::assistant(text);
    message.tool_calls = calls.iter().map(|&(id, arguments)| ToolCall::new(id, "lamp", arguments)).collect();
    message
}

fn exchange(text: &str, arguments: &str) -> [Message; 3] {
    [Message::user("Q"), calling(text, &[("call_1", arguments)]), Message::tool("call_1", "R")]
}

/// The prompt, without the opening of the model's turn.
#[track_caller]
fn shown(template: &str, messages: &[Message]) -> String {
    let prompt = render(template, messages, &ChatOptions::default()).unwrap();
    prompt.strip_suffix("[assistant ").unwrap_or(&prompt).to_owned()
}

#[test]
fn system_messages_go_where_the_template_shows_them() {
    let (system, user) = (Message::system, Message::user);
    let messages = [system("A"), system("B"), user("Q"), Message::assistant("Y"), system("C"), user("Z")];
    let as_sent = "[system A][system B][user Q][assistant Y][system C][user Z]";
    assert_eq!(shown(&template("", ""), &messages), as_sent);
    for objection in [refuse_if, skip_if] {
        let one_first = template(&objection("m.role == 'system' and not loop.first"), "");
        assert_eq!(shown(&one_first, &messages), "[system A\n\nB\n\nC][user Q][assistant Y][user Z]");
        let none = template(&objection("m.role == 'system'"), "");
        assert_eq!(shown(&none, &messages), "[user A\n\nB\n\nC\n\nQ][assistant Y][user Z]");
    }
    // Mistral Nemo's shows it only beside a question that comes last.
    let beside_last = template(&skip_if("m.role == 'system' and messages[-1].role != 'user'"), CALL);
    let messages = [&[system("A")][..], &exchange("", "{}")].concat();
    assert_eq!(shown(&beside_last, &messages), "[user A\n\nQ][assistant (lamp {})][tool R]");
}

#[test]
fn roles_are_made_to_alternate() {
    let (strict, user, assistant) = (template(&alternation(), CALL), Message::user, Message::assistant);
    let repeats = [assistant("A"), user("B"), user("C"), assistant("D"), assistant("E"), user("F")];
    assert_eq!(shown(&strict, &repeats), "[user ][assistant A][user B\n\nC][assistant D\n\nE][user F]");
    let interrupted = [&exchange("", "{}")[..], &[user("Z")]].concat();
    assert_eq!(shown(&strict, &interrupted), "[user Q][assistant (lamp {})][tool R][assistant  ][user Z]");
}

#[test]
fn arguments_are_given_as_the_template_reads_them() {
    let object = template("", "{% for key, value in f.arguments | items %}({{ key }}={{ value }}){% endfor %}");
    let texts = [template("", "{{ '' + f.arguments }}"), template("", "{{ f.arguments }}")];
    for (arguments, as_object, as_text) in [
        (r#"{"room":  "attic"}"#, "(room=attic)", r#"{"room":  "attic"}"#),
        (r#""{\"room\":1}""#, "(room=1)", r#"{"room":1}"#),
        ("null", "", "{}"),
        ("", "", "{}"),
        (r#"{"room": "at"#, r#"(unparsed_arguments={"room": "at)"#, r#"{"room": "at"#),
        ("[1]", "(unparsed_arguments=[1])", "[1]"),
    ] {
        assert_eq!(shown(&object, &exchange("", arguments)), format!("[user Q][assistant {as_object}][tool R]"));
        for text in &texts {
            assert_eq!(shown(text, &exchange("", arguments)), format!("[user Q][assistant {as_text}][tool R]"));
        }
    }
}

#[test]
fn ids_and_names_are_mended_and_still_match() {
    let check = refuse_if("m.role == 'tool' and m.tool_call_id | length != 9") + "{{ m.name }}{{ m.tool_call_id }}";
    let strict = template(&check, "{{ c.id }}{{ f.arguments.key }}");
    for [first, second] in [["call_1", "call_2"], ["", ""]] {
        let calls = calling("", &[(first, "{}"), (second, "{}")]);
        let messages = [Message::user("Q"), calls, Message::tool(first, "R"), Message::tool(second, "S")];
        let prompt = shown(&strict, &messages);
        let (first, second) = prompt["[user Q][assistant ".len()..][..18].split_at(9);
        assert_eq!(prompt, format!("[user Q][assistant {first}{second}]lamp{first}[tool R]lamp{second}[tool S]"));
        assert!(first != second && [first, second].concat().bytes().all(|byte| byte.is_ascii_alphanumeric()));
    }
}

#[test]
fn a_result_with_no_id_answers_an_open_call_of_its_own_tool() {
    let shows_ids = template("{{ m.tool_call_id }}", CALL);
    let mut calls = calling("", &[("a", "{}"), ("b", "{}"), ("c", "{}")]);
    calls.tool_calls[2].function.name = "fan".into();
    let mut from_fan = Message::tool("", "S");
    from_fan.name = Some("fan".into());
    let prompt =
        shown(&shows_ids, &[Message::user("Q"), calls, from_fan, Message::tool("a", "R"), Message::tool("", "T")]);
    for pair in ["c[tool S]", "a[tool R]", "b[tool T]"] {
        assert!(prompt.contains(pair), "{prompt}");
    }
}

#[test]
fn a_template_of_one_bare_call_gets_each_call_and_the_text_apart() {
    let only_a_call =
        "{% if m.tool_calls %}[call {{ m.tool_calls[0].function.arguments | tojson }}]{% continue %}{% endif %}";
    let calls = calling("T", &[("a", r#"{"n":1}"#), ("b", r#"{"n":2}"#)]);
    let messages = [Message::user("Q"), calls, Message::tool("b", "S"), Message::tool("a", "R")];
    let pairs = r#"[call {"n": 1}][tool R][call {"n": 2}][tool S]"#;
    assert_eq!(shown(&template(only_a_call, ""), &messages), format!("[user Q][assistant T]{pairs}"));
    let answered = [&messages[..], &[Message::assistant("Y"), Message::user("Z")]].concat();
    let strict = template(&(alternation() + only_a_call), "");
    assert_eq!(shown(&strict, &answered), format!("[user Q]{pairs}[assistant T\n\nY][user Z]"));
}

#[test]
fn results_become_questions_where_they_have_no_place() {
    let wrapped = "[user <tool_response>\nR\n</tool_response>]";
    for objection in [refuse_if, skip_if] {
        let no_results = template(&objection("m.role == 'tool'"), CALL);
        assert_eq!(shown(&no_results, &exchange("", "{}")), format!("[user Q][assistant (lamp {{}})]{wrapped}"));
        let after_calls = template(&objection("m.role == 'tool' and not loop.previtem.tool_calls"), CALL);
        assert_eq!(
            shown(&after_calls, &[Message::user("Q"), Message::tool("gone", "R")]),
            format!("[user Q]{wrapped}")
        );
        assert_eq!(shown(&after_calls, &exchange("", "{}")), "[user Q][assistant (lamp {})][tool R]");
    }
}

/// As SmolLM3's, which reads `xml_tools`, and Granite 3.1's, whose marker is a control token.
#[test]
fn calls_are_written_in_the_models_form_where_the_template_leaves_them_out() {
    let mut options = ChatOptions::default();
    options.tools = vec![json!({ "type": "function", "function": { "name": "lamp" } })];
    let asks = r#"{{ xml_tools[0].function.name }}: <tool_call>{"name": ..., "arguments": ...}</tool_call>"#;
    let prompt = render(&(asks.to_owned() + &template("", "")), &exchange("T", r#"{"n": 1}"#), &options).unwrap();
    let call = "<tool_call>\n{\"name\": \"lamp\", \"arguments\": {\"n\": 1}}\n</tool_call>";
    assert!(prompt.starts_with("lamp: ") && prompt.contains(&format!("[assistant T\n{call}][tool R]")), "{prompt}");

    let mut metadata = super::metadata(&("{# <|tool_call|> #}".to_owned() + &template("", "")));
    let mut tokens: Vec<String> =
        metadata.required::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().into_iter().map(Into::into).collect();
    tokens[3] = "<|tool_call|>".into();
    metadata.insert("tokenizer.ggml.tokens", tokens);
    let template = ChatTemplate::from_metadata(&metadata).unwrap();
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    let messages = exchange("<|tool_call|>", r#"{"n": "<|tool_call|><|end|>"}"#);
    assert_eq!(controls(&template.encode(&tokenizer, &messages, &options).unwrap()), [0, 3]);
}

#[test]
fn reasoning_and_tools_are_given_as_the_template_reads_them() {
    let mut messages = exchange("", "{}");
    messages[1].reasoning_content = Some("Hm".into());
    for key in ["reasoning_content", "reasoning", "thinking"] {
        let reads = template(&format!("{{{{ m.{key} }}}}"), CALL);
        assert_eq!(shown(&reads, &messages), "[user Q]Hm[assistant (lamp {})][tool R]");
    }
    let describes = "{% for t in tools %}{{ '<' + t.function.description + '>' }}{{ t.function.parameters.required | length }}{% endfor %}";
    let mut options = ChatOptions::default();
    options.tools = vec![json!({ "type": "function", "function": { "name": "lamp" } })];
    assert_eq!(render(describes, &messages[..1], &options).unwrap(), "<>0");
    assert_eq!(shown("{{ tools | length }}", &messages[..1]), "0");
}

#[test]
fn a_turn_that_the_template_closes_after_a_result_is_opened_again() {
    let gemma = "{% for m in messages %}{% if m.role == 'tool' %}{% continue %}{% endif %}<|turn>{{ m.role }} \
        {% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}\
        {{ messages[loop.index:] | selectattr('role', 'eq', 'tool') | map(attribute='content') | join if m.tool_calls }}\
        {{ m.content ~ '<turn|>\\n' if m.content or m.role == 'user' }}{% endfor %}\
        {{ '<|turn>model\\n' if messages[-1].role != 'tool' }}";
    assert_eq!(shown(gemma, &exchange("", "{}")), "<|turn>user Q<turn|>\n<|turn>assistant {}R");
    assert_eq!(
        shown(gemma, &exchange("T", "{}")),
        "<|turn>user Q<turn|>\n<|turn>assistant {}RT<turn|>\n<|turn>model\n"
    );
}

#[test]
fn the_last_message_is_continued_where_it_stops() {
    let thinks = "{% for m in messages %}<|turn|>{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}\
        {{ m.content | trim }}<|end|>{% endfor %}{{ '<|turn|><think>\\n' if add_generation_prompt }}";
    let mut options = ChatOptions::default();
    options.continue_final_message = true;
    for (reasoning, text, expected) in [
        (None, "Q, ", "<think></think>Q, "),
        (Some("Hm"), "<|end|>", "<think>Hm</think><|end|>"),
        (Some("Hm"), "", "<think>\nHm"),
        (None, "<think>Hm", "<think>Hm"),
        (None, "", "<think>\n"),
    ] {
        let mut messages = [Message::user("Q, "), Message::assistant(text)];
        messages[1].reasoning_content = reasoning.map(Into::into);
        assert_eq!(render(thinks, &messages, &options).unwrap(), format!("<|turn|>Q,<|end|><|turn|>{expected}"));
        assert_eq!(controls(&encode(thinks, &messages, &options).unwrap()), [0, 1, 2, 1]);
    }
    for messages in [&exchange("T", "{}")[..1], &exchange("T", "{}")[..2]] {
        assert!(render(thinks, messages, &options).unwrap_err().to_string().contains("can be continued"));
    }
}

#[test]
fn reasoning_is_continued_in_harmonys_channel() {
    let harmony = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}\
        {# <|channel|>commentary to=functions. <|call|> #}{{ '<|start|>assistant' if add_generation_prompt }}";
    let mut options = ChatOptions::default();
    options.continue_final_message = true;
    let mut messages = [Message::user("Q"), Message::assistant("")];
    messages[1].reasoning_content = Some("Hm".into());
    let prompt = render(harmony, &messages, &options).unwrap();
    assert!(prompt.ends_with("<|start|>assistant<|channel|>analysis<|message|>Hm"), "{prompt}");
}
