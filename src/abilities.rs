//! What a model's chat template lets it do.

use serde_json::json;

use crate::Result;
use crate::text::{ChatOptions, ChatTemplate, Message, ReplyParser};

impl ChatTemplate {
    /// Fails as a request with tools would: if the template cannot show them, or its form of call cannot be read.
    #[doc(hidden)]
    pub fn check_tools(&self) -> Result<()> {
        let function =
            json!({"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}});
        let options =
            ChatOptions { tools: vec![json!({"type": "function", "function": function})], ..Default::default() };
        self.render(&[Message::user("What is the time?")], &options)?;
        ReplyParser::for_template(self, &options, "", false).map(drop)
    }
}
