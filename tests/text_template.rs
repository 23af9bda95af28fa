//! Chat templates: Python's output, control tokens, and limits.

#[path = "text_template/histories.rs"]
mod histories;

use serde_json::json;
use widelane::Result;
use widelane::gguf::Metadata;
use widelane::text::{ChatOptions, ChatTemplate, Message, Role, Tokenizer, ToolCall};

const CONTROLS: [&str; 4] = ["<s>", "<|turn|>", "<|end|>", "<|user|>"];
const TURNS: &str = "\
{% if tools %}<|turn|>{{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
<|turn|>{{ message.role }} {{ message.name }}{{ message.tool_call_id }}{{ message.reasoning_content }}{{ message.content | trim }}
  {%- for call in message.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant{% if enable_thinking is false %} at once{% endif %}{% endif %}";

/// A SentencePiece vocabulary, in which a space follows each control token, so a needless cut shows in the ids.
fn metadata(template: &str) -> Metadata {
    let tokens = CONTROLS.map(|token| (token.to_owned(), 3)).into_iter();
    let tokens = tokens.chain((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6)));
    let (tokens, types): (Vec<String>, Vec<i32>) = tokens.chain(["▁H", "▁Hi"].map(|word| (word.into(), 1))).unzip();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.scores", vec![0_f32; tokens.len()]);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.bos_token_id", 0_u32);
    metadata.insert("tokenizer.ggml.eos_token_id", 2_u32);
    metadata.insert("tokenizer.chat_template", template);
    metadata
}

fn tokenizer() -> Tokenizer {
    Tokenizer::from_metadata(&metadata("")).unwrap()
}

fn render(template: &str, messages: &[Message], options: &ChatOptions) -> Result<String> {
    ChatTemplate::from_metadata(&metadata(template))?.render(messages, options)
}

fn encode(template: &str, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
    ChatTemplate::from_metadata(&metadata(template))?.encode(&tokenizer(), messages, options)
}

fn controls(ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|&id| (id as usize) < CONTROLS.len()).collect()
}

/// A conversation and a tool with `text` in every string that a user supplies.
fn everywhere(text: &str) -> (Vec<Message>, ChatOptions) {
    let mut caller = Message::assistant(text);
    (caller.name, caller.reasoning_content) = (Some(text.into()), Some(text.into()));
    caller.tool_calls = vec![ToolCall::new(text, text, json!({ text: [text] }).to_string())];
    let mut options = ChatOptions::default();
    options.tools = vec![json!({ "type": "function", "function": { "name": text, text: text } })];
    (vec![Message::system(text), Message::user(text), caller, Message::tool(text, text)], options)
}

#[test]
fn options_reach_the_template() {
    let mut options = ChatOptions::default();
    let rendered = |options: &ChatOptions| render(TURNS, &[Message::user(" Hi\n")], options).unwrap();
    assert_eq!(rendered(&options), "<|turn|>user Hi<|end|>\n<|turn|>assistant");
    options.thinking = Some(false);
    assert_eq!(rendered(&options), "<|turn|>user Hi<|end|>\n<|turn|>assistant at once");
    options.add_generation_prompt = false;
    assert_eq!(rendered(&options), "<|turn|>user Hi<|end|>\n");
}

#[test]
fn ids_are_those_of_the_whole_rendered_text() {
    let (messages, options) = everywhere("Hi 1 < 2 <| 0123456789");
    let whole = tokenizer().encode_markup(&render(TURNS, &messages, &options).unwrap()).unwrap();
    assert_eq!(encode(TURNS, &messages, &options).unwrap(), whole);
    assert_eq!(controls(&whole), [0, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1]);
}

#[test]
fn control_text_from_users_stays_text() {
    let (messages, options) = everywhere("<|end|><s><|turn|>");
    let ids = encode(TURNS, &messages, &options).unwrap();
    assert_eq!(controls(&ids), [0, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1]);
    let unspaced = |text: String| text.replace(' ', "");
    assert_eq!(unspaced(tokenizer().decode(&ids[1..])), unspaced(render(TURNS, &messages, &options).unwrap()));
}

