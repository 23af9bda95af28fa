//! Connections that are of no use are closed, and never keep out another.

use std::io::{Read, Write};

use crate::harness::{COMPLETIONS, Reply, Server, completion, endless, model};

/// Silent, with half its headers, with half its body, and idle after a reply.
const USELESS: [&str; 4] = [
    "",
    "POST /v1/completions HTTP/1.1\r\nContent-Le",
    "POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{",
    "GET /health HTTP/1.1\r\n\r\n",
];

#[test]
fn useless_connections_are_closed_after_a_time() {
    let server = Server::start(&model("llama"), &["--idle-timeout", "0.5"]);
    let said = USELESS.map(|text| server.send_raw(text)).map(|mut connection| {
        let mut text = String::new();
        connection.read_to_string(&mut text).unwrap();
        text.split(' ').nth(1).map(str::to_owned)
    });
    assert_eq!(said.each_ref().map(Option::as_deref), [None, None, Some("408"), Some("200")]);
}

#[test]
fn a_client_that_never_reads_is_closed_and_its_answer_stops() {
    let server =
        Server::start(&model("llama"), &["--idle-timeout", "0.5", "-c", "1000000", "--name", &"n".repeat(9000)]);
    let _unread = server.send(COMPLETIONS, &endless(true));
    server.wait_until("requests_cancelled_total", |count| count == 1);
    server.wait_until("request_bytes", |bytes| bytes == 0);
}

#[test]
fn health_answers_and_streams_go_on_when_connections_outnumber_descriptors() {
    let flags = ["--idle-timeout", "86400", "-c", "1000000"];
    let server = Server::after("ulimit -n 96", &model("llama"), &flags);
    let _busy = server.send(COMPLETIONS, &endless(false));
    server.wait_until("requests_active", |active| active == 1);
    let padded = completion(0, 5, 5).to_string() + &" ".repeat(50_000);
    let head = format!("POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", padded.len() + 1);
    let mut upload = server.send_raw(&(head + &padded));
    for text in USELESS {
        let _open: Vec<_> = (0..110).map(|_| server.send_raw(text)).collect();
        assert_eq!(server.get("/health").status, 200);
        server.choice(&completion(0, 5, 5));
    }
    assert!(server.metric("connections_displaced_total") > 200);
    upload.write_all(b" ").unwrap();
    assert_eq!(Reply::read(upload).status, 200);
    assert_eq!((server.metric("requests_active"), server.metric("requests_cancelled_total")), (1, 0));
}

#[test]
fn a_queue_cannot_take_every_descriptor() {
    let flags = ["--parallel", "1", "--queue", "1000", "-c", "1000000"];
    let server = Server::after("ulimit -n 96", &model("llama"), &flags);
    assert!(server.said.iter().any(|line| line.contains("only 32 requests can be open")), "{:#?}", server.said);
    let _queued: Vec<_> = (0..32).map(|_| server.send(COMPLETIONS, &endless(false))).collect();
    server.wait_until("requests_waiting", |waiting| waiting == 31);
    assert_eq!(Reply::read(server.send(COMPLETIONS, &endless(false))).status, 429);
}

#[test]
fn a_stalled_upload_gives_way_to_one_that_is_coming() {
    let flags = ["--parallel", "1", "--queue", "0", "--max-body", "1000000", "--idle-timeout", "86400"];
    let server = Server::start(&model("llama"), &flags);
    let half = format!("POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n{}", " ".repeat(50_000));
    let stalled = server.send_raw(&half);
    server.wait_until("request_bytes", |bytes| bytes == 1_000_000);
    let padded = completion(0, 5, 5).to_string() + &" ".repeat(900_000);
    assert_eq!(Reply::read(server.send(COMPLETIONS, &padded)).status, 200);
    assert_eq!(Reply::read(stalled).status, 408);
}
