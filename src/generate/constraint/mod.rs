//! Holding an answer to a JSON schema, and its calls to their tools and the model's own form, through llguidance.

mod arguments;
mod grammar;
mod lark;
mod mask;
mod strings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use self::grammar::{Callable, Grammar, Otherwise};
pub(crate) use self::mask::Constraint;
use super::{Schema, SchemaAllowance, ToolChoice, on_grammar_stack};
use crate::text::calls::name_of;
use crate::text::{FunctionCall, ReplyParser, Tokenizer};
use crate::{Error, Result};

/// What a request asks of its answer, beside the tools that its parser has.
pub(crate) struct Demands<'a> {
    pub choice: &'a ToolChoice,
    pub parallel: bool,
    /// The schema of an answer that is not a call.
    pub answer: Option<&'a Schema>,
}

impl Demands<'_> {
    pub fn need_grammar(&self, parser: &ReplyParser) -> bool {
        self.answer.is_some() || self.must_call() || parser.tools().iter().any(is_strict)
    }

    fn must_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    fn allow(&self, tool: &Value) -> bool {
        !matches!(self.choice, ToolChoice::Named(name) if name != name_of(tool))
    }
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

/// The tools that may be called.
#[derive(Clone, Debug)]
pub(crate) struct CallSchemas(Arc<[AllowedTool]>);

#[derive(Debug)]
struct AllowedTool {
    name: String,
    /// The schema that the grammar holds its arguments to, if any.
    schema: Option<Schema>,
    strict: bool,
}

impl CallSchemas {
    fn new<'a>(tools: impl Iterator<Item = &'a Value>, is_held: fn(&Value) -> bool) -> Result<Self> {
        let mut allowance = SchemaAllowance::default();
        let read = |tool| {
            let name = name_of(tool).to_owned();
            let schema = is_held(tool).then(|| allowance.read(parameters_of(tool))).transpose();
            let schema = schema.map_err(|error| Error::BadInput(format!("the tool {name}: {error}")))?;
            Ok(AllowedTool { name, schema, strict: is_strict(tool) })
        };
        tools.map(read).collect::<Result<_>>().map(Self)
    }

    /// Checks a finished call of a strict tool, for what a grammar cannot hold, and in case no grammar saw the call.
    pub fn check(&self, call: &FunctionCall) -> Result<()> {
        match self.0.iter().find(|tool| tool.name == call.name) {
            Some(AllowedTool { schema: Some(schema), strict: true, .. }) => schema.check(&call.arguments),
            Some(_) => Ok(()),
            None => Err(Error::BadInput(format!("the model called {}, which is not the tool chosen", call.name))),
        }
    }

    fn callables(&self) -> Vec<Callable<'_>> {
        let any_object = || json!({ "type": "object" });
        let for_grammar = |tool: &AllowedTool| tool.schema.as_ref().map_or_else(any_object, Schema::for_grammar);
        self.0.iter().map(|tool| Callable { name: &tool.name, schema: for_grammar(tool) }).collect()
    }
}

/// Arguments are an object, and a tool with no schema takes none.
fn parameters_of(tool: &Value) -> Value {
    let mut parameters = tool["function"]["parameters"].as_object().cloned().unwrap_or_default();
    if parameters.is_empty() {
        parameters.insert("additionalProperties".into(), false.into());
    }
    parameters.insert("type".into(), "object".into());
    parameters.into()
}

/// A vocabulary, prepared for compiling grammars against.
///
/// A marker may be a control token, an ordinary one or several, depending on the vocabulary, and the parser sees only its
/// text. So grammars are written in text too, and here each control token that is some form's marker stands for its text.
pub(crate) struct Grammars {
    factory: ParserFactory,
    /// Those control tokens, and their text.
    markers: Vec<(u32, &'static str)>,
    ends: Arc<[u32]>,
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let ids = 0..tokenizer.len() as u32;
        let ends: Vec<u32> = ids.clone().filter(|&id| tokenizer.ends_generation(id)).collect();
        let words = ids.map(|id| (tokenizer.token_bytes(id), tokenizer.is_control(id)));
        Self::from_words(words, &ends)
    }

