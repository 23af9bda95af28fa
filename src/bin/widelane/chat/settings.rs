//! The settings that `/set` shows and changes. They have the names of the flags.

use std::str::FromStr;

use widelane::Request;

use super::command::first_word;
use crate::output::{Failure, Outcome};

/// The value that hands a setting back to the model's file, or to widelane.
pub const DEFAULT: &str = "default";

fn values(request: &Request) -> [(&'static str, Option<String>); 9] {
    fn text(value: Option<impl ToString>) -> Option<String> {
        value.map(|value| value.to_string())
    }
    let sampling = &request.sampling;
    [
        ("temp", text(sampling.temperature)),
        ("top-k", text(sampling.top_k)),
        ("top-p", text(sampling.top_p)),
        ("min-p", text(sampling.min_p)),
        ("repeat-penalty", text(sampling.repeat_penalty)),
        ("seed", text(sampling.seed)),
        ("max-tokens", text(request.max_tokens)),
        ("thinking", text(request.thinking.map(|on| if on { "on" } else { "off" }))),
        ("stop", (!request.stops.is_empty()).then(|| format!("{:?}", request.stops))),
    ]
}

pub fn list(request: &Request) -> String {
    values(request).map(|(name, value)| format!("{name:16}{}", value.as_deref().unwrap_or(DEFAULT))).join("\n")
}

/// Whether the same prompt is sure to get the same answer.
pub fn repeat_themselves(request: &Request) -> bool {
    request.sampling.seed.is_some() || request.sampling.temperature == Some(0.0)
}

/// Carries out `NAME VALUE`, and says what it did. A bad value changes nothing. ollama's spellings work too.
pub fn change(request: &mut Request, words: &str) -> Outcome<String> {
    let (name, value) = match first_word(words) {
        ("parameter", rest) => first_word(rest),
        ("think", "") => ("thinking", "on"),
        ("nothink", "") => ("thinking", "off"),
        (word, "") => word.split_once('=').unwrap_or((word, "")),
        name_and_value => name_and_value,
    };
    let (name, mut changed) = (name.trim_start_matches('-').replace('_', "-").to_lowercase(), request.clone());
    let bad = |expected: &str| Failure::Error(format!("{name} takes {expected} or `{DEFAULT}`, not `{value}`"));
    let (not_a_number, not_a_count) = (|_| bad("a number"), |_| bad("a whole number"));
    match name.as_str() {
        "temp" | "temperature" => changed.sampling.temperature = parse(value).map_err(not_a_number)?,
        "top-k" => changed.sampling.top_k = parse(value).map_err(not_a_count)?,
        "top-p" => changed.sampling.top_p = parse(value).map_err(not_a_number)?,
        "min-p" => changed.sampling.min_p = parse(value).map_err(not_a_number)?,
        "repeat-penalty" => changed.sampling.repeat_penalty = parse(value).map_err(not_a_number)?,
        "seed" if value == "-1" => changed.sampling.seed = None,
        "seed" => changed.sampling.seed = parse(value).map_err(not_a_count)?,
        "max-tokens" | "num-predict" if value == "-1" => changed.max_tokens = None,
        "max-tokens" | "num-predict" => changed.max_tokens = parse(value).map_err(not_a_count)?,
        "thinking" | "think" => {
            changed.thinking = match value {
                "on" | "off" => Some(value == "on"),
                _ => parse(value).map_err(|_| bad("on, off"))?,
            }
        }
        "stop" if value == DEFAULT => changed.stops.clear(),
        "stop" if value.is_empty() => return Err(bad("a text")),
        "stop" => changed.stops.push(serde_json::from_str(value).unwrap_or_else(|_| value.to_owned())),
        _ => {
            let known = values(request).map(|(name, _)| name).join(", ");
            return Err(Failure::Error(format!("there is no setting `{name}`; choose one of {known}")));
        }
    }
    changed.sampling.check()?;
    *request = changed;
    Ok(format!("{name} is now {value}"))
}

fn parse<T: FromStr>(value: &str) -> Result<Option<T>, T::Err> {
    (value != DEFAULT).then(|| value.parse()).transpose()
}
