//! `csrc/widelane_sublayers.h`, version 2 of the interface, in Rust. The header documents each item.

use std::ffi::c_void;

use crate::abi::{self, Device, Head, Matrix, Norm, State, Status, Text, Usage};

pub const ABI_VERSION_2: u32 = 2;
pub const NO_DRIVER: Status = 5;
pub const PANEL_LAYOUT: u32 = 2;
pub const OWN_CACHE: u32 = u32::MAX;
pub const NOT_ON_HOST: u32 = u32::MAX;

pub const CLAMPED: u32 = 2;
pub const SQUARED_RELU: u32 = 3;

pub const BODY_ATTENTION: u32 = 0;
pub const BODY_DELTA: u32 = 1;
pub const BODY_FFN: u32 = 2;
pub const BODY_EXPERTS: u32 = 3;
pub const BODY_LAYER_INPUT: u32 = 4;
pub const BODY_EXTENDED: u32 = 5;

pub const RESIDENT: u32 = 0;
pub const SHARED: u32 = 1;
pub const VISITOR: u32 = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Options {
    pub common: abi::Options,
    pub memory_limit: u64,
    pub panel_layout: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DeviceInfo {
    pub common: abi::DeviceInfo,
    pub link_bytes_per_second: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attention {
    pub common: abi::Attention,
    pub cache_of: u32,
    pub value_epsilon: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Experts {
    pub router: Matrix,
    pub routed: Ffn,
    pub gate_stride: u64,
    pub up_stride: u64,
    pub down_stride: u64,
    pub scales: *const f32,
    pub shared: *const Ffn,
    pub shared_gate: *const Matrix,
    pub router_norm: Norm,
    pub routed_input_norm: Norm,
    pub routed_output_norm: Norm,
    pub shared_output_norm: Norm,
    pub count: u32,
    pub used: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LayerInput {
    pub gate: Matrix,
    pub projection: Matrix,
    pub first: u32,
    pub row_length: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Finish {
    pub scales: *const f32,
    pub bias: *const f32,
    pub matrix_id: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Routing {
    pub preferences: *const f32,
    pub sigmoid: u32,
    pub normalised: u32,
    pub groups: u32,
    pub groups_used: u32,
    pub scale: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Extended {
    pub body: *const c_void,
    pub finishes: *const Finish,
    pub sinks: *const f32,
    pub routing: *const Routing,
    pub narrowing: *const Matrix,
    pub kind: u32,
    pub finish_count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sublayer {
    pub body: *const c_void,
    pub kind: u32,
    pub index: u32,
    pub norm: Norm,
    pub output_norm: Norm,
    pub output_scale: f32,
    pub residual_scale: f32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Cost {
    pub common: abi::Cost,
    pub expert_bytes: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lodging {
    pub panels: *const *const c_void,
    pub kept: *const c_void,
    pub kept_bytes: u64,
    pub first_id: u32,
    pub place: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pieces {
    pub starts: *const *mut u8,
    pub first: u32,
    pub count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Host {
    pub context: *mut c_void,
    pub run_experts: unsafe extern "C" fn(*mut c_void, u32, *const f32, u32, *const u32, *mut f32) -> Status,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pass {
    pub common: abi::Pass,
    pub layer_inputs: *const f32,
    pub visits: *const Pieces,
    pub host: Host,
    pub first: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Traffic {
    pub held_picks: u64,
    pub streamed_picks: u64,
    pub host_picks: u64,
    pub bytes_streamed: u64,
    pub held_experts: u64,
    pub experts: u64,
    pub peak_bytes: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Plugin {
    pub size: u32,
    pub abi_version: u32,
    pub exact: u32,
    pub open: unsafe extern "C" fn(*const Options, *mut *mut Device, *mut DeviceInfo, *mut Text) -> Status,
    pub close: unsafe extern "C" fn(*mut Device),
    pub check_sublayer: unsafe extern "C" fn(*mut Device, *const Sublayer, *mut Cost, *mut Text) -> Status,
    pub check_head: unsafe extern "C" fn(*mut Device, *const Head, *mut abi::Cost, *mut Text) -> Status,
    pub load_sublayer: unsafe extern "C" fn(*mut Device, *const Sublayer, *const Lodging, *mut Text) -> Status,
    pub load_head: unsafe extern "C" fn(*mut Device, *const Head, *const c_void, *mut Text) -> Status,
    pub unload_head: unsafe extern "C" fn(*mut Device),
    pub finish_load: unsafe extern "C" fn(*mut Device, u32, *const Host, *mut Text) -> Status,
    pub new_state: unsafe extern "C" fn(*mut Device, *const State, *mut *mut State, *mut Text) -> Status,
    pub free_state: unsafe extern "C" fn(*mut Device, *mut State),
    pub export_state: unsafe extern "C" fn(*mut Device, *const State, u32, u32, *const Pieces, *mut Text) -> Status,
    pub import_state: unsafe extern "C" fn(*mut Device, *mut State, u32, u32, *const Pieces, *mut Text) -> Status,
    pub forward: unsafe extern "C" fn(*mut Device, *const Pass, *mut Text) -> Status,
    pub take_usage: unsafe extern "C" fn(*mut Device, u32, u32, *mut Usage),
    pub weight_bytes_sent: unsafe extern "C" fn(*mut Device) -> u64,
    pub traffic: unsafe extern "C" fn(*mut Device, *mut Traffic),
}
