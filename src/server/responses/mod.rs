//! OpenAI's Responses dialect.

mod input;
mod items;
mod reply;
mod request;
mod store;
mod tools;

pub use self::request::parse;
pub use self::store::Store;