    /// `words` are each token's bytes, and whether it is a control token.
    fn from_words<'a>(words: impl Iterator<Item = (&'a [u8], bool)>, ends: &[u32]) -> Result<Self> {
        let Some(&end) = ends.first() else {
            return Err(Error::Unsupported("a JSON schema needs a model with an end-of-sequence token".into()));
        };
        let (known, mut markers): (Vec<_>, _) = (ReplyParser::all_markers().collect(), Vec::new());
        let word = |(id, (bytes, is_control)): (u32, (&[u8], bool))| {
            if !is_control && !ends.contains(&id) {
                return bytes.to_vec();
            }
            match known.iter().find(|marker| marker.as_bytes() == bytes && !ends.contains(&id)) {
                Some(marker) => markers.push((id, *marker)),
                None => return [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
            }
            bytes.to_vec()
        };
        let words: Vec<_> = (0..).zip(words).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(ends);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(unusable)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, markers, ends: ends.into() })
    }

    /// The constraint on all that `parser` has yet to read. Reasoning stays free. This can take long.
    pub fn constrain(&self, parser: &mut ReplyParser, demands: &Demands) -> Result<Constraint> {
        if demands.answer.is_some() {
            parser.expect_json_answer();
        }
        let parser = &*parser;
        let tools = || parser.tools().iter().filter(|tool| demands.allow(tool));
        let holding = |is_held| {
            let schemas = CallSchemas::new(tools(), is_held)?;
            on_grammar_stack(|| self.compile(parser, demands, schemas))
        };
        if !demands.must_call() || tools().all(is_strict) {
            return holding(is_strict);
        }
        // A model that is made to call needs its tool's schema most, but only `strict` makes that a condition.
        holding(|_| true).or_else(|_| {
            let constraint = holding(is_strict)?;
            tracing::warn!(
                "a tool's schema cannot be enforced, so only the form of its call is; set strict to see why"
            );
            Ok(constraint)
        })
    }

    fn compile(&self, parser: &ReplyParser, demands: &Demands, schemas: CallSchemas) -> Result<Constraint> {
        let (tools, answer) = (schemas.callables(), demands.answer.map(Schema::for_grammar));
        let otherwise = match &answer {
            _ if demands.must_call() => Otherwise::Nothing,
            Some(schema) => Otherwise::Json(schema),
            None => Otherwise::Prose,
        };
        let calls = parser.call_form().map(|form| (form, tools.as_slice()));
        let parallel = demands.parallel && !matches!(demands.choice, ToolChoice::Named(_));
        let mut grammar = Grammar::new(calls, parallel, otherwise, parser.expects_header())?;

        let (reasoning, is_open) = (parser.expected_reasoning(), parser.is_reasoning());
        let spaced = calls.is_some() || parser.knows_reasoning();
        let direct = (!is_open).then(|| self.matcher(grammar.direct(spaced), parser.answer_so_far()));
        let reasoned = reasoning.map(|form| self.matcher(grammar.after_reasoning(form, is_open), ""));
        let is_hidden = |(_, text): &&(u32, &str)| !parser.markers().any(|shown| shown == *text);
        Ok(Constraint::new(mask::Setup {
            direct: direct.transpose()?,
            reasoned: reasoned.transpose()?,
            parser: parser.clone(),
            schemas,
            allows_prose: otherwise == Otherwise::Prose,
            hidden: self.markers.iter().filter(is_hidden).map(|(id, _)| *id).collect(),
            ends: self.ends.clone(),
        }))
    }

    /// A matcher of `lark` that has already taken `prefill`.
    fn matcher(&self, lark: String, prefill: &str) -> Result<Matcher> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(unusable)?;
        let mut matcher = Matcher::new(Ok(parser));
        let tokens = self.factory.tok_env().tok_trie().greedy_tokenize(prefill.as_bytes());
        if !tokens.is_empty() && matcher.consume_tokens(&tokens).is_err() {
            return Err(Error::BadInput("the message to be continued is not the start of a valid answer".into()));
        }
        Ok(matcher)
    }
}

fn unusable(error: impl std::fmt::Display) -> Error {
    let error = error.to_string();
    Error::BadInput(format!("the JSON schema cannot be enforced: {}", error.lines().next().unwrap_or_default()))
}
