//! The paths that need only a model's tokenizer and template. `/tokenize` and `/detokenize` take the fields of both
//! llama.cpp and vLLM, and give both's.

use std::sync::Arc;

use axum::response::Response;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::body::Size;
use super::dialect::{Dialect, Endpoint, Question};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::intake::{Intake, off_this_thread};
use super::models::Served;
use super::responses::Store;
use super::send::json_within;
use super::service::Service;
use crate::text::Tokenizer;
use crate::{Prompt, Request};

/// For each token's id and piece in a reply, of which a text can have one for each byte.
const PIECE_BYTES: u64 = 64;

/// Answers a request with the JSON that `work` makes of it and its model, away from the thread that speaks HTTP.
async fn compute<T: Send + 'static>(
    service: &Service,
    request: axum::extract::Request,
    parse: impl Fn(&mut Fields, Size) -> ApiResult<(T, u64)> + Clone + Send + 'static,
    work: impl FnOnce(T, &Served) -> ApiResult<String> + Send + 'static,
) -> ApiResult<Response> {
    let (intake, parsed) = Intake::read(service, request, parse).await?;
    let model = intake.acquire_model(service).await?;
    off_this_thread(move || {
        let json = work(parsed, &model);
        intake.place.keep_only(0);
        intake.line.set_outcome("answered without a pass");
        Ok(json_within(json?, Arc::new(intake.place.memory)))
    })
    .await
}

/// Counts the prompt of a request that is meant for `endpoint`, even if it is too long for the context.
pub async fn count(service: &Service, endpoint: Endpoint, request: axum::extract::Request) -> ApiResult<Response> {
    let (store, dialect) = (Arc::clone(&service.store), Dialect::of(request.uri().path(), request.headers()));
    let parse = move |fields: &mut Fields, size: Size| {
        let question = endpoint.parse(fields, &store)?;
        let bytes = size.beyond_one_answer(&question) + size.while_tokenized_whole();
        Ok((question, bytes))
    };
    compute(service, request, parse, move |question, served| {
        let mut counted = json!({ "input_tokens": conversation_tokens(&question, served, dialect)?.len() });
        if dialect == Dialect::Responses {
            counted["object"] = "response.input_tokens".into();
        }
        Ok(counted.to_string())
    })
    .await
}

fn conversation_tokens(question: &Question, served: &Served, dialect: Dialect) -> ApiResult<Vec<u32>> {
    let Some(request @ Request { prompt: Prompt::Messages(messages), .. }) = &question.request else {
        unreachable!("these endpoints take only conversations")
    };
    served.preparer.tokenize(&served.model, request, messages).map_err(|refusal| ApiError::refused(refusal, dialect))
}

enum Source {
    Text { text: String, adds_bos: bool, reads_markup: bool },
    Conversation(Box<Question>),
}

impl Source {
    fn read(fields: &mut Fields, store: &Arc<Store>) -> ApiResult<Self> {
        if fields.has("messages") {
            return Endpoint::Chat.parse(fields, store).map(|question| Self::Conversation(Box::new(question)));
        }
        // llama.cpp adds no BOS unless it is asked to, and vLLM does unless it is asked not to.
        let (text, adds_bos) = match (fields.optional("content")?, fields.optional("prompt")?) {
            (Some(text), None) => (text, fields.optional("add_special")?.unwrap_or(false)),
            (None, Some(text)) => (text, fields.optional("add_special_tokens")?.unwrap_or(true)),
            _ => return Err(ApiError::field("content", "give one of content, prompt and messages")),
        };
        Ok(Self::Text { text, adds_bos, reads_markup: fields.optional("parse_special")?.unwrap_or(true) })
    }

    fn tokens(&self, served: &Served) -> ApiResult<Vec<u32>> {
        let tokenizer = served.model.tokenizer()?;
        match *self {
            Self::Conversation(ref question) => conversation_tokens(question, served, Dialect::OpenAi),
            Self::Text { ref text, adds_bos, reads_markup: false } => {
                Ok(if adds_bos { tokenizer.encode_raw_prompt(text) } else { tokenizer.encode(text) }?)
            }
            Self::Text { ref text, adds_bos, reads_markup: true } => {
                let mut ids = tokenizer.encode_markup(text)?;
                let is_added = |&first: &u32| !text.as_bytes().starts_with(tokenizer.token_bytes(first));
                if !adds_bos && tokenizer.adds_bos() && ids.first().is_some_and(is_added) {
                    ids.remove(0);
                }
                Ok(ids)
            }
        }
    }
}

/// There can be millions of tokens, so they are written as they are, and not first built as a tree.
#[derive(Serialize)]
struct Tokenized<'a> {
    tokens: Tokens<'a>,
    count: usize,
    max_model_len: usize,
}

struct Tokens<'a> {
    ids: &'a [u32],
    /// If each is to come with its piece of text.
    pieces: Option<&'a Tokenizer>,
}

impl Serialize for Tokens<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Some(tokenizer) = self.pieces else { return self.ids.serialize(out) };
        out.collect_seq(self.ids.iter().map(|&id| {
            // A part of a character is given as its bytes.
            let bytes = tokenizer.token_bytes(id);
            json!({ "id": id, "piece": str::from_utf8(bytes).map_or_else(|_| Value::from(bytes), Value::from) })
        }))
    }
}

pub async fn tokenize(service: &Service, request: axum::extract::Request) -> ApiResult<Response> {
    let store = Arc::clone(&service.store);
    let parse = move |fields: &mut Fields, size: Size| {
        let with_pieces = fields.optional("with_pieces")?.unwrap_or(false);
        let bytes = size.while_tokenized_whole() + if with_pieces { size.bytes() * PIECE_BYTES } else { 0 };
        Ok(((Source::read(fields, &store)?, with_pieces), bytes))
    };
    compute(service, request, parse, |(source, with_pieces), served| {
        let ids = source.tokens(served)?;
        let tokens = Tokens { ids: &ids, pieces: with_pieces.then_some(served.model.tokenizer()?) };
        let reply = Tokenized { tokens, count: ids.len(), max_model_len: served.preparer.context };
        Ok(serde_json::to_string(&reply).expect("every key is a string"))
    })
    .await
}

pub async fn detokenize(service: &Service, request: axum::extract::Request) -> ApiResult<Response> {
    let parse = |fields: &mut Fields, _| Ok((fields.required::<Vec<u32>>("tokens")?, 0));
    compute(service, request, parse, |ids, served| {
        let tokenizer = served.model.tokenizer()?;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= tokenizer.len()) {
            return Err(ApiError::field(
                "tokens",
                format!("there is no token {id}; the model has {}", tokenizer.len()),
            ));
        }
        let text = tokenizer.decode(&ids);
        Ok(json!({ "content": text, "prompt": text }).to_string())
    })
    .await
}

/// What vLLM tells of its tokenizer, with which lm-evaluation-harness needs no copy of its own.
pub fn tokenizer_info(served: &Served) -> ApiResult<Value> {
    let tokenizer = served.model.tokenizer()?;
    let text = |id: Option<u32>| id.map(|id| tokenizer.decode(&[id]));
    let template = served.preparer.template().ok().map(|template| template.source(&Default::default()));
    Ok(json!({ "bos_token": text(tokenizer.bos()), "eos_token": text(tokenizer.eos()), "chat_template": template }))
}
