//! Requests to the hub: the token, waiting while it is busy, and the listing of a repository.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Response;
use ureq::{Agent, Body};

use super::agent::new_agent;
use super::{Checksum, RepoFile};
use crate::{Error, Result};

/// How many requests in a row may come to nothing before the work fails.
pub(super) const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes, so it has no cause to ask for a longer wait.
const LONGEST_WAIT: Duration = Duration::from_secs(310);
/// A page of a listing has up to 1,000 files.
const MAX_PAGES: usize = 100;
const GIT_HASH_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub(super) struct Client {
    endpoint: String,
    token: Option<String>,
    /// Set once the hub has refused the token and then answered without it.
    token_is_stale: AtomicBool,
    /// Made at the first request, since a cached model needs no certificates.
    agent: OnceLock<Agent>,
}

pub(super) enum Failure {
    /// Worth another request.
    Passing(String),
    Lasting(Error),
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            token_is_stale: AtomicBool::new(false),
            agent: OnceLock::new(),
        }
    }

    /// Every file on the main branch of `repo`.
    pub fn list(&self, repo: &str) -> Result<Vec<RepoFile>> {
        let failed = |cause: String| {
            Error::Download(format!(
                "there is no file or folder `{repo}`, and {} cannot list it: {cause}; check the network and HF_ENDPOINT",
                self.endpoint
            ))
        };
        let (mut files, mut query) = (Vec::new(), "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let url = format!("{}/api/models/{repo}/tree/main?{query}", self.endpoint);
            let mut response = self.get(repo, &url, None).map_err(|failure| match failure {
                Failure::Passing(cause) => failed(cause),
                Failure::Lasting(error) => error,
            })?;
            let page = response.body_mut().read_to_vec().map_err(|error| failed(error.to_string()))?;
            let items: Vec<Item> = serde_json::from_slice(&page)
                .map_err(|error| failed(format!("the answer is not a list of files ({error})")))?;
            for item in items.into_iter().filter(|item| item.kind == "file") {
                files.push(item.into_file().map_err(failed)?);
            }
            match next_page_query(&response) {
                Some(next) => query = next.to_owned(),
                None => return Ok(files),
            }
        }
        Err(failed(format!("the list is past the limit of {MAX_PAGES} pages")))
    }

    pub fn url_of(&self, repo: &str, file: &RepoFile) -> String {
        format!("{}/{repo}/resolve/main/{}", self.endpoint, utf8_percent_encode(&file.name, ESCAPED_IN_PATH))
    }

    /// A successful response. `range` is the value of that header.
    pub fn get(&self, repo: &str, url: &str, range: Option<&str>) -> Result<Response<Body>, Failure> {
        let token = self.token.as_deref().filter(|_| !self.token_is_stale.load(Ordering::Relaxed));
        let mut response = self.send_until_answered(url, range, token)?;
        let first_status = response.status().as_u16();
        if token.is_some() && matches!(first_status, 401 | 403) {
            response = self.send_until_answered(url, range, None)?;
            if response.status().is_success() {
                tracing::warn!("the hub refuses your token, and {repo} needs none; renew it with `hf auth login`");
                self.token_is_stale.store(true, Ordering::Relaxed);
            }
        }
        let remedy = match response.status().as_u16() {
            200..300 => return Ok(response),
            401 | 403 | 404 if self.token.is_some() && first_status == 401 => {
                "if the name is right, your token may have expired: renew HF_TOKEN, or run `hf auth login`"
            }
            401 | 403 | 404 => "check the name, and for a private or gated model, accept its terms and set HF_TOKEN",
            status => return Err(Failure::Passing(format!("it answered {status}"))),
        };
        // The hub does not tell a stranger whether a repository is private or absent.
        Err(Failure::Lasting(Error::Download(format!(
            "there is no file or folder `{repo}`, and the hub answered {first_status} for {url}; {remedy}"
        ))))
    }

    /// Sends the request again for as long as the hub says that it is busy, within the limits.
    fn send_until_answered(
        &self,
        url: &str,
        range: Option<&str>,
        token: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let mut request = self.agent().map_err(Failure::Lasting)?.get(url);
            if let Some(token) = token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("Range", range);
            }
            let response = request.call().map_err(|error| Failure::Passing(error.to_string()))?;
            let status @ (429 | 502..=504) = response.status().as_u16() else { return Ok(response) };
            let wait = wait_asked_for(&response).unwrap_or(pause_after(attempt));
            let seconds = wait.as_secs_f64().ceil();
            if attempt == ATTEMPTS || wait > LONGEST_WAIT {
                let or_token =
                    if status == 429 && token.is_none() { ", or set HF_TOKEN for a higher limit" } else { "" };
                return Err(Failure::Lasting(Error::Download(format!(
                    "the hub is busy: it answered {status} for {url}; run again in {seconds} s or more{or_token}"
                ))));
            }
            tracing::info!("the hub is busy ({status}); trying again in {seconds} s");
            std::thread::sleep(wait);
        }
    }

    fn agent(&self) -> Result<&Agent> {
        if let Some(agent) = self.agent.get() {
            return Ok(agent);
        }
        new_agent(&self.endpoint).map(|agent| self.agent.get_or_init(|| agent))
    }
}

/// How long to wait after this many failures in a row, where the server does not say.
pub(super) fn pause_after(failures: u32) -> Duration {
    FIRST_PAUSE * failures.pow(2)
}

/// `Retry-After` has seconds or a date. The hub's own `RateLimit` has the seconds until its window ends, as `t`.
fn wait_asked_for(response: &Response<Body>) -> Option<Duration> {
    let header = |name| Some(response.headers().get(name)?.to_str().ok()?.trim());
    let end_of_window = || header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let when = header("retry-after").or_else(end_of_window)?;
    let until_date =
        || Some(httpdate::parse_http_date(when).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    when.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Only the query of the `Link` header is used, so that the token goes to no other host.
fn next_page_query(response: &Response<Body>) -> Option<&str> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('?')?.1.split_once('>')?.0)
}

/// A file or a folder in a listing.
#[derive(Deserialize)]
struct Item {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    /// Git's hash of a small file, or of the pointer that stands for a large one.
    oid: String,
    lfs: Option<Large>,
}

#[derive(Deserialize)]
struct Large {
    oid: String,
}

impl Item {
    fn into_file(self) -> Result<RepoFile, String> {
        let is_hash = |id: &str| !id.is_empty() && id.bytes().all(|digit| digit.is_ascii_hexdigit());
        let (id, is_of_contents) = match self.lfs {
            Some(large) if is_hash(&large.oid) => (large.oid, true),
            // The hub hides the SHA-256 of a gated file from those who cannot download it.
            large if is_hash(&self.oid) => (self.oid, large.is_none()),
            _ => return Err(format!("{} has no hash", self.path)),
        };
        let checksum = match id.len() {
            SHA256_DIGITS if is_of_contents => Some(Checksum::Sha256),
            GIT_HASH_DIGITS if is_of_contents => Some(Checksum::GitBlob),
            _ => None,
        };
        Ok(RepoFile { name: self.path, size: self.size, id, checksum, local: None })
    }
}
