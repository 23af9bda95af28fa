//! A real server under load and misuse, on loopback. `tools/soak.py` mixes the same kinds over many requests.
#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod connections;
mod harness;
mod isolation;
mod lifecycle;
mod memory;
mod origins;
