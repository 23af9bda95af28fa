//! widelane's plugin for Intel NPUs. It writes layers and the lm head as static graphs, which OpenVINO compiles and runs.
//!
//! `entry` is the C boundary, `graphs` the arithmetic, and `layers` and `head` drive the graphs.

mod attention;
mod compiler;
mod device;
mod entry;
mod graphs;
mod head;
mod ir;
mod layers;
mod openvino;
mod spec;
mod tally;
mod weights;

use widelane_plugin::{abi, boundary};
use widelane_quant as quant;

/// An error is a message for the user, with its cause and remedy.
type Result<T, E = String> = std::result::Result<T, E>;
