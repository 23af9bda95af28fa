//! The stamp that Claude Code puts at the start of its system prompt, and that proxies carry into other dialects.
//!
//! It reads `x-anthropic-billing-header: cc_version=2.1.37; cch=fa690;`, and is meant for Anthropic's servers and not for
//! the model. It changes with each request, so with it no prompt would begin as the last one did.

use crate::text::Role;
use crate::{Prompt, Request};

const LABEL: &str = "x-anthropic-billing-header:";

pub fn remove(request: &mut Request) {
    let Prompt::Messages(messages) = &mut request.prompt else { return };
    let Some(first) = messages.first_mut().filter(|first| first.role == Role::System) else { return };
    let Some(rest) = after_stamp(&first.content) else { return };
    first.content = rest.to_owned();
    if first.content.is_empty() {
        messages.remove(0);
    }
}

/// Some proxies join the prompt to the stamp with nothing between, so only `name=value;` pairs are taken to be its.
fn after_stamp(text: &str) -> Option<&str> {
    let mut rest = text.strip_prefix(LABEL)?.trim_start_matches(' ');
    while let Some((pair, after)) = rest.split_once(';')
        && pair.contains('=')
        && !pair.contains(char::is_whitespace)
    {
        rest = after.trim_start_matches(' ');
    }
    Some(rest.trim_start_matches('\n'))
}
