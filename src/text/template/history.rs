//! Rearranging a conversation, with none of its text dropped, until a template takes it.
//!
//! What a template would pass over in silence is known from its [`Habits`], and is always mended. What it refuses is
//! mended only once it has refused, with the gentlest remedy first.

use std::collections::{HashMap, HashSet, VecDeque};

use sha2::{Digest, Sha256};

use super::habits::Habits;
use super::renderer::{Renderer, arguments_object};
use crate::Result;
use crate::text::calls::PLAIN_JSON;
use crate::text::jinja::Failure;
use crate::text::{Message, Role};

/// What stands between two texts that have become one message.
const JOINT: &str = "\n\n";
/// The text of an assistant's turn that is put in to make roles alternate. Some templates refuse an empty one.
const FILLER: &str = " ";

/// Renders `messages`, in the shape nearest to their own that the template takes.
pub(super) fn render(renderer: &Renderer<'_>, messages: &[Message], open_turn: bool) -> Result<String> {
    let is_plain = |message: &Message| {
        matches!(message.role, Role::User | Role::Assistant)
            && message.tool_calls.is_empty()
            && message.reasoning_content.is_none()
    };
    let habits = match messages.iter().all(is_plain) {
        true => &Habits::TOLERANT,
        false => renderer.template.habits(renderer.options),
    };
    let remedies: [&dyn Fn(Vec<Message>) -> Vec<Message>; 5] = [
        &with_short_ids,
        &|messages| results_as_questions(messages, true),
        &alternating,
        &|messages| alternating(text_apart_from_calls(messages)),
        &|messages| alternating(results_as_questions(calls_as_text(messages, renderer), false)),
    ];

    let mut messages = suit(messages.to_vec(), habits, renderer);
    let mut outcome = renderer.render(&messages, &habits.layout, open_turn);
    for remedy in remedies {
        if !matches!(outcome, Err(Failure::Shape(_))) {
            break;
        }
        let remedied = remedy(messages.clone());
        if remedied != messages {
            messages = remedied;
            outcome = renderer.render(&messages, &habits.layout, open_turn);
        }
    }
    Ok(outcome?)
}

/// Moves all that a template of these `habits` would not show to where it does.
fn suit(mut messages: Vec<Message>, habits: &Habits, renderer: &Renderer<'_>) -> Vec<Message> {
    link_results(&mut messages);
    let ends_with_question =
        messages.iter().rfind(|it| it.role != Role::System).is_some_and(|it| it.role == Role::User);
    let shows_system = habits.system && (habits.system_with_any_ending || ends_with_question);
    if !habits.later_system || !shows_system {
        messages = with_one_system_message(messages);
    }
    if !habits.stray_results {
        messages = results_as_questions(messages, habits.results);
    }
    if !habits.parallel_calls {
        messages = with_single_calls(messages);
    }
    if !habits.text_with_calls {
        messages = text_apart_from_calls(messages);
    }
    if !habits.calls {
        messages = calls_as_text(messages, renderer);
    }
    if !shows_system {
        messages = system_as_question(messages);
    }
    messages
}

/// Gives each call an id, and each result the id and the name of its call, where the client left them out.
/// A result with no id answers the first call of the turn before it that has had no result, of its own tool if it can.
fn link_results(messages: &mut [Message]) {
    let (mut names, mut answered) = (HashMap::new(), HashSet::new());
    // The ids of the turn's calls to each tool, and under `None` of all its calls.
    let mut turn = HashMap::<Option<String>, VecDeque<String>>::new();
    for (position, message) in messages.iter_mut().enumerate() {
        for (index, call) in message.tool_calls.iter_mut().enumerate() {
            if call.id.is_empty() {
                call.id = short_id(&format!("{position}.{index}"));
            }
            names.insert(call.id.clone(), call.function.name.clone());
        }
        if message.role != Role::Tool {
            (turn, answered) = Default::default();
            for call in &message.tool_calls {
                for tool in [Some(call.function.name.clone()), None] {
                    turn.entry(tool).or_default().push_back(call.id.clone());
                }
            }
            continue;
        }
        let first_open = |tool| {
            let ids = turn.get_mut(tool)?;
            std::iter::from_fn(|| ids.pop_front()).find(|id| !answered.contains(id))
        };
        let given = message.tool_call_id.take().filter(|id| !id.is_empty());
        message.tool_call_id = given.or_else(|| [&message.name, &None].into_iter().find_map(first_open));
        answered.extend(message.tool_call_id.clone());
        if message.name.is_none() {
            message.name = message.tool_call_id.as_ref().and_then(|id| names.get(id)).cloned();
        }
    }
}

/// Nine letters and digits that depend on `id` alone, so that a prompt starts the same from one turn to the next.
fn short_id(id: &str) -> String {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    if id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    Sha256::digest(id)[..9].iter().map(|&byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])).collect()
}

