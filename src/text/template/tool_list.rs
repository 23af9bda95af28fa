//! Telling a model of its tools, where the template shows calls but leaves the list to the system message, as DeepSeek's do.

use super::history::append;
use super::renderer::Renderer;
use crate::text::{Message, Role, ToolCall};
use crate::{Error, Result};

/// `messages`, with the tools at the end of the leading system message.
pub(super) fn with_tools_listed(renderer: &Renderer<'_>, messages: &[Message]) -> Result<Vec<Message>> {
    let shows_calls = renderer.template.habits(renderer.options).calls;
    let form = renderer.template.call_form().ok().filter(|_| shows_calls).ok_or_else(|| {
        Error::Unsupported(
            "the model's chat template has no place for tools; leave them out, or use another model".into(),
        )
    })?;
    let mut list = "## Tools\n\n".to_owned();
    for tool in &renderer.options.tools {
        let function = tool.get("function").unwrap_or(tool);
        let [name, description] = ["name", "description"].map(|key| function[key].as_str().unwrap_or_default());
        let parameters = function.get("parameters").map_or("{}".to_owned(), ToString::to_string);
        list += &format!("### {name}\nDescription: {description}\n\nParameters: {parameters}\n\n");
    }
    let example = ToolCall::new("call00000", "tool_name", r#"{"parameter": "value"}"#);
    list += "To call a tool, write exactly this form:\n";
    list += &form.write_marked(&[example], renderer.markup);

    let mut messages = messages.to_vec();
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => append(&mut system.content, "\n\n", &list),
        None => messages.insert(0, Message::system(list)),
    }
    Ok(messages)
}
