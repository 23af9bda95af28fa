//! Lets a model call a tool, and takes its last word as JSON: `cargo run --release --example agent MODEL`.
//! The model's template must have a place for tools, as Qwen's and SmolLM3's do.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use widelane::text::Message;
use widelane::{Error, FinishReason, LoadOptions, Model, Request, Session, import};

const MOST_TURNS: usize = 5;

fn main() -> widelane::Result<()> {
    let name = std::env::args().nth(1).ok_or_else(|| Error::BadInput("give a model that can call tools".into()))?;
    let model = Model::load(import::resolve(&name)?, &LoadOptions::default())?;
    let mut session = Session::new(&model);

    let word = json!({ "type": "object", "properties": { "word": { "type": "string" } }, "required": ["word"] });
    let function =
        json!({ "name": "count_letters", "description": "A word's length.", "parameters": word, "strict": true });
    let result =
        json!({ "type": "object", "properties": { "letters": { "type": "integer" } }, "required": ["letters"] });
    let mut messages =
        vec![Message::user(r#"How long is "incomprehensible"? Use the tool, then answer as {"letters": N}."#)];

    for _ in 0..MOST_TURNS {
        let mut request = Request::chat(messages.clone());
        request.tools = vec![json!({ "type": "function", "function": function })];
        request.schema = Some(result.clone());
        let answer = session.respond(&request, |_| ControlFlow::Continue(()))?;
        if answer.finish_reason != FinishReason::ToolCalls {
            println!("{}", answer.text);
            return Ok(());
        }
        messages.push(answer.message());
        for call in &answer.tool_calls {
            let arguments: Value = call.function.arguments.parse().unwrap_or_default();
            let letters = arguments["word"].as_str().unwrap_or_default().chars().count();
            messages.push(Message::tool(&call.id, letters.to_string()));
        }
    }
    Err(Error::BadInput(format!("the model was still calling tools after {MOST_TURNS} turns")))
}
