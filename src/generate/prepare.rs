//! From a request to an answer that is ready to be written: its prompt's tokens, its parser and its grammar.

use std::sync::OnceLock;

use serde_json::{Value, json};

use super::generator::check_ids;
use super::sampling::file_defaults;
use super::{EventReader, GenerateOptions, Generator, Grammars, Prompt, Request, SamplerOptions, ToolChoice};
use crate::text::{ChatOptions, ChatTemplate, Message, ReplyParser, Tokenizer};
use crate::{Error, Model, Result};

/// Enough of a prompt's end to hold the marker that opens reasoning, even a byte at a time.
const PROMPT_END_TOKENS: usize = 32;

/// The part of a request that was refused. Each dialect has its own name for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Subject {
    Prompt,
    /// The model has no chat template that can be used.
    Template,
    Tools,
    ToolChoice,
    Schema,
    /// The error names the option.
    Options,
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub subject: Subject,
    pub error: Error,
}

impl Subject {
    fn refusal(self, error: Error) -> Refusal {
        Refusal { subject: self, error }
    }

    fn bad(self, problem: &str) -> Refusal {
        self.refusal(Error::BadInput(problem.to_owned()))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

/// For errors whose messages say by themselves what was refused.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Subject::Options.refusal(error)
    }
}

pub(crate) struct Prepared {
    pub generator: Generator,
    pub reader: EventReader,
}

/// What all the requests to one model share.
pub(crate) struct Preparer {
    /// Or why there is none, in which case only raw prompts work.
    template: Result<ChatTemplate, String>,
    sampling_defaults: SamplerOptions,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// Built for the first request that needs a grammar.
    grammars: OnceLock<Grammars>,
}

impl Preparer {
    /// `template` takes the place of the one in the model's file.
    pub fn new(model: &Model, template: Option<ChatTemplate>) -> Self {
        Self {
            template: template.map_or_else(|| model.chat_template(), Ok).map_err(|error| error.to_string()),
            sampling_defaults: file_defaults(model.file().metadata()),
            context: model.context(),
            grammars: OnceLock::new(),
        }
    }

    pub fn template_problem(&self) -> Option<&str> {
        self.template.as_ref().err().map(String::as_str)
    }

    /// This can take long, so a server does it away from the model's thread.
    pub fn prepare(&self, model: &Model, request: &Request) -> Result<Prepared, Refusal> {
        let tokenizer = model.tokenizer()?;
        let options = GenerateOptions {
            sampler: request.sampling.over(&self.sampling_defaults),
            max_tokens: request.max_tokens,
            stops: request.stops.clone(),
        };
        check_ids(tokenizer, "the list of stop tokens", request.stop_tokens.iter().copied())?;
        let (tools, forced) = tools(request)?;
        let (prompt, mut parser) = match &request.prompt {
            Prompt::Messages(messages) => self.render(tokenizer, request, messages, tools)?,
            _ if !tools.is_empty() => return Err(Subject::Tools.bad("tools need messages, not a raw prompt")),
            Prompt::Text(text) => (tokenizer.encode_raw_prompt_within(text, self.context)?, None),
            Prompt::Markup(text) => (tokenizer.encode_markup_within(text, self.context)?, None),
            Prompt::Tokens(ids) => (ids.clone(), None),
        };
        let mut after: Vec<_> = parser.iter().flat_map(ReplyParser::open_reasoning).collect();
        let schema = match (request.schema.clone(), forced, &mut parser) {
            (Some(_), ..) if !tools.is_empty() => return Err(Subject::Schema.bad("leave it out, or the tools")),
            (Some(schema), ..) => Some((Subject::Schema, schema)),
            (None, Some(tools), Some(parser)) => {
                parser.expect_bare_call();
                Some((Subject::Tools, call_schema(&tools)))
            }
            (None, None, Some(parser)) if !tools.is_empty() && !parser.knows_calls() => {
                return Err(Subject::Tools.bad("this model's form of call is unknown, so set tool_choice"));
            }
            (None, None, Some(parser)) if tools.iter().any(|tool| tool["function"]["strict"] == true) => {
                after.push(parser.call_opening().ok_or_else(|| Subject::Tools.bad("set tool_choice too"))?);
                Some((Subject::Tools, call_schema(tools)))
            }
            _ => None,
        };
        let mut generator = Generator::with_parser(tokenizer, self.context, prompt, &options, parser)?;
        if let Some((subject, schema)) = schema {
            let constraint = self.grammars(tokenizer).and_then(|grammars| grammars.constraint(schema, after));
            generator.constraint = Some(constraint.map_err(|error| subject.refusal(error))?);
        }
        generator.penalises_prompt = !request.sampling.penalises_only_the_answer();
        generator.top_logprobs = request.logprobs;
        generator.stop_tokens.clone_from(&request.stop_tokens);
        generator.stop_tokens.sort_unstable();
        if request.sampling.ignore_end {
            generator.forbid_ends(tokenizer);
        }
        Ok(Prepared { reader: EventReader::new(generator.prompt().len(), request.parallel_calls), generator })
    }

