//! Fixed choices, with which checks reach every path on models that would otherwise fit whole.

use crate::{Failure, Result, abi};

const VARIABLE: &str = "WIDELANE_CUDA_EXPERTS";

/// From `CACHED,STREAMED`: how many experts of each mixture are cached, and how many more a long pass streams or a
/// single token fetches. No mixture is then resident.
#[derive(Clone, Copy, Default)]
pub struct Forced {
    pub cached: Option<usize>,
    pub streamed: Option<usize>,
}

impl Forced {
    pub fn from_environment() -> Result<Self> {
        let Some(text) = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty()) else {
            return Ok(Self::default());
        };
        let counts =
            text.split_once(',').and_then(|(cached, streamed)| Some((cached.parse().ok()?, streamed.parse().ok()?)));
        let malformed =
            || Failure(abi::UNAVAILABLE, format!("{VARIABLE} must be two counts, such as 2,1, and not {text}"));
        counts.map(|(cached, streamed)| Self { cached: Some(cached), streamed: Some(streamed) }).ok_or_else(malformed)
    }
}
