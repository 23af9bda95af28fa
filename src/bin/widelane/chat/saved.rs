//! A conversation in a file: `{"format": "widelane-chat", "version": 1, "messages": [...]}`, with the messages as in
//! OpenAI's chat API. A new field needs no new version, since readers pass over those that they do not know.

use std::io::Write;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use widelane::text::{MAX_PROMPT_BYTES, Message};

use crate::output::{Failure, Outcome};
use crate::prompt::read_file;

const FORMAT: &str = "widelane-chat";
const VERSION: u32 = 1;

pub fn read(path: &Path) -> Outcome<Vec<Message>> {
    let refuse = |cause: String| Failure::with_file("load", path)(cause);
    let file: Value =
        serde_json::from_str(&read_file(path)?).map_err(|error| refuse(format!("it is not JSON: {error}")))?;
    if file["format"] != FORMAT {
        return Err(refuse(format!("it is not a saved chat, which has \"format\": \"{FORMAT}\"")));
    }
    match &file["version"] {
        version if version.as_f64() == Some(VERSION.into()) => {
            Vec::deserialize(&file["messages"]).map_err(|error| refuse(format!("its messages are damaged: {error}")))
        }
        version => Err(refuse(format!("its version is {version}, and this release of widelane reads {VERSION}"))),
    }
}

/// The file appears whole or not at all, and takes the place only of an empty file or a saved chat that can be read.
pub fn write(path: &Path, messages: &[Message]) -> Outcome {
    let refuse = |cause: String| Failure::with_file("save to", path)(cause);
    if path.metadata().is_ok_and(|found| !found.is_file() || found.len() > 0 && read(path).is_err()) {
        return Err(refuse("it holds something other than a saved chat; choose another name".into()));
    }
    let text = format!("{:#}\n", json!({"format": FORMAT, "version": VERSION, "messages": messages}));
    if text.len() > MAX_PROMPT_BYTES {
        return Err(refuse(format!("the chat is past the limit of {} MiB", MAX_PROMPT_BYTES >> 20)));
    }
    // A link is followed, so that it stays a link.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let written = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target)).and_then(|mut partial| {
        partial.write_all(text.as_bytes())?;
        partial.as_file().sync_all()?;
        Ok(partial.persist(&target)?)
    });
    written.map(drop).map_err(|error| refuse(error.kind().to_string()))
}
