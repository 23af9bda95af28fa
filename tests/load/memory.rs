//! Requests wait for room, and caches give way.

use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, Reply, Server, completion, model};

/// This leaves so little beside the program that the contexts have room for exactly one of 512 tokens.
const ONE_CONTEXT: [&str; 4] = ["--memory", "75", "-c", "512"];

fn answered_alone(path: &std::path::Path, requests: &[Value]) -> Vec<Value> {
    let roomy = Server::start(path, &["-c", "512", "--cache-memory", "0", "--speculate", "off"]);
    requests.iter().map(|request| roomy.choice(request)).collect()
}

#[test]
fn prompts_that_do_not_fit_together_wait_and_are_all_answered() {
    for name in ["llama", "qwen35", "gemma4"] {
        let requests: Vec<_> = (0..8).map(|index| completion(index, if index < 7 { 400 } else { 5 }, 30)).collect();
        let path = model(name);
        let server = Server::start(&path, &ONE_CONTEXT);
        assert!(server.choices(&requests) == answered_alone(&path, &requests), "{name}");
    }
}

#[test]
fn answers_that_outgrow_the_room_are_set_aside_and_go_on_unchanged() {
    for name in ["llama", "gemma4"] {
        // With no limit of their own, each runs to the end of the context.
        let requests: Vec<_> = (0..3).map(|index| completion(index, 10, 100_000)).collect();
        let path = model(name);
        let expected = answered_alone(&path, &requests);
        assert_eq!(expected[0]["logprobs"]["tokens"].as_array().unwrap().len(), 502);
        let server = Server::start(&path, &ONE_CONTEXT);
        // A round in which one answer is over before the next arrives proves nothing, and is repeated.
        let was_set_aside = (0..20).any(|_| {
            assert!(server.choices(&requests) == expected, "{name}");
            server.metric("requests_set_aside_total") > 0
        });
        assert!(was_set_aside, "{name}");
    }
}

#[test]
fn prompts_that_wait_for_room_are_scored_as_they_were_written() {
    for name in ["llama", "qwen35", "gemma4"] {
        let server = Server::start(&model(name), &ONE_CONTEXT);
        // The bias leaves only two tokens, whose text shows which was drawn.
        let written = server.choices(&[0, 1, 2].map(|index| {
            let mut request = completion(index, 1, 200);
            request["logit_bias"] = json!({ "70": 100, "71": 100 });
            request
        }));
        let piece = |id| server.post("/detokenize", &json!({ "tokens": [id] })).json()["content"].take();
        let seventy = piece(70);
        let ids = |(index, choice): (usize, &Value)| -> Value {
            let tokens = choice["logprobs"]["tokens"].as_array().unwrap();
            [index].into_iter().chain(tokens.iter().map(|token| if *token == seventy { 70 } else { 71 })).collect()
        };
        let prompts: Value = written.iter().enumerate().map(ids).collect();
        let request = json!({ "prompt": prompts, "echo": true, "logprobs": 1, "max_tokens": 0 });
        let scored = server.post(COMPLETIONS, &request).json();
        for (index, written) in written.iter().enumerate() {
            let scores = scored["choices"][index]["logprobs"]["token_logprobs"].as_array().unwrap();
            assert!(Value::from(&scores[1..]) == written["logprobs"]["token_logprobs"], "{name}");
        }
    }
}

