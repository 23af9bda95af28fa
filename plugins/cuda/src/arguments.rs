//! The structures of `plugins/cuda/kernels`, which documents their fields. Compiling a kernel checks the size of its argument.

use bytemuck::{Pod, Zeroable};

use crate::driver::Address;

pub const GROUP: usize = 256;
pub const GROUP_BYTES: usize = 336;
pub const KV_BLOCK: usize = 64;
pub const TILE_ROWS: usize = 16;
pub const DELTA_CHUNK: usize = 8;

macro_rules! structures {
    ($($name:ident { $($($field:ident),+: $ty:ty;)* })*) => {
        $(#[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $($(pub $field: $ty,)+)* })*
    };
}

structures! {
    Input { groups, floats: Address; width, rows: u32; }
    Part { pages, recurrent: Address; first_row, rows, position, padding: u32; }
    Pack { rows, tiles: Address; count, depth: u32; }
    Segment { tiles, out: Address; rows, ty, first_block, padding: u32; }
    Product { segments: [Segment; 4]; input, hidden: Input; out_stride, add: u32; }
    Normalize { rows, picks, weights: Address; out: Input; epsilon: f32; padding: u32; }
    Activate { rows: Address; out: Input; }
    Attend {
        parts, rows, angles, query_bias, key_bias, value_bias, query_norm, key_norm, partials: Address;
        page_offset: u64;
        out: Input;
        heads, kv_heads, rotated, adjacent_pairs, gated, slots: u32;
        query_epsilon, key_epsilon, scale: f32;
        padding: u32;
    }
    Recur {
        parts, rows, taps, decay_rates, decay_biases, norm, channels, controls, mixed: Address;
        state_offset: u64;
        out: Input;
        key_heads, value_heads, stride: u32;
        epsilon: f32;
    }
}
