//! The library's request and its events, from a model that recites a script. tests/openai has the server's dialect.

mod common;

use std::ops::ControlFlow;

use common::reciting;
use proptest::prelude::*;
use serde_json::json;
use widelane::text::{ChatTemplate, Message};
use widelane::{Answer, Error, Event, FinishReason, GenerateOptions, Model, Prompt, Request, Session, ToolChoice};

const TEMPLATE: &str = r#"{# </think> #}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|im_end|>{% endfor %}assistant:"#;

fn question() -> Request {
    Request::chat([Message::user("Go on.")])
}

fn events(model: &Model, request: &Request) -> (Vec<Event>, Answer) {
    let mut events = Vec::new();
    let answer = Session::new(model).respond(request, |event| {
        events.extend((*event != Event::Progress).then(|| event.clone()));
        ControlFlow::Continue(())
    });
    (events, answer.unwrap())
}

#[test]
fn chat_sets_reasoning_apart_and_gives_the_next_message() {
    let model = reciting(&["<think>", "Hm.", "</think>", "\n\nYes."], TEMPLATE);
    let (mut session, mut messages) = (Session::new(&model), vec![Message::user("Well?")]);
    let first = session.chat(&messages).unwrap();
    let expected = json!({ "role": "assistant", "content": "Yes.", "reasoning_content": "Hm." });
    assert_eq!((json!(first.message()), first.finish_reason), (expected, FinishReason::Stop));
    assert_eq!(first.prompt_tokens, "user: Well?".len() + 1 + "assistant:".len());

    messages.extend([first.message(), Message::user("Sure?")]);
    assert_eq!(session.chat(&messages).unwrap().cached_tokens, first.prompt_tokens);
}

#[test]
fn a_call_is_begun_then_given_its_arguments_and_the_end_says_so() {
    let model = reciting(&["Wait.", r#"<tool_call>{"name": "lamp", "arguments": {"level":3}}</tool_call>"#], TEMPLATE);
    let mut request = question();
    request.tools = vec![json!({ "type": "function", "function": { "name": "lamp" } })];
    let (events, answer) = events(&model, &request);
    let [
        Event::Text(text),
        Event::CallBegun { id, name, .. },
        Event::Arguments(arguments),
        Event::End { reason, usage, .. },
    ] = &events[..]
    else {
        panic!("{events:?}")
    };
    assert_eq!([text, name, arguments], ["Wait.", "lamp", r#"{"level":3}"#]);
    assert_eq!((*reason, usage.completion_tokens), (FinishReason::ToolCalls, 2));
    assert_eq!(answer.tool_calls, [widelane::text::ToolCall::new(id, name, arguments)]);

    request.tool_choice = ToolChoice::Named("torch".into());
    let refused = Session::new(&model).respond(&request, |event| panic!("{event:?}"));
    assert!(matches!(refused, Err(Error::BadInput(_))));
}

#[test]
fn each_kind_of_raw_prompt_has_its_own_tokens_and_may_have_logprobs() {
    let model = reciting(&["One", " two"], TEMPLATE);
    let text = "a<|im_end|>";
    for (prompt, tokens) in
        [(Prompt::Text(text.into()), text.len()), (Prompt::Markup(text.into()), 2), (Prompt::Tokens(vec![7; 3]), 3)]
    {
        let mut request = Request::new(prompt);
        request.logprobs = Some(2);
        let (events, answer) = events(&model, &request);
        assert_eq!((answer.prompt_tokens, answer.text.as_str()), (tokens, "One two"));
        let Event::Logprobs(second) = &events[2] else { panic!("{events:?}") };
        assert!(second.chosen.bytes == b" two" && second.top[0] == second.chosen && second.top[1].logprob < -10.0);
    }
}

#[test]
fn breaking_off_is_followed_only_by_the_end() {
    let model = reciting(&["One", " two"], TEMPLATE);
    let mut seen = Vec::new();
    let answer = Session::new(&model).respond(&question(), |event| {
        seen.push(event.clone());
        ControlFlow::Break(())
    });
    assert!(matches!(&seen[..], [Event::Text(_), Event::End { reason: FinishReason::Cancelled, .. }]), "{seen:?}");
    assert_eq!(answer.unwrap().text, "One");
}

#[test]
fn a_session_can_be_given_a_template() {
    let model = reciting(&["One"], "{{ raise_exception('not this one') }}");
    let mut session = Session::new(&model);
    assert!(session.chat(&[Message::user("Hi")]).is_err());
    session.set_chat_template(ChatTemplate::from_source("{{ messages[0].content }}", model.file().metadata()).unwrap());
    assert_eq!(session.chat(&[Message::user("Hi")]).unwrap().prompt_tokens, 2);
}

#[test]
fn generate_calls_back_for_each_token_and_parses_nothing() {
    let (model, mut pieces) = (reciting(&["<think>\n", "Hm", "</think>"], TEMPLATE), Vec::new());
    let mut options = GenerateOptions::default();
    options.stops = vec!["Hm!".into()];
    let answer = Session::new(&model).generate(&[7], &options, |piece| {
        pieces.push(piece.to_owned());
        ControlFlow::Continue(())
    });
    assert_eq!(pieces, ["<think>\n", "", "Hm</think>"]);
    assert_eq!(answer.unwrap().text, pieces.concat());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// However the output is cut into tokens, the text is cut at its first stop string, and the reasoning is whole.
    #[test]
    fn stop_strings_cut_only_the_text(
        reasoning in "a[ab>\n]{0,8}b",
        text in "[ab>][ab>é\n]{0,12}b",
        stop in "[ab>é\n]{1,2}",
        token_length in 1..7_usize,
    ) {
        let preamble = format!("<think>\n{reasoning}\n</think>\n\n");
        let characters: Vec<char> = preamble.chars().chain(text.chars()).collect();
        let script: Vec<String> = characters.chunks(token_length).map(String::from_iter).collect();
        let model = reciting(&script.iter().map(String::as_str).collect::<Vec<_>>(), TEMPLATE);
        let mut request = Request::chat([Message::user("?")]);
        request.stops = vec![stop.clone()];
        let (events, answer) = events(&model, &request);

        let expected = text.split(&stop).next().unwrap();
        prop_assert_eq!((&answer.reasoning, answer.text.as_str()), (&reasoning, expected));
        let as_written = events.iter().filter_map(|event| match event {
            Event::Markup(text) | Event::Reasoning(text) | Event::Text(text) => Some(text.as_str()),
            _ => None,
        });
        prop_assert_eq!(as_written.collect::<String>(), preamble + expected);
    }
}