/// Gives every id the shape that Mistral's templates insist on.
fn with_short_ids(mut messages: Vec<Message>) -> Vec<Message> {
    for message in &mut messages {
        for id in message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id) {
            *id = short_id(id);
        }
    }
    messages
}

/// Joins the system messages into one, which comes first.
fn with_one_system_message(messages: Vec<Message>) -> Vec<Message> {
    let (system, others): (Vec<_>, Vec<_>) = messages.into_iter().partition(|message| message.role == Role::System);
    system.into_iter().reduce(joined).into_iter().chain(others).collect()
}

/// Makes a leading system message the start of the user's first.
fn system_as_question(mut messages: Vec<Message>) -> Vec<Message> {
    if messages[0].role == Role::System {
        messages[0].role = Role::User;
        if messages.get(1).is_some_and(|next| next.role == Role::User) {
            let system = messages.remove(0);
            messages[0] = joined(system, messages[0].clone());
        }
    }
    messages
}

/// Makes results the user's messages: all of them, or with `only_strays` those that follow no call.
fn results_as_questions(messages: Vec<Message>, only_strays: bool) -> Vec<Message> {
    let mut follows_calls = false;
    let convert = |message: Message| {
        if message.role != Role::Tool {
            follows_calls = !message.tool_calls.is_empty();
        } else if !(only_strays && follows_calls) {
            return Message::user(format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        message
    };
    messages.into_iter().map(convert).collect()
}

/// Gives each call a message of its own, which its result follows.
fn with_single_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut single = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            single.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.tool_calls);
        let places: HashMap<String, usize> = calls.iter().map(|call| call.id.clone()).zip(0..).collect();
        let mut results = vec![Vec::new(); calls.len()];
        while let Some(result) = messages.next_if(|next| next.role == Role::Tool) {
            let place = result.tool_call_id.as_ref().and_then(|id| places.get(id));
            results[place.copied().unwrap_or(calls.len() - 1)].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            // The first call keeps the message's text and reasoning.
            single.push(Message { tool_calls: vec![call], ..std::mem::replace(&mut message, Message::assistant("")) });
            single.extend(results);
        }
    }
    single
}

/// Moves the text of a message that has calls to a message before it.
fn text_apart_from_calls(messages: Vec<Message>) -> Vec<Message> {
    let split = |mut message: Message| {
        let text = if message.tool_calls.is_empty() { String::new() } else { std::mem::take(&mut message.content) };
        (!text.trim().is_empty()).then(|| Message::assistant(text)).into_iter().chain([message])
    };
    messages.into_iter().flat_map(split).collect()
}

/// Writes calls at the end of their message's text, as the model would have written them.
fn calls_as_text(mut messages: Vec<Message>, renderer: &Renderer<'_>) -> Vec<Message> {
    for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
        let mut calls = std::mem::take(&mut message.tool_calls);
        for call in calls.iter_mut().filter(|call| !call.function.arguments.trim_start().starts_with('{')) {
            call.function.arguments = arguments_object(&call.function.arguments).to_string();
        }
        let form = renderer.template.call_form().unwrap_or(&PLAIN_JSON);
        append(&mut message.content, "\n", &form.write_marked(&calls, renderer.markup));
    }
    messages
}

/// Makes the user's messages and the assistant's answers alternate, starting with the user's. As in the templates
/// that insist on this, system messages, calls and results do not count.
fn alternating(messages: Vec<Message>) -> Vec<Message> {
    // A message that a later one has taken over leaves a gap.
    let mut turns: Vec<Option<Message>> = Vec::new();
    // The place and the role of the last message that counts.
    let mut last: Option<(usize, Role)> = None;
    for mut message in messages {
        if last.is_none() && matches!(message.role, Role::Assistant | Role::Tool) {
            last = Some((turns.len(), Role::User));
            turns.push(Some(Message::user("")));
        }
        if matches!(message.role, Role::User | Role::Assistant) && message.tool_calls.is_empty() {
            match last.filter(|&(_, role)| role == message.role) {
                // A question that calls have followed must stay before them.
                Some((place, Role::User)) if place + 1 < turns.len() => turns.push(Some(Message::assistant(FILLER))),
                Some((place, _)) => message = joined(turns[place].take().expect("no gap is last"), message),
                None => {}
            }
            last = Some((turns.len(), message.role));
        }
        turns.push(Some(message));
    }
    turns.into_iter().flatten().chain(last.is_none().then(|| Message::user(""))).collect()
}

/// One message with the text and the reasoning of both.
fn joined(mut first: Message, second: Message) -> Message {
    append(&mut first.content, JOINT, &second.content);
    if let Some(reasoning) = &second.reasoning_content {
        append(first.reasoning_content.get_or_insert_default(), JOINT, reasoning);
    }
    first
}

pub(super) fn append(text: &mut String, joint: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(joint);
    }
    text.push_str(more);
}
