//! Why a request failed. Each dialect has its own shape for it.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::dialect::Dialect;
use crate::Error;
use crate::generate::{Refusal, Subject};

/// An error's message may quote the request, and so is cut to this many bytes.
const LONGEST_MESSAGE: usize = 2000;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
    /// The tokens of a prompt that does not fit, and those of the context.
    pub overflow: Option<(usize, usize)>,
    /// For the log. Unlike the message, it never holds the user's text.
    reason: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > LONGEST_MESSAGE {
            message = format!("{}...", &message[..message.floor_char_boundary(LONGEST_MESSAGE)]);
        }
        Self { status, message, param: None, code: None, overflow: None, reason: None }
    }

    /// A 400 that names the field. The name is logged, so it must be one that the server knows.
    pub fn field(name: &str, problem: impl std::fmt::Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format!("{name}: {problem}"));
        Self { param: Some(name.to_owned()), ..error }.because("is not valid")
    }

    pub fn unsupported(name: &str, remedy: &str) -> Self {
        let error = Self::field(name, format!("not supported; {remedy}"));
        error.with_code("unsupported_parameter").because("asks for what is not supported")
    }

    /// For an image, a sound or a file in the field `name`.
    pub fn not_text(name: &str) -> Self {
        Self::unsupported(name, "the model reads only text, so leave out images, sounds and files")
    }

    /// Chunks cannot be taken back, and a client that saw an ordinary end would try to run the call.
    pub fn malformed_call() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the model's tool call turned out malformed; try again")
            .with_code("malformed_tool_call")
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping; try again")
            .with_reason("the server is stopping")
    }

    /// Agents shorten a conversation only if they find words that they know, so this has OpenAI's and llama.cpp's.
    fn context_full(needed: usize, context: usize) -> Self {
        let message = format!(
            "This model's maximum context length is {context} tokens. However, your messages resulted in {needed} tokens \
             or more, which exceeds the available context size of {context}. Please reduce the length of the messages, or \
             raise --context."
        );
        let reason = format!("at least {needed} tokens do not fit in a context of {context}");
        Self { reason: Some(reason), overflow: Some((needed, context)), ..Self::new(StatusCode::BAD_REQUEST, message) }
            .with_code("context_length_exceeded")
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn with_reason(self, reason: &'static str) -> Self {
        Self { reason: Some(reason.to_owned()), ..self }
    }

    /// Gives the reason as the field's name and then `problem`.
    pub fn because(self, problem: &'static str) -> Self {
        Self { reason: Some(format!("{} {problem}", self.param.as_deref().unwrap_or("the request"))), ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn reason(&self) -> &str {
        self.reason.as_deref().or(self.code).or(self.status.canonical_reason()).unwrap_or_default()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::ContextFull { needed, context } => Self::context_full(needed, context),
            Error::BadInput(_) => Self::new(StatusCode::BAD_REQUEST, message).because("is not valid"),
            Error::Unsupported(_) => {
                Self::new(StatusCode::BAD_REQUEST, message).because("asks for what is not supported")
            }
            // These are about the model or the machine, and quote nothing of the request.
            _ => Self { reason: Some(message.clone()), ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, message) },
        }
    }
}

impl ApiError {
    /// Names the field at fault as `dialect` does.
    pub fn refused(Refusal { subject, error }: Refusal, dialect: Dialect) -> Self {
        if !matches!(error, Error::BadInput(_) | Error::Unsupported(_)) {
            return error.into();
        }
        let unsupported = matches!(error, Error::Unsupported(_));
        let (conversation, schema) = (dialect.conversation_field(), dialect.schema_field());
        let refusal = match subject {
            Subject::Options if unsupported => Self::from(error),
            Subject::Options => Self::from(error).with_reason("an option or a token id is out of range"),
            Subject::Answer => {
                Self::from(error).with_code("schema_violation").with_reason("the answer breaks its schema")
            }
            Subject::Prompt => Self::field(conversation, error).because("cannot be rendered by the chat template"),
            Subject::Template => Self::field(conversation, format!("{error}; here, use /v1/completions"))
                .because("need a chat template, and the model has none"),
            Subject::Tools if unsupported => Self::field("tools", error).because("cannot be called by this model"),
            Subject::Tools => Self::field("tools", error).because("are malformed, or cannot be enforced"),
            Subject::ToolChoice => Self::field("tool_choice", error).because("names none of the tools"),
            Subject::Schema => Self::field(schema, error).because("has a schema that cannot be enforced"),
        };
        if unsupported && subject == Subject::Tools { refusal.with_code("unsupported_parameter") } else { refusal }
    }
}

/// The body is left for [`guard::record`](super::guard::record), which knows the dialect.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, [(header::CONTENT_TYPE, "application/json")]).into_response();
        response.extensions_mut().insert(self);
        let (name, value) = match response.status() {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
