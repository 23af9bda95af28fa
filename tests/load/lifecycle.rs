//! Starting, logging and stopping.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use widelane::server::{self, ServerOptions};

use crate::common::{load, stdout};
use crate::harness::{CHAT, COMPLETIONS, Client, Reply, Server, completion, endless, model};

/// Reads a stream to its end, which must be an error and then the usual last line.
fn assert_cut_off(stream: TcpStream) {
    let body = Reply::read(stream).body;
    let mut data = body.lines().filter_map(|line| line.strip_prefix("data: ")).rev();
    assert_eq!(data.next(), Some("[DONE]"));
    assert!(data.next().unwrap().parse::<Value>().unwrap()["error"]["message"].as_str().unwrap().contains("stopping"));
}

#[test]
fn a_second_signal_cuts_off_each_request_with_an_error_and_waits_for_nothing() {
    let (path, folder) = (model("llama"), tempfile::tempdir().unwrap());
    let flags = ["--grace", "86400", "-c", "1000000", "--prompt-cache", folder.path().to_str().unwrap()];
    let mut first = Server::start(&path, &flags);
    first.choice(&completion(0, 50, 1));
    first.terminate();
    assert!(first.process.wait().unwrap().success());

    let mut server = Server::start(&path, &flags);
    let (stream, whole) = (server.send(COMPLETIONS, &endless(true)), server.send(COMPLETIONS, &endless(false)));
    server.wait_until("requests_active", |active| active == 2);
    server.wait_for_more_tokens();
    // A named pipe that nobody writes is work in the background that never ends.
    let stored = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    stdout(Command::new("mkfifo").arg(stored.with_extension("stuck.widelane-sequence")));
    let stuck = server.send(COMPLETIONS, &completion(1, 50, 1).to_string());
    server.wait_until("requests_active", |active| active == 3);

    let reader = std::thread::spawn(|| assert_cut_off(stream));
    server.terminate();
    server.logged("stopping");
    server.terminate();
    assert!(server.process.wait().unwrap().success());
    reader.join().unwrap();
    assert_eq!([whole, stuck].map(|connection| Reply::read(connection).status), [503, 503]);
}

#[test]
fn the_log_gives_the_limits_and_each_outcome_and_none_of_the_users_text() {
    let mut server = Server::start(&model("llama"), &["--name", "tiny", "-c", "64", "--memory", "900"]);
    let start = server.said.join("\n");
    assert!(
        ["serving tiny", "context of 64 tokens", "MB for contexts"].iter().all(|part| start.contains(part)),
        "{start}"
    );
    let chat = |content: Value| json!({ "messages": [{ "role": "user", "content": content }], "max_tokens": 3 });
    let outcomes = [
        (COMPLETIONS, json!({ "prompt": "SECRET", "max_tokens": 3, "ignore_eos": true }), "200", "3 written"),
        (
            COMPLETIONS,
            json!({ "prompt": "SECRET", "max_tokens": 2, "ignore_eos": true, "stream": true }),
            "200",
            "2 written",
        ),
        (CHAT, chat("SECRET ".repeat(11).into()), "400", "context of 64"),
        (CHAT, chat(json!([{ "type": "SECRET" }])), "400", "messages"),
        (COMPLETIONS, json!({ "prompt": "x", "temperature": "SECRET" }), "400", "temperature"),
        ("/v1/SECRET?SECRET", json!("SECRET"), "404", "no such path"),
    ];
    for (path, body, status, words) in outcomes {
        server.post(path, &body);
        let line = server.logged("POST /v1/");
        assert!(line.split(' ').nth(1) == Some(status) && line.contains(words), "{line}");
    }
    Reply::read(server.send_with("SECRET", CHAT, &["Origin: https://SECRET.example"], ""));
    assert!(server.logged("* /v1/chat/completions 403").contains("--allow-origin"));
    assert!(!server.said.iter().any(|line| line.contains("SECRET")), "{:#?}", server.said);
}

#[test]
fn a_log_that_nobody_reads_stops_nothing() {
    let mut server = Server::start(&model("llama"), &[]);
    // Far more lines than a pipe and the queue hold together.
    let requests = "GET /v1/models HTTP/1.1\r\n\r\n".repeat(499) + "GET /v1/models HTTP/1.0\r\n\r\n";
    for _ in 0..16 {
        let lines = BufReader::new(server.send_raw(&requests)).lines().map(Result::unwrap);
        assert_eq!(lines.filter(|line| line.ends_with("200 OK")).count(), 500);
    }
    server.choice(&completion(0, 5, 5));
    server.terminate();
    assert!(server.process.wait().unwrap().success());
}

fn in_this_process(options: &ServerOptions) -> widelane::Result<(server::Server, Client, Arc<widelane::Model>)> {
    let model = load(&model("llama"), |options| (options.threads, options.context) = (Some(1), Some(1_000_000)));
    let model = Arc::new(model.unwrap());
    let server = server::Server::start(Arc::clone(&model), None, TcpListener::bind("127.0.0.1:0").unwrap(), options)?;
    let client = Client(server.address().to_string());
    Ok((server, client, model))
}

#[test]
fn a_handle_stops_its_server_and_takes_no_signals() {
    let mut options = ServerOptions::default();
    (options.parallel, options.grace) = (1, Duration::from_secs(86_400));
    let (server, client, model) = in_this_process(&options).unwrap();
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: zeros are a valid `sigaction`, and a null action only reads the present one.
        let handler = unsafe {
            let mut present: libc::sigaction = std::mem::zeroed();
            assert_eq!(libc::sigaction(signal, std::ptr::null(), &raw mut present), 0);
            present.sa_sigaction
        };
        assert!([libc::SIG_DFL, libc::SIG_IGN].contains(&handler));
    }
    let first = client.send(COMPLETIONS, &endless(false));
    client.wait_until("requests_active", |active| active == 1);
    let second = client.send(COMPLETIONS, &completion(0, 5, 5).to_string());
    client.wait_until("requests_waiting", |waiting| waiting == 1);
    let mut idle = client.send_raw("GET /health HTTP/1.1\r\n\r\n");
    idle.peek(&mut [0]).unwrap();
    let stopping = std::thread::spawn(|| server.stop());
    assert_eq!(Reply::read(&mut idle).status, 200);
    drop(first);
    assert_eq!(Reply::read(second).status, 200);
    stopping.join().unwrap().unwrap();
    assert_eq!(Arc::strong_count(&model), 1);
}

#[test]
fn dropping_a_handle_cuts_off_its_streams_and_a_bad_option_is_an_error() {
    let mut options = ServerOptions::default();
    let (server, client, _) = in_this_process(&options).unwrap();
    let stream = client.send(COMPLETIONS, &endless(true));
    let reader = std::thread::spawn(|| assert_cut_off(stream));
    client.wait_for_more_tokens();
    drop(server);
    reader.join().unwrap();
    options.parallel = 0;
    assert!(in_this_process(&options).err().unwrap().to_string().contains("cannot serve 0"));
}
