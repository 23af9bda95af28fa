//! widelane's plugin for Intel NPUs. It writes layers and the lm head as static graphs, which OpenVINO compiles and runs.
//!
//! `entry` is the C boundary, `graphs` the arithmetic, and `layers` and `head` drive the graphs.

#[path = "../../../src/offload/abi.rs"]
mod abi;
mod attention;
#[path = "../../boundary.rs"]
mod boundary;
mod compiler;
mod device;
mod entry;
#[allow(dead_code)]
#[path = "../../../src/gguf/tensor_type.rs"]
mod gguf;
mod graphs;
mod head;
mod ir;
mod layers;
mod openvino;
mod quant;
mod spec;
mod tally;
mod weights;

/// An error is a message for the user, with its cause and remedy.
type Result<T, E = String> = std::result::Result<T, E>;
