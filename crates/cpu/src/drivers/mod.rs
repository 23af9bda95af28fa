//! Safe, parallel calls to the kernels. Each file adds its methods to [`Cpu`](cpu::Cpu).

pub mod attention;
pub mod cpu;
pub mod floats;
pub mod matmul;
pub mod recurrence;
pub mod selection;
