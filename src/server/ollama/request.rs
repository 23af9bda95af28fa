//! A body as a request.

use std::time::Duration;

use serde_json::{Value, json};

use super::reply::OllamaReply;
use crate::server::dialect::Question;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::content::{self, take};
use crate::server::fields::{Fields, logprobs, read, sampling, schema, thinking, tools, unsupported};
use crate::text::Message;
use crate::{Prompt, Request};

/// How a model is loaded is for the server's flags to say. A prompt is never cut, so the rest have nothing to do.
const HARMLESS: [&str; 16] = [
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "numa",
    "low_vram",
    "f16_kv",
    "use_mmap",
    "use_mlock",
    "logits_all",
    "vocab_only",
    "penalize_newline",
    "num_keep",
    "truncate",
    "shift",
];
const UNSUPPORTED: [(&str, &[&str]); 2] = [("template", &[r#""""#]), ("context", &["[]"])];
/// The units of Go's durations, in seconds.
const UNITS: [(&str, f64); 7] =
    [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];

pub fn chat(fields: &mut Fields) -> ApiResult<Question> {
    let given: Vec<Value> = fields.optional("messages")?.unwrap_or_default();
    let messages = given.into_iter().enumerate().map(message).collect::<ApiResult<Vec<_>>>()?;
    let (is_empty, is_prefilled) = (messages.is_empty(), messages.last().is_some_and(content::can_be_continued));
    let mut request = Request::chat(messages);
    request.continue_final_message = is_prefilled;
    tools::read_into(&mut request, fields)?;
    question(request, is_empty, true, fields)
}

fn message((index, mut message): (usize, Value)) -> ApiResult<Message> {
    if !message["images"].is_null() && message["images"] != json!([]) {
        return Err(ApiError::not_text(&format!("messages[{index}].images")));
    }
    let place = format!("messages[{index}]");
    let [thinking, tool_name] =
        ["thinking", "tool_name"].map(|key| read::<Option<String>>(&place, take(&mut message, key)));
    let message: Message = read(&place, message)?;
    let reasoning_content = thinking?.filter(|text| !text.is_empty()).or(message.reasoning_content);
    Ok(Message { reasoning_content, name: tool_name?.or(message.name), ..message })
}

pub fn generate(fields: &mut Fields) -> ApiResult<Question> {
    let [prompt, suffix, system] = ["prompt", "suffix", "system"].map(|name| fields.optional::<String>(name));
    let [prompt, suffix, system] = [prompt?, suffix?, system?].map(Option::unwrap_or_default);
    let (is_empty, is_raw) = (prompt.is_empty() && suffix.is_empty(), fields.optional("raw")?.unwrap_or(false));
    let prompt = if is_raw {
        if !system.is_empty() || !suffix.is_empty() {
            return Err(ApiError::field("raw", "a raw prompt can have no system and no suffix"));
        }
        Prompt::Markup(prompt)
    } else if !suffix.is_empty() {
        Prompt::Infill { prefix: prompt, suffix, files: Vec::new() }
    } else {
        let system = (!system.is_empty()).then(|| Message::system(system));
        Prompt::Messages(system.into_iter().chain([Message::user(prompt)]).collect())
    };
    question(Request::new(prompt), is_empty, false, fields)
}

/// Reads what both endpoints have. A request that `is_empty` only loads or unloads its model.
fn question(mut request: Request, is_empty: bool, is_chat: bool, fields: &mut Fields) -> ApiResult<Question> {
    fields.flatten("options")?;
    let unloads = keep_alive(fields)? == Some(Duration::ZERO);
    sampling::read_into(&mut request, fields)?;
    // To ollama, 0 tokens means no limit, and -1 is no seed.
    request.max_tokens = request.max_tokens.filter(|&count| count > 0);
    request.sampling.seed = request.sampling.seed.filter(|&seed| seed != u64::MAX);
    thinking::read_into(&mut request, fields)?;
    request.schema = schema::take(fields)?;
    request.logprobs = logprobs::take(fields)?;
    fields.ignore(&HARMLESS);
    unsupported::refuse_each(fields, &UNSUPPORTED)?;
    let streams = fields.optional("stream")?.unwrap_or(true);
    let mut question = Question::one(request, streams, OllamaReply::new(is_chat, streams, unloads));
    question.request.take_if(|_| is_empty);
    Ok(question)
}

/// How long the model is to stay loaded: seconds, or text such as `1h30m`. A negative time is for ever.
pub fn keep_alive(fields: &Fields) -> ApiResult<Option<Duration>> {
    let Some(given) = fields.get("keep_alive") else { return Ok(None) };
    let seconds = given.as_f64().or_else(|| seconds_in(given.as_str()?));
    let seconds = seconds.ok_or_else(|| ApiError::field("keep_alive", "give seconds, or a time such as 5m"))?;
    Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}

fn seconds_in(text: &str) -> Option<f64> {
    let is_digit = |character: char| character.is_ascii_digit() || character == '.';
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    if text.chars().all(is_digit) {
        return Some(sign * text.parse::<f64>().ok()?);
    }
    let (mut rest, mut seconds) = (text, 0.0);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|character| !is_digit(character))?);
        let (unit, after) = after.split_at(after.find(is_digit).unwrap_or(after.len()));
        seconds += number.parse::<f64>().ok()? * UNITS.iter().find(|&&(name, _)| name == unit)?.1;
        rest = after;
    }
    Some(sign * seconds)
}

#[test]
fn durations_are_read_as_go_writes_them() {
    let good = ["0", "-1", "90", "5m", "1h30m", "-1m", "1.5s", "250ms"].map(seconds_in);
    assert_eq!(good, [0.0, -1.0, 90.0, 300.0, 5400.0, -60.0, 1.5, 0.25].map(Some));
    assert_eq!(["", "m", "5 m", "5d", "1h30", "nan"].map(seconds_in), [None; 6]);
}