    fn render(
        &self,
        tokenizer: &Tokenizer,
        request: &Request,
        messages: &[Message],
        tools: &[Value],
    ) -> Result<(Vec<u32>, Option<ReplyParser>), Refusal> {
        let template =
            self.template.as_ref().map_err(|why| Subject::Template.refusal(Error::Unsupported(why.clone())))?;
        let chat = ChatOptions {
            tools: tools.to_vec(),
            thinking: request.thinking,
            reasoning_effort: request.reasoning_effort.clone(),
            variables: request.template_variables.clone(),
            continue_final_message: request.continue_final_message,
            ..ChatOptions::default()
        };
        let prompt = template
            .encode_within(tokenizer, messages, &chat, self.context)
            .map_err(|error| Subject::Prompt.refusal(error))?;
        let prompt_end = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..]);
        Ok((prompt, Some(ReplyParser::new(template.source(&chat), tools, &prompt_end))))
    }

    fn grammars(&self, tokenizer: &Tokenizer) -> Result<&Grammars> {
        if let Some(grammars) = self.grammars.get() {
            return Ok(grammars);
        }
        Grammars::new(tokenizer).map(|grammars| self.grammars.get_or_init(|| grammars))
    }
}

/// The tools that the model is told of, and those of which it must call one, if it must.
fn tools(request: &Request) -> Result<(&[Value], Option<Vec<Value>>), Refusal> {
    let tools = request.tools.as_slice();
    if !tools.iter().all(|tool| tool["type"] == "function" && tool["function"]["name"].is_string()) {
        return Err(Subject::Tools.bad(r#"each must be {"type": "function", "function": {"name": ...}}"#));
    }
    let forced: Vec<_> = match &request.tool_choice {
        ToolChoice::Auto => return Ok((tools, None)),
        ToolChoice::None => return Ok((&[], None)),
        ToolChoice::Required => tools.to_vec(),
        ToolChoice::Named(name) => tools.iter().filter(|tool| tool["function"]["name"] == *name).cloned().collect(),
    };
    if forced.is_empty() {
        return Err(Subject::ToolChoice.bad("a call is required, but there is no such tool among those given"));
    }
    Ok((tools, Some(forced)))
}

/// The schema of `{"name": ..., "arguments": ...}` for any of `tools`.
fn call_schema(tools: &[Value]) -> Value {
    let call = |(index, tool): (usize, &Value)| {
        let mut arguments = tool["function"]["parameters"].as_object().cloned().unwrap_or_default();
        if arguments.is_empty() {
            arguments.insert("additionalProperties".into(), false.into());
        }
        arguments.insert("type".into(), "object".into());
        let mut arguments = Value::Object(arguments);
        move_references(&mut arguments, &format!("#/anyOf/{index}/properties/arguments"));
        json!({
            "type": "object",
            "properties": { "name": { "const": tool["function"]["name"] }, "arguments": arguments },
            "required": ["name", "arguments"],
            "additionalProperties": false,
        })
    };
    json!({ "anyOf": tools.iter().enumerate().map(call).collect::<Vec<_>>() })
}

/// Makes a schema's references to its own parts hold once it is at `root` within another.
fn move_references(schema: &mut Value, root: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && (target == "#" || target.starts_with("#/"))
    {
        target.replace_range(..1, root);
    }
    match schema {
        Value::Object(parts) => parts.values_mut().for_each(|part| move_references(part, root)),
        Value::Array(parts) => parts.iter_mut().for_each(|part| move_references(part, root)),
        _ => {}
    }
}
