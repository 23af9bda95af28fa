//! Messages and options as the variables of a template.

use std::borrow::Cow;

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::{Value as Json, json};

use super::{ChatOptions, ChatTemplate, Markup};
use crate::text::Message;
use crate::text::jinja::{self, Failure};

/// The one argument of a call whose arguments are not a JSON object, where a template takes nothing else.
const UNPARSED_ARGUMENTS: &str = "unparsed_arguments";

/// How the fields of a message are given to a template.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub arguments: Arguments,
    /// The template shows calls only if the content beside them is `none`.
    pub null_content: bool,
    /// The name under which the template reads `reasoning_content`.
    pub reasoning_key: &'static str,
}

impl Layout {
    pub const USUAL: Self =
        Self { arguments: Arguments::Either, null_content: false, reasoning_key: "reasoning_content" };
}

/// What a template takes as a call's arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Arguments {
    Object,
    Text,
    /// An object is given where there is one.
    Either,
}

/// A template with the options of one prompt.
pub(super) struct Renderer<'a> {
    pub template: &'a ChatTemplate,
    pub options: &'a ChatOptions,
    pub markup: Markup<'a>,
    marked_source: String,
}

impl<'a> Renderer<'a> {
    pub fn new(template: &'a ChatTemplate, options: &'a ChatOptions, markup: Markup<'a>) -> Self {
        Self { template, options, markup, marked_source: markup(template.source(options)) }
    }

    pub fn source(&self) -> &str {
        self.template.source(self.options)
    }

    /// Runs the template on `messages`. With `open_turn`, it is asked to end by opening the model's turn.
    pub fn render(&self, messages: &[Message], layout: &Layout, open_turn: bool) -> Result<String, Failure> {
        let tools = &self.options.tools;
        let tool_bytes: usize = tools.iter().map(|tool| tool.to_string().len()).sum();
        let variable_bytes: usize = self.options.variables.values().map(|value| value.to_string().len()).sum();
        let steps = jinja::steps_for(messages.len(), text_bytes(messages) + tool_bytes + variable_bytes);
        let messages: Value = messages.iter().map(|message| Value::from(Serde(lay_out(message, layout)))).collect();
        let attempt =
            |tools| jinja::render(&self.marked_source, self.variables(messages.clone(), tools, open_turn), steps);

        // transformers gives `none` for no tools, and each tool as it is. Some templates can take neither.
        attempt(Some(&tools[..]).filter(|tools| !tools.is_empty()).map(Cow::Borrowed)).or_else(|failure| {
            let completed: Vec<Json> = tools.iter().map(completed_tool).collect();
            let may_help = matches!(failure, Failure::Shape(_)) && (tools.is_empty() || completed != *tools);
            if may_help { attempt(Some(completed.into())) } else { Err(failure) }
        })
    }

    fn variables(&self, messages: Value, tools: Option<Cow<'_, [Json]>>, open_turn: bool) -> Value {
        let Self { template, options, markup, .. } = self;
        let tools = Value::from(Serde(tools));
        // Of two entries with one name, the later counts. SmolLM3 reads its tools from `xml_tools`.
        let mut variables = vec![("xml_tools", tools.clone())];
        variables.extend(options.variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))));
        variables.extend(options.thinks().map(|thinks| ("enable_thinking", thinks.into())));
        variables.extend(options.reasoning_effort.as_deref().map(|effort| ("reasoning_effort", effort.into())));
        variables.extend([
            ("messages", messages),
            ("tools", tools),
            ("add_generation_prompt", open_turn.into()),
            ("bos_token", markup(&template.bos_token).into()),
            ("eos_token", markup(&template.eos_token).into()),
        ]);
        Value::from_pairs(variables)
    }
}

/// The bytes of all the text that `messages` hold.
pub(super) fn text_bytes(messages: &[Message]) -> usize {
    let bytes = |message: &Message| {
        let calls = message.tool_calls.iter().map(|call| call.function.name.len() + call.function.arguments.len());
        message.content.len() + message.reasoning_content.as_ref().map_or(0, String::len) + calls.sum::<usize>()
    };
    messages.iter().map(bytes).sum()
}

fn lay_out(message: &Message, layout: &Layout) -> Json {
    let mut laid_out = json!(message);
    for (index, call) in message.tool_calls.iter().enumerate() {
        let text = &call.function.arguments;
        laid_out["tool_calls"][index]["function"]["arguments"] = match (parse_arguments(text), layout.arguments) {
            (Some(object), Arguments::Object | Arguments::Either) => object,
            (Some(object), Arguments::Text) if !text.trim_start().starts_with('{') => object.to_string().into(),
            (_, Arguments::Text | Arguments::Either) => text.as_str().into(),
            (None, Arguments::Object) => arguments_object(text),
        };
    }
    if layout.null_content && message.content.is_empty() && !message.tool_calls.is_empty() {
        laid_out["content"] = Json::Null;
    }
    if let Some(fields) = laid_out.as_object_mut()
        && layout.reasoning_key != Layout::USUAL.reasoning_key
        && let Some(reasoning) = fields.shift_remove(Layout::USUAL.reasoning_key)
    {
        fields.insert(layout.reasoning_key.into(), reasoning);
    }
    laid_out
}

/// A call's arguments as an object. If they are not one, as when they were cut short, it holds their text.
pub(super) fn arguments_object(text: &str) -> Json {
    parse_arguments(text).unwrap_or_else(|| json!({ UNPARSED_ARGUMENTS: text }))
}

/// The object that `text` stands for. Clients send nothing or `null` for no arguments, and some quote them twice.
fn parse_arguments(text: &str) -> Option<Json> {
    match serde_json::from_str(if text.trim().is_empty() { "null" } else { text }).ok()? {
        Json::Null => Some(json!({})),
        Json::String(quoted) => serde_json::from_str(&quoted).ok().map(Json::Object),
        value => Some(value).filter(Json::is_object),
    }
}

/// `tool` with an empty value for each optional field that it lacks.
fn completed_tool(tool: &Json) -> Json {
    fn fill<'a>(object: &'a mut Json, key: &str, empty: Json) -> Option<&'a mut Json> {
        let field = object.as_object_mut()?.entry(key).or_insert(Json::Null);
        if field.is_null() {
            *field = empty;
        }
        Some(field)
    }
    fn complete(function: &mut Json) -> Option<()> {
        fill(function, "description", json!(""))?;
        let parameters = fill(function, "parameters", json!({ "type": "object" }))?;
        fill(parameters, "required", json!([]))?;
        for property in fill(parameters, "properties", json!({}))?.as_object_mut()?.values_mut() {
            fill(property, "description", json!(""));
        }
        Some(())
    }
    let mut tool = tool.clone();
    tool.get_mut("function").and_then(complete);
    tool
}
