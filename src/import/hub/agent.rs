//! How connections to the hub are made: certificates, proxies and time limits.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The longest wait for a response to start, and for its body. A longer download goes on in a new request.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);

/// An agent for which an HTTP status is not an error, since the headers of a refusal say when to try again.
pub(super) fn new_agent(endpoint: &str) -> Result<Agent> {
    // This reads SSL_CERT_FILE and SSL_CERT_DIR if they are set, and the system's store if not.
    let system = rustls_native_certs::load_native_certs();
    system.errors.iter().for_each(|error| tracing::warn!("some trusted certificates cannot be read: {error}"));
    let roots = if system.certs.is_empty() && system.errors.is_empty() {
        tracing::info!("this system has no trusted certificates, so Mozilla's are used");
        RootCerts::WebPki
    } else {
        RootCerts::from(system.certs.iter().map(|certificate| Certificate::from_der(certificate).to_owned()))
    };
    // Unlike the default provider, ring builds with a C compiler alone, and quickly.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, which the hub does not require")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(Agent::config_builder()
        .tls_config(TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(roots).build())
        .proxy(proxy_from_env(endpoint)?)
        .http_status_as_error(false)
        .user_agent(concat!("widelane/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(RESPONSE_TIMEOUT))
        .timeout_recv_body(Some(RESPONSE_TIMEOUT))
        .build()
        .into())
}

/// The variable for the endpoint's scheme wins over `all_proxy`, as in curl. One that cannot be understood is an error,
/// since whoever set it does not want a direct connection.
fn proxy_from_env(endpoint: &str) -> Result<Option<Proxy>> {
    let variables = match endpoint.starts_with("http://") {
        true => ["http_proxy", "https_proxy", "all_proxy"],
        false => ["https_proxy", "all_proxy", "http_proxy"],
    };
    let Some((name, address)) = variables.into_iter().find_map(|name| Some((name, in_either_case(name)?))) else {
        return Ok(None);
    };
    // The address is not shown, since it may hold a password.
    let invalid =
        |_| Error::Download(format!("{name} is not a proxy's address, such as http://HOST:PORT or socks5://HOST"));
    let parsed = Proxy::new(address.trim()).map_err(invalid)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(user) = parsed.username() {
        proxy = proxy.username(user).password(parsed.password().unwrap_or_default());
    }
    for host in in_either_case("no_proxy").unwrap_or_default().split(',').map(str::trim).filter(|host| !host.is_empty())
    {
        // A domain also stands for the hosts within it.
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build().map(Some).map_err(invalid)
}

fn in_either_case(name: &str) -> Option<String> {
    super::env_text(name).or_else(|| super::env_text(&name.to_uppercase()))
}