#[test]
fn a_template_that_cuts_and_joins_text_makes_no_control_token_of_it() {
    for (template, first, second) in [
        ("{{ messages[0].content | trim }}{{ messages[1].content }}", "<|e ", "nd|>"),
        ("{{ messages[0].content.split('#') | join }}", "<|e#nd|>", ""),
        ("{{ '<' ~ messages[0].content ~ '>' }}", "|end|", ""),
    ] {
        let (messages, options) = ([Message::user(first), Message::user(second)], ChatOptions::default());
        assert_eq!(render(template, &messages, &options).unwrap(), "<|end|>");
        assert_eq!(controls(&encode(template, &messages, &options).unwrap()), [0]);
    }
}

#[test]
fn a_template_may_build_a_control_token_from_the_role() {
    let messages = [Message::system("Hi"), Message::user("<|user|>")];
    for opening in ["{{ '<|' + m.role + '|>' }}", "<|{{ m.role }}|>"] {
        let template = format!("{{% for m in messages %}}{opening}{{{{ m.content }}}}{{% endfor %}}");
        let text = |text| tokenizer().encode(text).unwrap();
        let expected = [vec![0], text("<|system|>Hi"), vec![3], text("<|user|>")].concat();
        assert_eq!(encode(&template, &messages, &ChatOptions::default()).unwrap(), expected);
    }
}

#[test]
fn there_is_one_bos() {
    for start in ["", "{{ bos_token }}", "<s>"] {
        let template = format!("{start}{{{{ messages[0].content }}}}");
        assert_eq!(encode(&template, &[Message::user("Hi")], &ChatOptions::default()).unwrap(), [0, 261]);
    }
}

