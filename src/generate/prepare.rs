//! From a request to an answer that is ready to be written: its prompt's tokens, its parser and its grammar.

use std::sync::OnceLock;

use serde_json::Value;

use super::constraint::{Constraint, Demands};
use super::generator::check_ids;
use super::infill::InfillMarkers;
use super::sampling::file_defaults;
use super::transcript::plain_parser;
use super::{EventReader, GenerateOptions, Generator, Grammars, Prompt, Request, SamplerOptions, Schema, ToolChoice};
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
    /// The request was sound, but the finished answer breaks a rule that its grammar could not hold.
    Answer,
}

#[derive(Debug)]
pub(crate) struct Refusal {
    #[cfg_attr(not(feature = "server"), expect(dead_code, reason = "only a dialect has names for fields"))]
    pub subject: Subject,
    pub error: Error,
}

impl Subject {
    pub(super) fn refusal(self, error: Error) -> Refusal {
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

    #[cfg(feature = "server")]
    pub fn template(&self) -> Result<&ChatTemplate, &str> {
        self.template.as_ref().map_err(String::as_str)
    }

    /// This can take long, so a server does it away from the model's thread.
    pub fn prepare(&self, model: &Model, request: &Request) -> Result<Prepared, Refusal> {
        model.check_that_it_writes()?;
        let tokenizer = model.tokenizer()?;
        let options = GenerateOptions {
            sampler: request.sampling.over(&self.sampling_defaults),
            max_tokens: request.max_tokens,
            stops: request.stops.clone(),
        };
        check_ids(tokenizer, "the list of stop tokens", request.stop_tokens.iter().copied())?;
        let tools = offered_tools(request)?;
        let schema =
            request.schema.clone().map(Schema::new).transpose().map_err(|error| Subject::Schema.refusal(error))?;
        let (prompt, mut parser) = match &request.prompt {
            Prompt::Messages(messages) => self.render(tokenizer, request, messages, tools, self.context)?,
            _ if !tools.is_empty() => return Err(Subject::Tools.bad("tools need messages, not a raw prompt")),
            Prompt::Text(text) => (tokenizer.encode_raw_prompt_within(text, self.context)?, plain_parser()),
            Prompt::Markup(text) => (tokenizer.encode_markup_within(text, self.context)?, plain_parser()),
            Prompt::Tokens(ids) => (ids.clone(), plain_parser()),
            Prompt::Infill { prefix, suffix, files } => {
                let markers = InfillMarkers::of(model.file().metadata(), tokenizer)?;
                (markers.encode(tokenizer, files, [prefix, suffix], self.context)?, plain_parser())
            }
        };
        let constraint = self.constraint(tokenizer, request, schema.as_ref(), &mut parser)?;

        let mut reader = EventReader::new(prompt.len());
        reader.parallel_calls = request.parallel_calls;
        reader.call_schemas = constraint.as_ref().map(Constraint::call_schemas);
        reader.text_schema = schema.map(|schema| (schema, parser.answer_so_far().to_owned()));

        let mut generator = Generator::with_parser(tokenizer, self.context, prompt, &options, parser)?;
        generator.constraint = constraint;
        generator.penalises_prompt = !request.sampling.penalises_only_the_answer();
        (generator.top_logprobs, generator.prompt_logprobs) = (request.logprobs, request.prompt_logprobs);
        generator.stop_tokens.clone_from(&request.stop_tokens);
        generator.stop_tokens.sort_unstable();
        // A grammar may allow nothing but the end.
        if request.sampling.ignore_end && generator.constraint.is_none() {
            generator.forbid_ends(tokenizer);
        }
        Ok(Prepared { generator, reader })
    }

    /// The tokens of a request's conversation, whether or not they fit in the context.
    #[cfg(feature = "server")]
    pub fn tokenize(&self, model: &Model, request: &Request, messages: &[Message]) -> Result<Vec<u32>, Refusal> {
        Ok(self.render(model.tokenizer()?, request, messages, offered_tools(request)?, usize::MAX)?.0)
    }

    /// The conversation's tokens, and a parser that is ready for what follows them.
    fn render(
        &self,
        tokenizer: &Tokenizer,
        request: &Request,
        messages: &[Message],
        tools: &[Value],
        context: usize,
    ) -> Result<(Vec<u32>, ReplyParser), Refusal> {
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
        let prompt = template.encode_within(tokenizer, messages, &chat, context);
        let prompt = prompt.map_err(|error| match error {
            // The template has no place for them.
            Error::Unsupported(_) if !tools.is_empty() => Subject::Tools.refusal(error),
            _ => Subject::Prompt.refusal(error),
        })?;

        // The parser is shown the prompt's end as it was before the text to be continued, and then reads that text.
        let prefill = messages.last().filter(|_| request.continue_final_message).map_or("", text_to_continue);
        let end = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS + prefill.len())..]);
        let before_prefill = end.strip_suffix(prefill).unwrap_or(&end);
        let must_call = matches!(request.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let parser = ReplyParser::for_template(template, &chat, before_prefill, must_call);
        let mut parser = parser.map_err(|error| Subject::Tools.refusal(error))?;
        if !prefill.is_empty() {
            parser.continue_after(prefill);
        }
        Ok((prompt, parser))
    }

    fn constraint(
        &self,
        tokenizer: &Tokenizer,
        request: &Request,
        schema: Option<&Schema>,
        parser: &mut ReplyParser,
    ) -> Result<Option<Constraint>, Refusal> {
        let demands = Demands { choice: &request.tool_choice, parallel: request.parallel_calls, answer: schema };
        if !demands.need_grammar(parser) {
            return Ok(None);
        }
        let subject = if schema.is_some() && parser.tools().is_empty() { Subject::Schema } else { Subject::Tools };
        let constraint = self.grammars(tokenizer).and_then(|grammars| grammars.constrain(parser, &demands));
        constraint.map(Some).map_err(|error| subject.refusal(error))
    }

    fn grammars(&self, tokenizer: &Tokenizer) -> Result<&Grammars> {
        if let Some(grammars) = self.grammars.get() {
            return Ok(grammars);
        }
        Grammars::new(tokenizer).map(|grammars| self.grammars.get_or_init(|| grammars))
    }
}

/// A message with no text is continued inside its reasoning.
fn text_to_continue(message: &Message) -> &str {
    let reasoning = message.reasoning_content.as_deref().filter(|_| message.content.is_empty());
    reasoning.unwrap_or(&message.content).trim_start()
}

/// The tools that the model is told of.
fn offered_tools(request: &Request) -> Result<&[Value], Refusal> {
    let tools = request.tools.as_slice();
    if !tools.iter().all(|tool| tool["type"] == "function" && tool["function"]["name"].is_string()) {
        return Err(Subject::Tools.bad(r#"each must be {"type": "function", "function": {"name": ...}}"#));
    }
    match &request.tool_choice {
        ToolChoice::None => Ok(&[]),
        ToolChoice::Required if tools.is_empty() => {
            Err(Subject::ToolChoice.bad("a call is required, but there are no tools"))
        }
        ToolChoice::Named(name) if !tools.iter().any(|tool| tool["function"]["name"] == *name) => {
            Err(Subject::ToolChoice.bad("the tool to be called is not among the tools"))
        }
        _ => Ok(tools),
    }
}
