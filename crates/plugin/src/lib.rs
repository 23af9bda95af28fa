//! widelane's plugin interface in Rust, and what else the host and plugins share.

pub mod abi;
pub mod boundary;
pub mod popularity;
pub mod sublayers;
