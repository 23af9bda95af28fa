//! What a template can show, found by rendering small conversations and looking for their words.
//!
//! Reading the source would not do: many templates pass over what they do not know, and say nothing.

use serde_json::json;

use super::renderer::{Arguments, Layout, Renderer};
use super::{ChatOptions, ChatTemplate};
use crate::text::{Message, Role, ToolCall};

const TOOL: &str = "probe_tool";
const REASONING_KEYS: [&str; 5] = ["reasoning_content", "reasoning", "thinking", "thought", "tool_plan"];

/// Each flag says that the template shows such messages as they are.
#[derive(Clone, Debug)]
pub(super) struct Habits {
    pub layout: Layout,
    /// A system message that comes first.
    pub system: bool,
    /// The same, in a conversation that does not end with a question.
    pub system_with_any_ending: bool,
    /// A second system message, or one that is not first.
    pub later_system: bool,
    pub calls: bool,
    /// Several calls in one message.
    pub parallel_calls: bool,
    /// Text in a message that has calls.
    pub text_with_calls: bool,
    /// A tool's result that follows its call.
    pub results: bool,
    /// A result that follows no call.
    pub stray_results: bool,
}

impl Habits {
    /// The habits of a template that needs nothing rearranged.
    pub const TOLERANT: Self = Self {
        layout: Layout::USUAL,
        system: true,
        system_with_any_ending: true,
        later_system: true,
        calls: true,
        parallel_calls: true,
        text_with_calls: true,
        results: true,
        stray_results: true,
    };

    pub fn of(template: &ChatTemplate, with_tools: bool) -> Self {
        let property = json!({ "type": "string", "description": "A key." });
        let parameters = json!({ "type": "object", "properties": { "key": property }, "required": ["key"] });
        let function = json!({ "name": TOOL, "description": "A tool.", "parameters": parameters });
        let tools = Vec::from_iter(with_tools.then(|| json!({ "type": "function", "function": function })));
        let options = ChatOptions { tools, ..ChatOptions::default() };
        let mut prober = Prober { renderer: Renderer::new(template, &options, &str::to_owned), layout: Layout::USUAL };

        // Nothing can be learnt of a template that does not show a plain conversation.
        if !prober.shows(&[user(1), Message::assistant(word(2)), user(3)]) {
            return Self::TOLERANT;
        }
        let call_layout = prober.call_layout();
        prober.layout = call_layout.unwrap_or(Layout::USUAL);
        prober.layout.reasoning_key = prober.reasoning_key();

        let calls = call_layout.is_some();
        let caller = if calls { calling(&[2]) } else { Message::assistant(word(2)) };
        let results = prober.shows(&[user(1), caller.clone(), result(2)]);
        // Where results need no role of their own, the other habits are still to be found.
        let answer = |number| if results { result(number) } else { user(number + 10) };
        let system = prober.shows(&[system_message(4), user(1)]);
        let answered = |caller| [user(1), caller, answer(2), Message::assistant(word(5)), user(6)];
        let (silent, narrated) = (answered(calling(&[2])), answered(Message { content: word(4), ..calling(&[2]) }));
        Self {
            layout: prober.layout,
            system,
            system_with_any_ending: system && prober.shows(&[system_message(4), user(1), caller, answer(2)]),
            later_system: prober.shows(&[system_message(4), system_message(5), user(1)])
                && prober.shows(&[user(1), Message::assistant(word(2)), system_message(4), user(3)]),
            calls,
            parallel_calls: !calls || prober.shows(&[user(1), calling(&[2, 3]), answer(2), answer(3)]),
            text_with_calls: !calls
                || (prober.shows(&narrated[..3]) && prober.shows(&narrated) == prober.shows(&silent)),
            results,
            stray_results: results && prober.shows(&[user(1), result(2)]),
        }
    }
}

struct Prober<'a> {
    renderer: Renderer<'a>,
    layout: Layout,
}

impl Prober<'_> {
    fn shows(&self, messages: &[Message]) -> bool {
        self.showing(messages, self.layout).is_some()
    }

    /// The prompt, if it has the text, reasoning and arguments of every message.
    fn showing(&self, messages: &[Message], layout: Layout) -> Option<String> {
        let prompt = self.renderer.render(messages, &layout, true).ok()?;
        let wanted = json!(messages).to_string();
        let shown = (0..20).map(word).all(|word| prompt.contains(&word) || !wanted.contains(&word));
        shown.then_some(prompt)
    }

    /// A layout in which the template shows calls, if there is one.
    fn call_layout(&self) -> Option<Layout> {
        let exchange = [user(1), calling(&[2]), result(2)];
        [false, true].into_iter().find_map(|null_content| {
            let showing = |arguments| {
                let layout = Layout { arguments, null_content, ..Layout::USUAL };
                self.showing(&exchange, layout).or_else(|| self.showing(&exchange[..2], layout))
            };
            let arguments = match (showing(Arguments::Object), showing(Arguments::Text)) {
                (None, None) => return None,
                (Some(_), None) => Arguments::Object,
                (None, Some(_)) => Arguments::Text,
                // A template that prints the arguments as they are would show an object in Python's notation.
                (Some(prompt), Some(_)) if prompt.contains(&format!("'{}'}}", word(2))) => Arguments::Text,
                (Some(_), Some(_)) => Arguments::Either,
            };
            Some(Layout { arguments, null_content, ..Layout::USUAL })
        })
    }

    /// Most templates show reasoning only since the last question, and some only beside calls.
    fn reasoning_key(&self) -> &'static str {
        let reasoned = |message| Message { reasoning_content: Some(word(4)), ..message };
        let conversations =
            [vec![user(1), reasoned(calling(&[2])), result(2)], vec![user(1), reasoned(Message::assistant(word(2)))]];
        let is_read = |&reasoning_key: &&'static str| {
            let layout = Layout { reasoning_key, ..self.layout };
            self.renderer.source().contains(reasoning_key)
                && conversations.iter().any(|messages| self.showing(messages, layout).is_some())
        };
        REASONING_KEYS.into_iter().find(is_read).unwrap_or(Layout::USUAL.reasoning_key)
    }
}

/// One of 20 words that no template has of its own.
fn word(number: usize) -> String {
    format!("probeword{number:02}")
}

fn user(number: usize) -> Message {
    Message::user(word(number))
}

fn system_message(number: usize) -> Message {
    Message::system(word(number))
}

/// Mistral's templates take only ids of nine letters and digits.
fn call_id(number: usize) -> String {
    format!("call{number:05}")
}

fn calling(numbers: &[usize]) -> Message {
    let call = |&number: &usize| ToolCall::new(call_id(number), TOOL, json!({ "key": word(number) }).to_string());
    Message { tool_calls: numbers.iter().map(call).collect(), ..Message::new(Role::Assistant, "") }
}

fn result(call: usize) -> Message {
    Message { name: Some(TOOL.into()), ..Message::tool(call_id(call), word(call + 10)) }
}
