//! The loops that all instruction sets share.
//!
//! # How tiles are sized
//!
//! A register tile is `R` registers of rows by `T` tokens. Each step of depth loads `R` registers of weights and `T` of
//! activations for `R * T` multiplies, so a larger tile loads less for each. Its sums are also independent chains, and
//! it takes the multipliers' number times their latency, eight to twelve, to keep them busy. Against that, the sums and
//! their operands must all fit in registers: one spill in the inner loop costs more than a token more gains. So each
//! set takes the largest tile that fits, and gives its count where it names the tile. Smaller tiles take what is left
//! of a batch. Each shape is compiled for each type, so there are few of them.

pub mod ahead;
pub mod attention;
pub mod convolution;
pub mod dot;
pub mod elementwise;
pub mod float_matmul;
pub mod indexer;
pub mod integer_matmul;
pub mod lanes;
pub mod math;
pub mod matrix_unit;
mod packed_tile;
pub mod recurrence;
pub mod staged_tile;
pub mod tile;
