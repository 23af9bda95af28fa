//! Weight matrices: packing them, and sharing their panels among threads.

pub mod deal;
pub mod matrix;
mod packing;
pub mod store;
