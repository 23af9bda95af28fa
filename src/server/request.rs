//! From a request's body to an answer that is ready to be written.

use super::error::ApiResult;
pub use super::openai::Endpoint;
use super::openai::{self, UnknownFields};
use super::service::Service;
use crate::generate::{EventReader, Generator, Prepared};

pub struct Manner {
    pub stream: bool,
    pub dialect: openai::Manner,
    pub reader: EventReader,
}

pub fn prepare(service: &Service, endpoint: Endpoint, body: &[u8]) -> ApiResult<(Generator, Manner)> {
    static UNKNOWN: std::sync::LazyLock<UnknownFields> = std::sync::LazyLock::new(UnknownFields::default);
    let (request, dialect) = openai::parse(endpoint, body, &UNKNOWN)?;
    let Prepared { generator, reader } = service.preparer.prepare(&service.model, &request)?;
    Ok((generator, Manner { stream: dialect.stream, dialect, reader }))
}