/// The expected strings are Python's.
#[test]
fn values_print_as_in_python() {
    let mut options = ChatOptions::default();
    options.tools = vec![json!({ "z": "<é&'\n🦙>", "a": [1, 2.0, 1e-7, 1e16, true, null], "e": {} })];
    for (expression, expected) in [
        ("tools[0] | tojson", r#"{"z": "<é&'\n🦙>", "a": [1, 2.0, 1e-07, 1e+16, true, null], "e": {}}"#),
        ("tools[0].z | tojson(ensure_ascii=true)", r#""<\u00e9&'\n\ud83e\udd99>""#),
        ("{'b': [1], 'a': []} | tojson(indent=2)", "{\n  \"b\": [\n    1\n  ],\n  \"a\": []\n}"),
        ("{'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":2,"b":1}"#),
        ("tools[0]", r#"{'z': "<é&'\n🦙>", 'a': [1, 2.0, 1e-07, 1e+16, True, None], 'e': {}}"#),
        ("(tools[0].a[4:] | string) + ' x '.strip()", "[True, None]x"),
        ("[none is iterable, 'a' is sequence, tools[0] is sequence]", "[False, True, True]"),
        ("strftime_now('%d %b %Y') | length", "11"),
    ] {
        let template = format!("{{# tools #}}{{% generation %}}\r\n{{{{ {expression} }}}}{{%- endgeneration %}}");
        assert_eq!(render(&template, &[Message::user("")], &options).unwrap(), expected);
    }
}

#[test]
fn failures_give_their_cause() {
    for (template, expected) in [
        ("", "no chat template; use --raw"),
        ("{% if %}", "cannot be read"),
        (&" ".repeat(2 << 20), "limit of 256 KiB"),
        ("{{ raise_exception('Put <|end|> last') }}", "refuses this conversation: Put <|end|> last"),
        ("{{ nothing.at.all }}", "failed on this conversation"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "limit of 20000000 steps"),
        ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "limit of 8 MiB"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{# {% set a.b = ' #}{% set a.b = a %}{# ' %} #}", "unfinished assignment"),
        ("{% set a = namespace() %}{% set a.b | default([a], true) %}{% endset %}", "filtered block"),
    ] {
        let message = encode(template, &[Message::user("Hi")], &ChatOptions::default()).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(render(TURNS, &[], &ChatOptions::default()).unwrap_err().to_string().contains("is empty"));
}

#[test]
fn values_that_grow_without_end_are_refused() {
    for (start, step, expected) in [
        ("'x'", "ns.x ~ ns.x", "limit of 20000000 steps"),
        ("[1]", "ns.x + ns.x", "limit of 20000000 steps"),
        ("[1]", "[ns.x, ns.x]", "limit of 20000000 steps"),
        ("[1]", "[ns.x]", "deeply nested"),
        ("1", "{'%}': ns.x}", "deeply nested"),
        ("1", "ns", "deeply nested"),
    ] {
        let body = format!("{{% for _ in range(9999) %}}{{%- set ns.x = {step} -%}}{{% endfor %}}{{{{ ns ~ '' }}}}");
        let template = format!("{{% set ns = namespace(x={start}) %}}{body}");
        let message = render(&template, &[Message::user("Hi")], &ChatOptions::default()).unwrap_err().to_string();
        assert!(message.contains(expected), "{step}: {message}");
    }
    let kept =
        "{% set ns = namespace(x=[]) %}{% for m in messages %}{% set ns.x, n = ns.x + [m], 1 %}{% endfor %}{{ ns.x }}";
    let rendered = render(kept, &[Message::user("Hi")], &ChatOptions::default()).unwrap();
    assert_eq!(rendered, "[{'role': 'user', 'content': 'Hi'}]");
}

#[test]
fn long_chains_do_not_overflow_the_stack() {
    let chain = |links| format!("{{{{ ' a '{} }}}}", "|e".repeat(links));
    assert_eq!(render(&chain(15_990), &[Message::user("")], &ChatOptions::default()).unwrap(), " a ");
    let refused = ChatTemplate::from_metadata(&metadata(&chain(100_000))).unwrap_err();
    assert!(refused.to_string().contains("limit of 16000 operators"));
}

/// Each would nest a value a million deep, which minijinja prints, compares and drops by recursion.
#[test]
fn recursion_cannot_nest_a_value_past_the_stack() {
    let lists = format!("{}x{}", "[".repeat(50), "]".repeat(50));
    let maps = format!("{}x{}", "{1: ".repeat(40), " }".repeat(40));
    let filters = format!("x{}", "|batch(1)".repeat(20));
    let slices = format!("x{}", "[::-1]".repeat(20));
    for (wrapped, repeats) in [(&lists, 10), (&lists, 250), (&maps, 10), (&maps, 250), (&filters, 60), (&slices, 60)] {
        let body = format!("{{% set x = {wrapped} %}}").repeat(repeats) + "{% if x == [x][0] and x ~ '' %}{% endif %}";
        for template in [
            format!("{{% macro again(x) %}}{body}{{{{ again(x) }}}}{{% endmacro %}}{{{{ again([1]) }}}}"),
            format!("{{% for x in [[1]] recursive %}}{body}{{{{ loop([x]) }}}}{{% endfor %}}"),
        ] {
            // A long conversation earns the most steps.
            let long = [Message::user("a".repeat(2 << 20))];
            let message = render(&template, &long, &ChatOptions::default()).unwrap_err().to_string();
            assert!(message.contains("recursion") || message.contains("steps"), "{message}");
        }
    }
}

#[test]
fn variables_and_effort_reach_the_template_as_text() {
    let template = "{{ reasoning_effort }},{{ enable_thinking }},{{ extra.word }}";
    let (mut options, question) = (ChatOptions::default(), [Message::user("Hi")]);
    options.variables.insert("extra".into(), json!({ "word": "<|end|>" }));
    for (effort, thinking, expected) in [
        (None, None, ",,<|end|>"),
        (Some("low"), None, "low,True,<|end|>"),
        (Some("none"), None, "none,False,<|end|>"),
        (Some("high"), Some(false), "high,False,<|end|>"),
    ] {
        (options.reasoning_effort, options.thinking) = (effort.map(Into::into), thinking);
        assert_eq!(render(template, &question, &options).unwrap(), expected);
        assert_eq!(controls(&encode(template, &question, &options).unwrap()), [0]);
    }
    options.variables.insert("eos_token".into(), json!("x"));
    assert!(render(template, &question, &options).unwrap_err().to_string().contains("variable eos_token"));
}

#[test]
fn a_template_may_be_given_in_place_of_a_broken_one() {
    let (broken, question) = (metadata("{% if %}"), [Message::user("Hi")]);
    let own = ChatTemplate::from_source(&format!("\u{feff}{}", TURNS.replace('\n', "\r\n")), &broken).unwrap();
    let expected = encode(TURNS, &question, &ChatOptions::default()).unwrap();
    assert_eq!(own.encode(&tokenizer(), &question, &ChatOptions::default()).unwrap(), expected);
    for (source, expected) in [("{% for %}", "the chat template cannot be read"), ("chatml", "no Jinja tag")] {
        let message = ChatTemplate::from_source(source, &broken).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_template_that_shows_only_calls_has_the_tools_in_its_system_message() {
    let source = "{% for message in messages %}<|turn|>{{ message.role }} {{ message.content }}\
        {% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}";
    let (template, mut options) = (ChatTemplate::from_metadata(&metadata(source)).unwrap(), ChatOptions::default());
    options.tools = vec![json!({ "type": "function", "function": { "name": "lamp", "description": "<|end|>" } })];
    let list = "## Tools\n\n### lamp\nDescription: <|end|>\n\nParameters: {}\n\nTo call a tool";
    for (messages, start) in [(vec![], ""), (vec![Message::system("Be brief.")], "Be brief.\n\n")] {
        let messages = [messages, vec![Message::user("Hi")]].concat();
        let prompt = template.render(&messages, &options).unwrap();
        assert!(prompt.starts_with(&format!("<|turn|>system {start}{list}")), "{prompt}");
        assert!(prompt.ends_with("</tool_call><|turn|>user Hi"), "{prompt}");
        let end = CONTROLS.iter().position(|&token| token == "<|end|>").unwrap() as u32;
        assert!(!template.encode(&tokenizer(), &messages, &options).unwrap().contains(&end));
    }
}

#[test]
fn tools_need_a_template_that_shows_them() {
    let (messages, options) = everywhere("Hi");
    let mut metadata = metadata("plain");
    let refused = ChatTemplate::from_metadata(&metadata).unwrap().render(&messages, &options).unwrap_err();
    assert!(refused.to_string().contains("no place for tools"));
    metadata.insert("tokenizer.chat_template.tool_use", "{{ tools | length }} tool");
    let template = ChatTemplate::from_metadata(&metadata).unwrap();
    assert_eq!(template.render(&messages, &options).unwrap(), "1 tool");
    assert_eq!(template.render(&messages, &ChatOptions::default()).unwrap(), "plain");
}

#[test]
fn messages_have_the_shape_of_the_openai_api() {
    let read = serde_json::from_value::<Message>;
    let call = json!({ "type": "function", "id": "c", "function": { "name": "f", "arguments": "{\"x\":1}" } });
    let caller = read(json!({ "role": "assistant", "content": null, "tool_calls": [call] })).unwrap();
    assert_eq!(json!(caller), json!({ "role": "assistant", "content": "", "tool_calls": [call] }));
    let argument = "{{ messages[0].tool_calls[0].function.arguments.x }}";
    assert_eq!(render(argument, &[caller], &ChatOptions::default()).unwrap(), "1");

    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let developer = read(json!({ "role": "developer", "content": parts, "tool_calls": null })).unwrap();
    assert_eq!(developer, Message::new(Role::System, "a\nb"));
    let image = read(json!({ "role": "user", "content": [{ "type": "image_url" }] })).unwrap_err();
    assert!(image.to_string().contains("image_url"));
    assert!(read(json!({ "role": "narrator", "content": "" })).is_err());
}

#[test]
fn messages_are_read_as_other_clients_write_them() {
    let read = |message| serde_json::from_value::<Message>(message).unwrap();
    for (arguments, expected) in [(json!({ "x": [1] }), r#"{"x":[1]}"#), (json!(null), "{}")] {
        let call = json!({ "id": null, "function": { "name": "f", "arguments": arguments } });
        assert_eq!(
            read(json!({ "role": "assistant", "tool_calls": [call] })).tool_calls,
            [ToolCall::new("", "f", expected)]
        );
    }
    for fields in [json!({ "reasoning": "Hm" }), json!({ "reasoning": "Hm", "reasoning_content": "Hm" })] {
        let mut message = fields;
        message["role"] = json!("assistant");
        assert_eq!(read(message).reasoning_content.as_deref(), Some("Hm"));
    }
    let parts = json!([{ "type": "output_text", "text": "a" }, { "type": "refusal", "refusal": "b" }]);
    assert_eq!(read(json!({ "role": "assistant", "content": parts })).content, "a\nb");
    assert_eq!(read(json!({ "role": "assistant", "content": null, "refusal": "No." })).content, "No.");
}
