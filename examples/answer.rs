//! Answers a question, then streams the answer to the next: `cargo run --release --example answer [MODEL]`.

use std::ops::ControlFlow;

use widelane::text::Message;
use widelane::{Event, LoadOptions, Model, Request, Session, import};

fn main() -> widelane::Result<()> {
    let name = std::env::args().nth(1).unwrap_or_else(|| import::DEFAULT_MODEL.to_owned());
    let model = Model::load(import::resolve(&name)?, &LoadOptions::default())?;
    let mut session = Session::new(&model);

    let question = Message::user("What colour is the sky?");
    let answer = session.chat(std::slice::from_ref(&question))?;
    println!("{}", answer.text);

    let mut request = Request::chat([question, answer.message(), Message::user("Why?")]);
    request.max_tokens = Some(200);
    let answer = session.respond(&request, |event| {
        if let Event::Text(text) = event {
            print!("{text}");
        }
        ControlFlow::Continue(())
    })?;
    println!("\n({} tokens)", answer.ids.len());
    Ok(())
}
