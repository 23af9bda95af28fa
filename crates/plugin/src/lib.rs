//! widelane's plugin interface in Rust, for the host and for plugins.

pub mod abi;
pub mod boundary;
pub mod sublayers;
