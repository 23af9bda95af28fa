//! Where a prompt ends: at the start of the model's turn, or inside a message that the model is to go on with.

use super::renderer::Renderer;
use super::{ChatOptions, history, unguessable};
use crate::text::prompt::check_size;
use crate::text::{Message, ReasoningForm, Role, harmony};
use crate::{Error, Result};

pub(super) fn render(renderer: &Renderer<'_>, messages: &[Message]) -> Result<String> {
    let prompt = match renderer.options {
        ChatOptions { continue_final_message: true, .. } => inside_last_message(renderer, messages)?,
        ChatOptions { add_generation_prompt: true, .. } => at_open_turn(renderer, messages)?,
        _ => history::render(renderer, messages, false)?,
    };
    check_size(prompt.len())?;
    Ok(prompt)
}

fn at_open_turn(renderer: &Renderer<'_>, messages: &[Message]) -> Result<String> {
    let mut prompt = history::render(renderer, messages, true)?;
    // After a message with both text and calls, Gemma 4's template closes the model's turn and opens no other.
    // The turn is opened as the template opens it after a question.
    if prompt.ends_with(&(renderer.markup)("<turn|>\n")) {
        let after_question = history::render(renderer, &[Message::user("")], true)?;
        if let Some(start) = after_question.rfind(&(renderer.markup)("<|turn>")) {
            prompt += Some(&after_question[start..]).filter(|turn| !turn.contains("<turn|>")).unwrap_or_default();
        }
    }
    Ok(prompt)
}

fn inside_last_message(renderer: &Renderer<'_>, messages: &[Message]) -> Result<String> {
    let (last, earlier) = messages.split_last().expect("an empty conversation has been refused");
    if last.role != Role::Assistant || !last.tool_calls.is_empty() {
        return Err(Error::BadInput("only a last message from the assistant, with no calls, can be continued".into()));
    }
    let question = [Message::user("")];
    let earlier = if earlier.is_empty() { &question } else { earlier };
    let reasoning = last.reasoning_content.as_deref().unwrap_or_default();

    if let Some(form) = ReasoningForm::of_template(renderer.source()) {
        let open = &[form.open, form.label].concat();
        // A client may also write the marker itself, at the start of the text.
        if let Some(after_marker) = last.content.trim_start().strip_prefix(open) {
            return Ok(at_open_reasoning(renderer, earlier, open)? + after_marker);
        }
        if last.content.is_empty() && !reasoning.is_empty() {
            // Mistral's models and gpt-oss write no line break after their marker.
            let gap = if open.starts_with('[') || form.label == harmony::MESSAGE { "" } else { "\n" };
            return Ok(at_open_reasoning(renderer, earlier, open)? + gap + reasoning);
        }
    }
    if last.content.is_empty() {
        return Ok(at_open_turn(renderer, earlier)? + reasoning);
    }

    // The template is given a stand-in for the text, since it might trim the text, or show the same words elsewhere.
    let stand_in = unguessable();
    let mut messages = messages.to_vec();
    stand_in.clone_into(&mut messages.last_mut().expect("there is a last").content);
    let mut prompt = history::render(renderer, &messages, false)?;
    let start = prompt.find(&stand_in).ok_or_else(|| {
        Error::BadInput("the model's chat template does not show the last message, so it cannot be continued".into())
    })?;
    prompt.truncate(start);
    Ok(prompt + &last.content)
}

/// The prompt up to the end of the marker `open`, which the template may have written already.
fn at_open_reasoning(renderer: &Renderer<'_>, messages: &[Message], open: &str) -> Result<String> {
    let options = ChatOptions { thinking: Some(true), ..renderer.options.clone() };
    let prompt = at_open_turn(&Renderer::new(renderer.template, &options, renderer.markup), messages)?;
    let open = (renderer.markup)(open);
    Ok(prompt.trim_end().strip_suffix(&open).unwrap_or(&prompt).to_owned() + &open)
}
