//! A body as a request.

use serde_json::{Value, json};

use super::Manner;
use super::reply::Completion;
use crate::server::dialect::Question;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::{Fields, logprobs, read, sampling, schema, thinking, tools};
use crate::text::{Message, Role};
use crate::{Prompt, Request};

/// The most answers to one request: its prompts, times `n`.
const MOST_CHOICES: usize = 128;

pub fn chat(fields: &mut Fields) -> ApiResult<Question> {
    let given: Vec<Value> = fields.required("messages")?;
    // Mistral and DeepSeek mark a message to be continued with the first of these, and Kimi and Qwen with the second.
    let marked = given.last().is_some_and(|last| last["prefix"] == true || last["partial"] == true);
    let messages = given.into_iter().enumerate().map(message).collect::<ApiResult<Vec<_>>>()?;
    let continued = continues_final_message(fields, &messages)? || marked;

    let mut request = Request::chat(messages);
    request.continue_final_message = continued;
    thinking::read_into(&mut request, fields)?;
    request.logprobs = logprobs::take(fields)?;
    let (manner, copies) = (read_the_rest(&mut request, fields, true)?, copies(fields, 1)?);
    Ok(Question { copies, ..Question::one(request, manner.stream, Completion::new(manner, copies, None)) })
}

pub fn completion(fields: &mut Fields) -> ApiResult<Question> {
    let mut prompts = prompts(fields)?;
    let mut settings = Request::new(Prompt::Tokens(Vec::new()));
    settings.logprobs = match fields.take("logprobs") {
        // Some clients send the flag that a chat has.
        Some(Value::Bool(wanted)) => wanted.then_some(0),
        count => logprobs::rivals("logprobs", count)?,
    };
    let echoes = fields.optional("echo")?.unwrap_or(false);
    settings.prompt_logprobs = settings.logprobs.filter(|_| echoes);
    if let Some(suffix) = fields.optional::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) {
        let ([Prompt::Markup(prefix)], false) = (&mut prompts[..], echoes) else {
            return Err(ApiError::field("suffix", "it needs a prompt that is one string, and no echo"));
        };
        prompts = vec![Prompt::Infill { prefix: std::mem::take(prefix), suffix, files: Vec::new() }];
    }
    let (manner, copies) = (read_the_rest(&mut settings, fields, false)?, copies(fields, prompts.len())?);

    let text = |prompt: &Prompt| if let Prompt::Markup(text) = prompt { Some(text.clone()) } else { None };
    let reply = Completion::new(manner, copies, echoes.then(|| prompts.iter().map(text).collect()));
    Ok(Question { prompts, copies, ..Question::one(settings, manner.stream, reply) })
}

/// One prompt or a list of them, each a string or a list of token ids.
fn prompts(fields: &mut Fields) -> ApiResult<Vec<Prompt>> {
    let prompts = match fields.required("prompt")? {
        Value::Array(prompts) if prompts.first().is_some_and(|first| !first.is_number()) => prompts,
        prompt => vec![prompt],
    };
    let malformed = |_| ApiError::field("prompt", "give a string, a list of token ids, or a list of those");
    let read = |prompt| match prompt {
        Value::String(text) => Ok(Prompt::Markup(text)),
        ids => serde_json::from_value(ids).map(Prompt::Tokens).map_err(malformed),
    };
    prompts.into_iter().map(read).collect()
}

/// How many answers each of the `prompts` gets.
fn copies(fields: &mut Fields, prompts: usize) -> ApiResult<usize> {
    let too_many = |name| ApiError::field(name, format!("the prompts times n must be from 1 to {MOST_CHOICES}"));
    if prompts > MOST_CHOICES {
        return Err(too_many("prompt"));
    }
    let copies = usize::try_from(fields.integer("n")?.unwrap_or(1)).ok();
    copies.filter(|copies| (1..=MOST_CHOICES / prompts).contains(copies)).ok_or_else(|| too_many("n"))
}

/// The fields that chats and completions both have.
fn read_the_rest(request: &mut Request, fields: &mut Fields, is_chat: bool) -> ApiResult<Manner> {
    sampling::read_into(request, fields)?;
    tools::read_into(request, fields)?;
    request.schema = schema::take(fields)?;
    Ok(Manner {
        is_chat,
        stream: fields.optional("stream")?.unwrap_or(false),
        stream_usage: fields.take("stream_options").is_some_and(|options| options["include_usage"] == true),
        logprobs: request.logprobs.is_some(),
        inline_reasoning: thinking::is_inline(request, fields)?,
    })
}

fn message((index, message): (usize, Value)) -> ApiResult<Message> {
    let given = |name: &&str| !message[name].is_null() && message[name] != json!([]);
    if let Some(name) = ["function_call", "audio", "images"].into_iter().find(given) {
        return Err(ApiError::unsupported(&format!("messages[{index}].{name}"), "send text and tool_calls"));
    }
    read(&format!("messages[{index}]"), message)
}

/// As with OpenAI and vLLM, the assistant's last message is followed by a new turn unless the client says otherwise.
fn continues_final_message(fields: &mut Fields, messages: &[Message]) -> ApiResult<bool> {
    let asked = match fields.take("continue_final_message") {
        // llama.cpp also takes the name of the part to continue, which the message itself shows.
        Some(part) if part == "content" || part == "reasoning_content" => true,
        Some(flag) => read("continue_final_message", flag)?,
        None => false,
    };
    let ends_with_assistant = messages.last().is_some_and(|last| last.role == Role::Assistant);
    match (asked, fields.optional("add_generation_prompt")?) {
        (true, Some(true)) => {
            Err(ApiError::field("add_generation_prompt", "with continue_final_message, it must be false"))
        }
        (true, _) if !ends_with_assistant => {
            Err(ApiError::field("continue_final_message", "the last message must be the assistant's"))
        }
        (false, Some(false)) if !ends_with_assistant => {
            Err(ApiError::unsupported("add_generation_prompt", "it can be false only after the assistant's message"))
        }
        (_, opens_turn) => Ok(asked || opens_turn == Some(false)),
    }
}