#[test]
fn a_reply_that_outgrows_its_memory_ends_alone() {
    let server = Server::start(&model("llama"), &["--memory", "75", "-c", "1024"]);
    let mut request = completion(0, 5, 1000);
    request["logprobs"] = 20.into();
    let refusal = server.post(COMPLETIONS, &request);
    assert!(refusal.status == 500 && refusal.body.contains("stream it"), "{}", refusal.body);
    request["stream"] = true.into();
    assert!(server.post(COMPLETIONS, &request).body.contains(r#""finish_reason":"length""#));
    server.wait_until("request_bytes", |bytes| bytes == 0);
}

#[test]
fn a_request_that_could_never_be_prepared_is_refused() {
    let server = Server::start(&model("llama"), &ONE_CONTEXT);
    let many_values = json!({ "prompt": "x", "metadata": vec![[0]; 100_000] });
    for request in [many_values, json!({ "prompt": "x".repeat(7_000_000) })] {
        let reply = server.post(COMPLETIONS, &request);
        assert!(reply.status == 413 && reply.body.contains("memory"), "{}", reply.body);
    }
    let chunks = "1\r\n{\r\n".to_owned() + &format!("2710\r\n{}\r\n", " ".repeat(10_000)).repeat(900) + "0\r\n\r\n";
    let chunked =
        server.send_raw(&format!("POST {COMPLETIONS} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}"));
    assert_eq!(Reply::read(chunked).status, 413);
    server.choice(&completion(0, 500, 5));
}

#[cfg(target_os = "linux")]
mod under_a_limit {
    use std::io::Write;
    use std::time::Duration;

    use super::*;
    use crate::common::altered;

    /// A llama whose KV cache takes 128 KiB for each token.
    fn wide_cache_model() -> tempfile::TempPath {
        const HEADS: usize = 1024;
        altered("oracle/llama.gguf", |parts| {
            parts.metadata.insert("llama.attention.head_count", HEADS as u32);
            parts.metadata.insert("llama.attention.head_count_kv", HEADS as u32);
            for part in &mut parts.tensors {
                let widened = match part.name.split('.').nth(2) {
                    Some("attn_q" | "attn_k" | "attn_v") => 1,
                    Some("attn_output") => 0,
                    _ => continue,
                };
                part.bytes = part.bytes.repeat(HEADS * 16 / part.dims[widened]);
                part.dims[widened] = HEADS * 16;
            }
        })
    }

    #[test]
    fn the_cache_gives_way_under_a_limit_on_address_space() {
        let (path, flags) = (wide_cache_model(), ["-c", "768", "--batch", "32", "--cache-memory", "2000"]);
        let at_rest = Server::after("ulimit -v 4000000", &path, &flags).kilobytes("VmSize");
        // A full context takes 101 MB, and the cache is about to hold as much again.
        let mut server = Server::after(&format!("ulimit -v {}", at_rest + 165_000), &path, &flags);
        (0..4).for_each(|index| drop(server.choice(&completion(index, 180, 2))));
        assert!(server.metric("cache_bytes") > 70_000_000);
        let context = server.get("/v1/models").json()["data"][0]["max_model_len"].as_u64().unwrap();
        assert_eq!(context, 768);
        assert_eq!(server.choice(&completion(4, 766, 9))["logprobs"]["tokens"].as_array().unwrap().len(), 2);
        server.terminate();
        server.logged("stopping");
        assert!(!server.said.iter().any(|line| line.contains("trying again")), "{:#?}", server.said);
    }

    #[test]
    fn uploads_that_never_finish_are_not_all_held() {
        let server = Server::start(&model("llama"), &["--parallel", "1", "--queue", "0"]);
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n");
        let upload = |_| {
            let mut connection = server.send_raw(&head);
            connection.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
            let _ = connection.write_all(&vec![b' '; 7_900_000]);
            connection
        };
        let _open: Vec<_> = std::thread::scope(|scope| {
            let uploads: Vec<_> = (0..30).map(|index| scope.spawn(move || upload(index))).collect();
            uploads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        server.choice(&completion(0, 5, 5));
        assert!(server.kilobytes("VmHWM") < 100_000, "{} kB", server.kilobytes("VmHWM"));
    }

    #[test]
    fn many_huge_prompts_at_once_are_each_refused_for_their_length() {
        let server = Server::after("ulimit -v 1500000", &model("llama"), &[]);
        let body = json!({ "prompt": "a b ".repeat(1_750_000) }).to_string();
        std::thread::scope(|scope| {
            let send = || Reply::read(server.send(COMPLETIONS, &body));
            let replies: Vec<_> = (0..10).map(|_| scope.spawn(send)).collect();
            server.choice(&completion(0, 5, 5));
            for reply in replies.into_iter().map(|thread| thread.join().unwrap()) {
                assert!(reply.status == 400 && reply.body.contains("context_length_exceeded"), "{}", reply.body);
            }
        });
        assert!(server.kilobytes("VmHWM") < 200_000, "{} kB", server.kilobytes("VmHWM"));
        server.wait_until("request_bytes", |bytes| bytes == 0);
    }
}
