//! An answer's pieces as a reply.

use std::sync::Arc;

use serde_json::Value;

use super::error::ApiResult;
use super::openai;
use super::request::Manner;
use super::service::Service;
use super::worker::Ending;
use crate::generate::{EventReader, Piece};

pub struct Reply {
    dialect: openai::Reply,
    reader: EventReader,
}

impl Reply {
    pub fn new(service: Arc<Service>, manner: Manner) -> Self {
        Self { dialect: openai::Reply::new(manner.dialect, &service.name), reader: manner.reader }
    }

    pub fn push(&mut self, pieces: Vec<Piece>) {
        self.dialect.push(self.reader.read(pieces));
    }

    pub fn opening(&self) -> Option<Value> {
        self.dialect.opening()
    }

    pub fn chunk(&mut self) -> Option<Value> {
        self.dialect.chunk()
    }

    pub fn finish(mut self, ending: Ending) -> ApiResult<Vec<Value>> {
        self.dialect.push(self.reader.finish(ending.reason?, ending.work.cached)?);
        Ok(self.dialect.finish())
    }
}
