//! A hub on the loopback interface, with one repository, which can be told to misbehave.

// The tests of the library and those of the program each use their own part of this.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const REPO: &str = "owner/repo";
const PAGE: usize = 3;

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Files that go on with zeros up to this size.
    pub padded_to: BTreeMap<String, usize>,
    /// The path and first byte of each request.
    pub requests: Vec<(String, usize)>,
    /// The bytes of files that connections have taken.
    pub sent: usize,
    /// Downloads break off at this offset.
    pub cut_at: Option<usize>,
    pub ignore_ranges: bool,
    /// Flips a bit in the last byte of each file.
    pub corrupt: bool,
    /// The only token that is accepted. Without one, a request that has a token is refused.
    pub token: Option<String>,
    /// The status and the extra header with which each of the next requests is turned away.
    pub refusals: Vec<(u16, &'static str)>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let mock = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(stream, &state)));
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The name and first byte of each download so far.
    pub fn downloads(&self) -> Vec<(String, usize)> {
        let download = |(path, from): &(String, usize)| Some((path.strip_prefix("/store/")?.to_owned(), *from));
        self.state().requests.iter().filter_map(download).collect()
    }
}

impl State {
    fn size(&self, name: &str) -> usize {
        self.padded_to.get(name).copied().unwrap_or(self.files[name].len())
    }

    /// As on the hub, weights are large files, and the rest are in Git itself.
    fn item(&self, name: &str) -> Value {
        let mut item =
            json!({"type": "file", "path": name, "size": self.size(name), "oid": id(name, &self.files[name])});
        if is_large(name) {
            item["lfs"] = json!({"oid": item["oid"]});
            item["oid"] = json!("ab".repeat(20));
        }
        item
    }

    /// `range` is what follows `bytes=`.
    fn send_file(&mut self, stream: &mut TcpStream, name: &str, range: Option<(&str, &str)>) {
        let (size, range) = (self.size(name), range.filter(|_| !self.ignore_ranges));
        let from = range.map_or(0, |(from, _)| from.parse().unwrap());
        let end = range.and_then(|(_, last)| last.parse().ok()).map_or(size, |last: usize| size.min(last + 1));
        send_head(stream, if range.is_some() { 206 } else { 200 }, "", end - from);

        let mut bytes = self.files[name].clone();
        *bytes.last_mut().unwrap() ^= u8::from(self.corrupt);
        let count = end.min(self.cut_at.unwrap_or(end)).saturating_sub(from);
        let mut body = bytes.get(from..).unwrap_or_default().chain(io::repeat(0)).take(count as u64);
        let _ = io::copy(&mut body, stream);
        self.sent += count - body.limit() as usize;
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

/// The name by which the hub, and the cache of its tools, know a file's contents.
pub fn id(name: &str, bytes: &[u8]) -> String {
    if is_large(name) {
        return format!("{:x}", Sha256::digest(bytes));
    }
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn send_head(stream: &mut TcpStream, status: u16, extra: &str, length: usize) {
    let extra = if extra.is_empty() { String::new() } else { format!("{extra}\r\n") };
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{extra}\r\n");
    let _ = stream.write_all(head.as_bytes());
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines: Vec<_> = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let path = lines[0].split(' ').nth(1).unwrap().replace("%20", " ");
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let mut state = state.lock().unwrap();
    state.requests.push((path.clone(), range.map_or(0, |(from, _)| from.parse().unwrap())));

    if let Some((status, extra)) = state.refusals.pop() {
        send_head(&mut stream, status, extra, 0);
    } else if header("authorization: Bearer ") != state.token.as_deref() {
        send_head(&mut stream, 401, "", 0);
    } else if let Some(query) = path.strip_prefix(&format!("/api/models/{REPO}/tree/main?")) {
        let start = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
        let body = Value::from_iter(state.files.keys().skip(start).take(PAGE).map(|name| state.item(name))).to_string();
        let next = start + PAGE;
        let link = format!("link: </api/models/{REPO}/tree/main?cursor={next}>; rel=\"next\"");
        send_head(&mut stream, 200, if next < state.files.len() { &link } else { "" }, body.len());
        let _ = stream.write_all(body.as_bytes());
    } else if let Some(name) = path.strip_prefix(&format!("/{REPO}/resolve/main/")) {
        send_head(&mut stream, 302, &format!("location: /store/{}", name.replace(' ', "%20")), 0);
    } else if let Some(name) = path.strip_prefix("/store/").filter(|name| state.files.contains_key(*name)) {
        state.send_file(&mut stream, name, range);
    } else {
        send_head(&mut stream, 404, "", 0);
    }
}
