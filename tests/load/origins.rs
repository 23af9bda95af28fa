//! Which web pages may use the server.

use crate::common::{failure, widelane};
use crate::harness::{COMPLETIONS, Client, Reply, Server, completion, model};

const SHARED_WITH: &str = "access-control-allow-origin";
const BROWSER: [&str; 2] = ["User-Agent: Mozilla/5.0 (X11; Linux x86_64)", "Accept-Language: en"];

fn post(server: &Client, headers: &[&str]) -> Reply {
    Reply::read(server.send_with("POST", COMPLETIONS, headers, &completion(0, 3, 1).to_string()))
}

fn preflight(server: &Client, origin: &str) -> Reply {
    let asking = ["Access-Control-Request-Method: POST", "Access-Control-Request-Headers: authorization,x-client"];
    let origin = format!("Origin: {origin}");
    Reply::read(server.send_with("OPTIONS", COMPLETIONS, &[&origin, asking[0], asking[1]], ""))
}

#[test]
fn only_local_and_allowed_pages_are_served() {
    let server = Server::start(&model("llama"), &["--allow-origin", "HTTPS://App.example:443/"]);
    let allowed = ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:5173", "https://app.example"];
    for origin in allowed {
        let (reply, asked) = (post(&server, &[&format!("Origin: {origin}")]), preflight(&server, origin));
        assert_eq!((reply.status, reply.header(SHARED_WITH)), (200, Some(origin)));
        assert_eq!((asked.status, asked.header(SHARED_WITH)), (204, Some(origin)));
        assert_eq!(asked.header("access-control-allow-headers"), Some("authorization,x-client"));
    }
    let foreign = [
        "https://other.example",
        "null",
        "",
        "http://app.example",
        "https://app.example:8443",
        "https://app.example.other.example",
        "http://localhost.other.example",
        "http://127.0.0.1.other.example",
        "http://localhost:80@other.example",
        "http://192.0.2.7",
    ];
    for origin in foreign {
        for reply in [post(&server, &[&format!("Origin: {origin}")]), preflight(&server, origin)] {
            assert_eq!((reply.status, reply.header(SHARED_WITH)), (403, None), "{origin}");
        }
    }
}

#[test]
fn a_rebound_name_is_refused_and_other_names_are_not() {
    let server = Server::start(&model("llama"), &["--allow-origin", "https://proxy.example"]);
    let get = |host: &str, client: &[&str]| {
        Reply::read(server.send_with("GET", "/v1/models", &[&[&*format!("Host: {host}")], client].concat(), "")).status
    };
    assert_eq!(post(&server, &["Origin: http://other.example:8080", "Host: other.example:8080"]).status, 403);
    assert_eq!(get("other.example:8080", &BROWSER), 403);
    assert_eq!(post(&server, &["Origin: http://192.0.2.7:8080", "Host: 192.0.2.7:8080"]).status, 200);
    for host in ["replicas", "localhost:8080", "192.0.2.7", "[::1]:8080", "desk.local", "proxy.example"] {
        assert_eq!(get(host, &BROWSER), 200, "{host}");
    }
    assert_eq!(get("models.office.example", &["User-Agent: OpenAI/Python"]), 200);
}

#[test]
fn a_key_admits_any_page_and_a_preflight_needs_none() {
    let server = Server::start(&model("llama"), &["--api-key", "secret"]);
    assert_eq!(preflight(&server, "http://localhost:3000").status, 204);
    let keyless = post(&server, &["Origin: http://localhost:3000"]);
    assert_eq!((keyless.status, keyless.header(SHARED_WITH)), (401, Some("http://localhost:3000")));
    assert_eq!(post(&server, &["Origin: https://other.example"]).status, 401);
    let through_a_proxy = post(&server, &["Origin: https://other.example", "Authorization: Bearer secret"]);
    assert_eq!((through_a_proxy.status, through_a_proxy.header(SHARED_WITH)), (200, None));
}

#[test]
fn a_star_allows_every_page_and_a_mistaken_origin_is_an_error() {
    let path = model("llama");
    assert_eq!(
        post(&Server::start(&path, &["--allow-origin", "*"]), &["Origin: null"]).header(SHARED_WITH),
        Some("null")
    );
    for mistaken in ["app.example", "https://app.example/chat", "https://*.example"] {
        let mut command = widelane();
        command.args(["serve", "--port", "0", "--widest", "--allow-origin", mistaken, "-m"]).arg(&path);
        assert!(failure(&mut command, 1).contains("is not an origin"), "{mistaken}");
    }
}
