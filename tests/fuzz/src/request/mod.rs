//! Any body as a request in any dialect: through the parser, the template and the grammar's compiler, and on through an answer drawn
//! from made-up logits. It must be answered or get a 400, and the reason that is logged must hold none of its text.

mod body;
mod dialects;

use std::sync::LazyLock;

use arbitrary::Unstructured;
use serde_json::Value;
use widelane::server::RequestTrial;
use widelane::text::ChatTemplate;
use widelane::{LoadOptions, Model};

use self::dialects::PATHS;

/// After this many tokens the made-up model wants only to end.
const LONGEST_WISH: usize = 60;
const CONTEXT: usize = 4096;
/// A grammar can forbid the end, and then this cuts the answer off.
const MOST_TOKENS: usize = 150;

/// How each template shows a call of `f`, and how it opens the model's turn.
const FORMS: [(&str, &str); 6] = [
    (r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>"#, "{# </think> #}"),
    (
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v }}\n\
         </parameter>\n{% endfor %}</function>\n</tool_call>",
        "{{ '<think></think>' if enable_thinking is false else '<think>' }}",
    ),
    (
        "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}\
         </arg_value>{% endfor %}</tool_call>",
        "",
    ),
    (
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | items %}{{ k }}:\
         {{ '<|\"|>' ~ v ~ '<|\"|>' if v is string else v }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
        "{# <channel|> #}",
    ),
    ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "{# [/THINK] #}"),
    (r#"{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#, "{# <|start_header_id|>ipython #}"),
];

static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let mut options = LoadOptions::default();
    (options.threads, options.time_kernels, options.context) = (Some(1), false, Some(CONTEXT));
    options.offload.plugin = "none".to_owned();
    Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/oracle/llama.gguf"), &options).unwrap()
});

static TRIALS: LazyLock<[RequestTrial; FORMS.len()]> = LazyLock::new(|| {
    FORMS.map(|(call, opening)| {
        let source = [
            "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}",
            "{% for c in m.tool_calls or [] %}{% set f = c.function %}",
            call,
            "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant: ",
            opening,
            "{% endif %}",
        ];
        RequestTrial::new(&MODEL, ChatTemplate::from_source(&source.concat(), MODEL.file().metadata()).unwrap())
    })
});

/// Whether the request was answered.
pub fn check(input: &[u8]) -> bool {
    let Some((&[form, kind, wishes], rest)) = input.split_first_chunk() else { return false };
    let (path, raw) = (PATHS[usize::from(kind) % PATHS.len()], usize::from(u8::MAX - kind) < PATHS.len());
    // Few strings of bytes are JSON, so most inputs are read as the choices that make a body.
    let body = if raw { rest.to_vec() } else { body::make(path, &mut Unstructured::new(rest)).into_bytes() };
    let shows = std::env::var_os("WIDELANE_FUZZ_SHOW").is_some();
    if shows {
        eprintln!("{path} {}", String::from_utf8_lossy(&body));
    }
    match TRIALS[usize::from(form) % FORMS.len()].answer(path, &body, made_up_model(wishes)) {
        Ok(values) => {
            assert!(!values.iter().any(|line| line.contains('\n')), "{values:?}");
            // A model's number may be too large for a tree of JSON.
            values.iter().filter_map(|line| line.parse().ok()).for_each(|reply| assert_calls_are_objects(&reply));
            true
        }
        Err((status, reason)) => {
            if shows {
                eprintln!("refused: {reason}");
            }
            // An item may refer to a response that is not stored, and a stream cannot take back a malformed call.
            assert!(status == 400 || status == 404 || reason == "malformed_tool_call", "{status}: {reason}");
            assert!(!reason.contains(body::SECRET), "{reason}");
            false
        }
    }
}

/// Rows of logits that favour tokens in an order that `seed` decides.
fn made_up_model(seed: u8) -> impl FnMut() -> Vec<f32> {
    let (mut state, mut written) = (u32::from(seed), 0);
    let tokenizer = MODEL.tokenizer().unwrap();
    move || {
        written += 1;
        let logit = |id| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let closes = tokenizer.ends_generation(id) || matches!(tokenizer.token_bytes(id), b"\"" | b"}" | b"]");
            (state >> 24) as f32 / 16.0 + if closes && written > LONGEST_WISH { 100.0 } else { 0.0 }
        };
        (0..tokenizer.len() as u32).map(logit).collect()
    }
}

fn assert_calls_are_objects(reply: &Value) {
    for call in reply["choices"][0]["message"]["tool_calls"].as_array().into_iter().flatten() {
        let arguments = call["function"]["arguments"].as_str().unwrap();
        assert!(arguments.starts_with('{') && arguments.ends_with('}'), "{call}");
    }
}

/// A template whose form is refused would leave that form's grammar untried.
#[test]
fn every_template_can_call_a_tool() {
    let body = br#"{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "tool_choice": "required",
        "tools": [{"type": "function", "function": {"name": "f"}}]}"#;
    for trial in TRIALS.iter() {
        trial.answer(dialects::CHAT, body, made_up_model(0)).unwrap();
    }
}

/// Bodies that were always refused would leave a dialect's reply untried. The model has no tokens for `/infill`.
#[test]
fn made_up_bodies_are_answered_in_every_dialect() {
    for (kind, path) in (0..).zip(PATHS).filter(|&(_, path)| path != "/infill") {
        assert!(check(&[0, kind, 0]), "{path}");
    }
}
