//! Whether a model runs on this machine, and what it can do.

use std::fmt;

use widelane::gguf::Gguf;
use widelane::report::MemoryNeed;
use widelane::text::{ChatOptions, ChatTemplate, Message, ReplyParser, Tokenizer};
use widelane::{KvType, LoadOptions, Result};

use super::megabytes;

/// Where memory is short and no context is asked for, the loader keeps room for this one.
const LEAST_DEFAULT_CONTEXT: usize = 4096;

/// `need` is for `options`.
pub fn on_running(file: &Gguf, options: &LoadOptions, need: &Result<MemoryNeed>) -> String {
    let need = match need {
        Ok(need) => need,
        Err(error) => return format!("cannot be run: {error}"),
    };
    let Some(free) = options.memory_limit.or_else(widelane_base::os::free_memory) else {
        return format!("runs, given {} of memory", megabytes(need.total()));
    };
    let mut modest = options.clone();
    modest.context.get_or_insert(need.context.min(LEAST_DEFAULT_CONTEXT));
    let (least, free_text) = (MemoryNeed::of(file, &modest).unwrap_or(*need), megabytes(free));
    if need.total() <= free {
        format!("runs here, with its context of {} within the {free_text} of memory that is free", need.context)
    } else if least.total() <= free {
        let remedy = if options.kv_type == KvType::F16 { "; --kv q8 makes more room" } else { "" };
        format!("runs here, but {free_text} of free memory holds less than its whole context{remedy}")
    } else if least.working + least.state <= free {
        let room = megabytes(free - least.working - least.state);
        format!(
            "runs slowly here, since only {room} of memory is left for its weights; choose a smaller file or --context"
        )
    } else {
        format!("cannot be run with a context of {} in {free_text} of free memory; lower --context", least.context)
    }
}

#[derive(serde::Serialize)]
pub struct Ability {
    #[serde(skip)]
    pub name: &'static str,
    works: bool,
    /// Why it does not, or how it is used. It may be empty.
    note: String,
}

impl Ability {
    fn new(name: &'static str, outcome: Result<&str, String>) -> Self {
        Self { name, works: outcome.is_ok(), note: outcome.map_or_else(|reason| reason, str::to_owned) }
    }
}

impl fmt::Display for Ability {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (answer, separator) = (if self.works { "yes" } else { "no" }, if self.note.is_empty() { "" } else { "; " });
        write!(out, "{}: {answer}{separator}{}", self.name, self.note)
    }
}

/// Chat, tools and thinking. The last two need the first, whose reason is not repeated for them.
pub fn abilities(file: &Gguf) -> [Ability; 3] {
    let [chat, tools, thinking] = match usable_template(file) {
        Ok(template) => {
            let tools = template.check_tools().map(|()| "").map_err(|error| error.to_string());
            [Ok(""), tools, thinking(template.source(&ChatOptions::default()))]
        }
        Err(error) => [Err(error.to_string()), Err(String::new()), Err(String::new())],
    };
    [Ability::new("chat", chat), Ability::new("tools", tools), Ability::new("thinking", thinking)]
}

fn usable_template(file: &Gguf) -> Result<ChatTemplate> {
    let (tokenizer, template) =
        (Tokenizer::from_metadata(file.metadata())?, ChatTemplate::from_metadata(file.metadata())?);
    template.encode(&tokenizer, &[Message::user("Hello")], &ChatOptions::default())?;
    Ok(template)
}

fn thinking(template: &str) -> Result<&'static str, String> {
    // With no tools, the only markers are those of reasoning.
    match (ReplyParser::new(template, &[], "").markers().next(), template.contains("enable_thinking")) {
        (None, _) => Err("its chat template has no markers for reasoning".into()),
        (Some(_), true) => Ok("--thinking turns it on or off"),
        (Some(_), false) => Ok("its chat template has no switch for it"),
    }
}
