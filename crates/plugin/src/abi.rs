//! `csrc/widelane_plugin.h` in Rust. The header documents each item; `wl_device_info` is `DeviceInfo` here.

use std::ffi::{c_char, c_void};

pub const ABI_VERSION: u32 = 1;
pub const ENTRY_SYMBOL: &str = "widelane_plugin";
pub type Entry = unsafe extern "C" fn() -> *const Plugin;

pub type Status = i32;
pub const OK: Status = 0;
pub const DECLINED: Status = 1;
pub const NO_MEMORY: Status = 2;
pub const UNAVAILABLE: Status = 3;
pub const FAILED: Status = 4;

pub const KV_F16: u32 = 0;
pub const KV_Q8: u32 = 1;
pub const PAIR_ADJACENT: u32 = 0;
pub const PAIR_HALVES: u32 = 1;
pub const SILU: u32 = 0;
pub const GELU: u32 = 1;
pub const NO_RUN: u32 = u32::MAX;
pub const PREFILL: u32 = 0;
pub const DECODE: u32 = 1;

/// What a `wl_device *` and a `wl_state *` point at is the plugin's own affair.
pub type Device = c_void;
pub type State = c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text {
    pub bytes: [u8; 512],
}

impl Default for Text {
    fn default() -> Self {
        Self { bytes: [0; 512] }
    }
}

impl From<&str> for Text {
    /// Keeps as many whole characters as fit.
    fn from(text: &str) -> Self {
        let mut out = Self::default();
        let len = text.floor_char_boundary(out.bytes.len() - 1);
        out.bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
        out
    }
}

impl std::fmt::Display for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.bytes.split(|&byte| byte == 0).next().unwrap_or_default()))
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Options {
    pub device: *const c_char,
    pub cache_dir: *const c_char,
    pub width: u32,
    pub batch: u32,
    pub kv_type: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DeviceInfo {
    pub name: Text,
    pub description: Text,
    pub free_bytes: u64,
    pub exact: u32,
    pub longest_context: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Matrix {
    pub name: *const c_char,
    pub data: *const c_void,
    pub bytes: u64,
    pub id: u32,
    pub r#type: u32,
    pub rows: u32,
    pub depth: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Norm {
    pub weights: *const f32,
    pub epsilon: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attention {
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub output: Matrix,
    pub query_bias: *const f32,
    pub key_bias: *const f32,
    pub value_bias: *const f32,
    pub query_norm: Norm,
    pub key_norm: Norm,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
    pub window: u32,
    pub rope: u32,
    pub rotated: u32,
    pub pairing: u32,
    pub gated: u32,
    pub scale: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Delta {
    pub qkv: Matrix,
    pub gate: Matrix,
    pub alpha: Matrix,
    pub beta: Matrix,
    pub output: Matrix,
    pub convolution: *const f32,
    pub decay_rates: *const f32,
    pub decay_biases: *const f32,
    pub norm: Norm,
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_size: u32,
    pub taps: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Layer {
    pub attention: *const Attention,
    pub delta: *const Delta,
    pub mixer_norm: Norm,
    pub ffn_norm: Norm,
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub index: u32,
    pub activation: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Head {
    pub norm: Norm,
    pub matrix: Matrix,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Cost {
    pub fixed_bytes: u64,
    pub token_bytes: u64,
    pub working_bytes: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Part {
    pub state: *mut State,
    pub position: u32,
    pub rows: u32,
    pub wanted: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pass {
    pub parts: *const Part,
    pub residual: *mut f32,
    pub angles: *const *const f32,
    pub logits: *mut f32,
    pub part_count: u32,
    pub rows: u32,
    pub run: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Usage {
    pub kernel: Text,
    pub note: Text,
    pub calls: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Plugin {
    pub size: u32,
    pub abi_version: u32,
    pub exact: u32,
    pub open: unsafe extern "C" fn(*const Options, *mut *mut Device, *mut DeviceInfo, *mut Text) -> Status,
    pub close: unsafe extern "C" fn(*mut Device),
    pub check_layer: unsafe extern "C" fn(*mut Device, *const Layer, *mut Cost, *mut Text) -> Status,
    pub check_head: unsafe extern "C" fn(*mut Device, *const Head, *mut Cost, *mut Text) -> Status,
    pub load_layers: unsafe extern "C" fn(*mut Device, *const Layer, u32, u32, *mut Text) -> Status,
    pub load_head: unsafe extern "C" fn(*mut Device, *const Head, *mut Text) -> Status,
    pub unload_head: unsafe extern "C" fn(*mut Device),
    pub new_state: unsafe extern "C" fn(*mut Device, *const State, *mut *mut State, *mut Text) -> Status,
    pub free_state: unsafe extern "C" fn(*mut Device, *mut State),
    pub forward: unsafe extern "C" fn(*mut Device, *const Pass, *mut Text) -> Status,
    pub take_usage: unsafe extern "C" fn(*mut Device, u32, u32, *mut Usage),
    pub weight_bytes_sent: unsafe extern "C" fn(*mut Device) -> u64,
}
