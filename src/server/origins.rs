//! Which web pages may use the server.
//!
//! A browser lets any page send requests to loopback, and names the page in `Origin`. A page whose site's name has been
//! rebound to this machine is not named in its GET requests, but then `Host` is that site's name. Other clients send no
//! `Origin`, and may call the machine what they like.

use std::net::IpAddr;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};

use crate::{Error, Result};

/// Endings of names that no one can register, so that no foreign site has them.
const PRIVATE_DOMAINS: [&str; 5] = [".local", ".localdomain", ".internal", ".lan", ".home.arpa"];
const PREFLIGHT_SECONDS: &str = "600";

/// Where a request comes from.
pub enum Caller {
    /// A program, or a browser that is showing the server's own page.
    Direct,
    /// A page that may read the replies, with its origin.
    AllowedPage(HeaderValue),
    ForeignPage,
}

pub struct Origins {
    /// In lower case, and without a port that is the default.
    allowed: Vec<String>,
    allows_all: bool,
    machine: Option<String>,
}

impl Origins {
    pub fn new(given: &[String]) -> Result<Self> {
        let allowed = given.iter().filter(|origin| *origin != "*").map(|origin| {
            normalised(origin).ok_or_else(|| {
                Error::BadInput(format!("{origin:?} is not an origin; give one such as https://example.com:8443, or *"))
            })
        });
        let allows_all = given.iter().any(|origin| origin == "*");
        Ok(Self { allowed: allowed.collect::<Result<_>>()?, allows_all, machine: machine_name() })
    }

    pub fn caller(&self, headers: &HeaderMap) -> Caller {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let authority = text(header::HOST).to_ascii_lowercase();
        match headers.get(header::ORIGIN) {
            Some(origin) if self.allows(text(header::ORIGIN), &authority) => Caller::AllowedPage(origin.clone()),
            Some(_) => Caller::ForeignPage,
            None => {
                // Some programs borrow a browser's name, but they state no language.
                let from_browser = headers.contains_key(header::REFERER)
                    || (text(header::USER_AGENT).starts_with("Mozilla/") && !text(header::ACCEPT_LANGUAGE).is_empty());
                if from_browser && self.may_be_rebound(host_of(&authority)) {
                    Caller::ForeignPage
                } else {
                    Caller::Direct
                }
            }
        }
    }

    /// Whether a page of `origin` may call the server, which it has addressed as `authority`.
    fn allows(&self, origin: &str, authority: &str) -> bool {
        let Some(origin) = normalised(origin) else { return self.allows_all };
        let its_authority = origin.split_once("://").map_or("", |(_, authority)| authority);
        let host = host_of(its_authority);
        let is_own_page = its_authority == authority && self.is_own_name(host);
        self.allows_all || is_loopback(host) || is_own_page || self.allowed.contains(&origin)
    }

    /// Whether `host` is one that another site cannot have pointed at this machine.
    fn is_own_name(&self, host: &str) -> bool {
        let is_machine = |machine: &str| host == machine || host.strip_suffix(".local") == Some(machine);
        host.parse::<IpAddr>().is_ok() || is_loopback(host) || self.machine.as_deref().is_some_and(is_machine)
    }

    /// A proxy gives its own name for the server, such as `replicas`, or passes on one that has been allowed.
    fn may_be_rebound(&self, host: &str) -> bool {
        let is_private = !host.contains('.') || PRIVATE_DOMAINS.iter().any(|domain| host.ends_with(domain));
        let is_allowed = |origin: &String| origin.split_once("://").is_some_and(|(_, rest)| host_of(rest) == host);
        !(self.allows_all || is_private || self.is_own_name(host) || self.allowed.iter().any(is_allowed))
    }
}

/// An origin as a browser writes it, or `None` if `text` is something else. A page from a file has the origin `null`.
fn normalised(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    if text == "null" {
        return Some(text);
    }
    let uri: Uri = text.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?.as_str());
    let default_port = match scheme {
        "http" => authority.strip_suffix(":80"),
        "https" => authority.strip_suffix(":443"),
        _ => None,
    };
    let is_bare = uri.path() == "/" && uri.query().is_none() && !authority.contains(['@', '*']);
    is_bare.then(|| format!("{scheme}://{}", default_port.unwrap_or(authority)))
}

/// Without the port, or an IPv6 address's brackets.
fn host_of(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next().unwrap_or_default(),
        None => authority.split(':').next().unwrap_or_default(),
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.ends_with(".localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

#[cfg(unix)]
fn machine_name() -> Option<String> {
    let mut name = [0_u8; 256];
    // SAFETY: the length is that of the buffer.
    let known = unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) } == 0;
    let name = std::ffi::CStr::from_bytes_until_nul(&name).ok().filter(|_| known)?;
    Some(name.to_str().ok()?.to_ascii_lowercase())
}

#[cfg(not(unix))]
fn machine_name() -> Option<String> {
    std::env::var("COMPUTERNAME").ok().map(|name| name.to_ascii_lowercase())
}

/// The answer to a browser that asks what an allowed page may send.
pub fn preflight(asked: &HeaderMap) -> Response {
    let fixed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, PREFLIGHT_SECONDS),
        // Chrome asks this for a public site's page.
        (HeaderName::from_static("access-control-allow-private-network"), "true"),
    ];
    let mut response = (StatusCode::NO_CONTENT, fixed).into_response();
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

/// Lets the page of `origin` read `response`.
pub fn share_with(origin: HeaderValue, response: &mut Response) {
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after"));
    headers.insert(header::VARY, HeaderValue::from_static("origin, access-control-request-headers"));
}
