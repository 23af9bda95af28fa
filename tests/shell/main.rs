//! The program as it is used from a shell: the hub, the cache, `run`, `chat`, and the verdicts.

mod chat;
#[path = "../common/mod.rs"]
mod common;
mod hub;
#[path = "../../src/import/hub/tests/mock.rs"]
mod mock;
mod models;
mod proxy;
mod run;
mod user;
mod verdicts;
