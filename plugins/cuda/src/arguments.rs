//! The structures of `plugins/cuda/kernels`, which documents their fields. Compiling a kernel checks the size of its argument.

use bytemuck::{Pod, Zeroable};

use crate::driver::Address;

pub const GROUP: usize = 256;
pub const GROUP_BYTES: usize = 336;
pub const KV_BLOCK: usize = 64;
pub const TILE_ROWS: usize = 16;
pub const DELTA_CHUNK: usize = 8;
pub const MOST_PIECES: usize = 64;
pub const MOST_USED: usize = 32;
pub const PICK_BYTES: usize = 16;
pub const BATCH_BYTES: usize = 16;

macro_rules! structures {
    ($($name:ident { $($($field:ident),+: $ty:ty;)* })*) => {
        $(#[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $($(pub $field: $ty,)+)* }

        impl Default for $name {
            fn default() -> Self {
                Self::zeroed()
            }
        })*
    };
}

structures! {
    Input { groups, floats: Address; width, rows: u32; }
    Part { pages, recurrent: Address; first_row, rows, position, padding: u32; }
    Norm { weights: Address; epsilon: f32; padding: u32; }
    Pack { panels: Address; tiles: [Address; MOST_PIECES]; panels_in_piece, depth: u32; }
    Stack { panels: Address; offset: u64; panels_in_expert, depth, first_block, padding: u32; }
    Fetch { stacks: [Stack; 3]; experts, room: Address; expert_bytes: u64; }
    Convert { pieces: [Address; MOST_PIECES]; stored: Address; to_stored, positions, heads, value_heads: u32; }
    Segment { tiles, out, scales, bias: Address; rows, ty, first_block, padding: u32; }
    Product {
        segments: [Segment; 4];
        input, hidden: Input;
        routes, experts: Address;
        picks_for_input, routes_are_new, out_stride, add, activation, padding: u32;
    }
    Normalize { rows, picks: Address; norm: Norm; out: Input; }
    Activate { gates, values: Address; out: Input; gate_stride, value_stride, activation, padding: u32; }
    Combine {
        picks, outputs, host_outputs, branch, branch_gates, residual: Address;
        picks_norm, branch_norm, output_norm, next_norm: Norm;
        next: Input;
        used, width: u32;
        output_scale, residual_scale: f32;
    }
    Rule { preferences: Address; sigmoid, normalised, groups, groups_used: u32; scale: f32; padding: u32; }
    Route {
        scores, scales: Address;
        rule: Rule;
        table, first: Address;
        expert_bytes: u64;
        picks, experts_of_picks, residual, host_rows, host_picks, room, fetched_experts: Address;
        fetched_misses, experts, used, width: u32;
    }
    Sort {
        picks, experts_of_picks, tokens_of_slots, batches, experts_of_batches: Address;
        experts, used, count, batch_slots, most_batches, padding: u32;
    }
    Attend {
        parts, rows, angles, query_bias, key_bias, value_bias, query_norm, key_norm, sinks, partials: Address;
        page_offset: u64;
        out: Input;
        heads, kv_heads, rotated, adjacent_pairs, gated, slots, stride, keys_at, values_at, window: u32;
        query_epsilon, key_epsilon, scale, value_epsilon: f32;
    }
    Recur {
        parts, rows, taps, decay_rates, decay_biases, norm, channels, controls, mixed: Address;
        state_offset: u64;
        out: Input;
        key_heads, value_heads, stride: u32;
        epsilon: f32;
    }
}
