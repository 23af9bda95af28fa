//! Small random inputs, on which the matrix kernels are checked and timed.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use crate::drivers::cpu::Scratch;
use crate::drivers::floats::Floats;
use crate::memory::activations::{Activations, Forms, SEGMENT_TOKENS};
use crate::memory::buffer::Buffer;
use widelane_base::gguf::TensorType;
use widelane_kernels::formats::{FloatField, MATRIX_TYPES, matrix_type, pack_panel, panel_bytes};
use widelane_kernels::layout::{BLOCK, GROUP, PANEL_ROWS};
use widelane_kernels::{Isa, MatmulFn, PanelJob, Phase, STREAMS, Signature, set_up_thread};

pub fn random_floats(seed: u64, len: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| random.next_u32() as i32 as f32 / (1 << 30) as f32).collect()
}

/// Rows in the file's format, with random codes and integer scales.
pub fn random_rows(ty: TensorType, seed: u64, rows: usize, depth: usize) -> Vec<u8> {
    let mut bytes = vec![0; rows * ty.bytes_for(depth)];
    ChaCha8Rng::seed_from_u64(seed).fill_bytes(&mut bytes);
    tame_floats(ty, &mut bytes);
    bytes
}

/// Gives every float field of the blocks an exponent near that of real weights, keeping its sign and mantissa.
pub fn tame_floats(ty: TensorType, blocks: &mut [u8]) {
    let floats = matrix_type(ty).expect("only matrix types are tried").floats;
    for block in blocks.chunks_exact_mut(ty.block_bytes()) {
        for &float in floats {
            match float {
                FloatField::F16(at) => block[at + 1] = block[at + 1] & 0x87 | 0x20,
                FloatField::BF16(at) => block[at + 1] = block[at + 1] & 0x81 | 0x3c,
                FloatField::Exponent(at) => block[at] = 120 + block[at] % 4,
            }
        }
    }
}

/// A depth that leaves a group short, if the type's blocks allow one: three blocks of activations, or a little more.
pub fn short_group(ty: TensorType) -> usize {
    (3 * BLOCK).next_multiple_of(ty.block_len()) % GROUP
}

pub fn quantized(floats: Floats, depth: usize, tokens: usize) -> Activations {
    let mut input = Activations::default();
    let filler = input.reset(depth, tokens, Forms { floats: true, codes: true }).filler(floats);
    for (token, row) in random_floats(2, tokens * depth).chunks_exact(depth).enumerate() {
        // SAFETY: no other thread has the filler.
        unsafe { filler.store(token, 0, row) };
    }
    input
}

/// One kernel's product of random panels and tokens, all in cache. For `benches/` and the start-up checks.
///
/// A matvec takes several panels, as it may in a model.
#[doc(hidden)]
pub struct KernelTrial {
    packed: Buffer<u8>,
    panels: usize,
    input: Activations,
    scratch: Scratch,
    kernel: MatmulFn,
}

impl KernelTrial {
    /// The types that have kernels.
    pub const TYPES: &[TensorType] = &MATRIX_TYPES;

    /// A product over `groups` times 256 values, and a short group more where the type allows one. `None` if this
    /// build or this host has no such kernel.
    pub fn new(ty: TensorType, isa: Isa, tokens: usize, groups: usize) -> Option<Self> {
        assert!((1..=SEGMENT_TOKENS).contains(&tokens) && groups > 0);
        let kernel = find_kernel(ty, Phase::of_batch(tokens), isa)?;
        let depth = groups * GROUP + short_group(ty);
        let panels = if tokens == 1 { STREAMS } else { 1 };
        let mut packed = Buffer::zeroed(panels * panel_bytes(ty, depth));
        for (seed, panel) in (1..).zip(packed.chunks_exact_mut(panel_bytes(ty, depth))) {
            pack_panel(ty, depth, &random_rows(ty, seed, PANEL_ROWS, depth), panel);
        }
        // Plain code quantises, so that a check of one kernel does not rest on another.
        let input = quantized(Floats::of(Isa::Scalar.kernels()?)?, depth, tokens);
        Some(Self { packed, panels, input, scratch: Scratch::default(), kernel })
    }

    /// The same product by another instruction set's kernel.
    pub(crate) fn switch_to(&mut self, kernel: MatmulFn) -> &mut Self {
        self.kernel = kernel;
        self
    }

    /// The work of one [`run`](Self::run).
    pub fn multiply_adds(&self) -> usize {
        self.panels * PANEL_ROWS * self.input.width() * self.input.tokens()
    }

    /// Returns the outputs' bits.
    pub fn run(&mut self) -> &[u32] {
        self.call();
        bytemuck::cast_slice(&self.scratch.tiles[0][..self.panels * self.input.tokens()])
    }

    pub(crate) fn call(&mut self) -> Signature {
        let job = self.input.job(self.packed.as_ptr(), self.input.segments()[0]);
        let job = PanelJob { panels: self.panels, panel_stride: self.packed.len() / self.panels, ..job };
        let out = &mut self.scratch.tiles[0][..job.panels * job.tokens];
        set_up_thread();
        // SAFETY: kernels come from `find_kernel`, for this type and phase, and `new` sized the panels and the input.
        unsafe { (self.kernel)(&job, out.as_mut_ptr(), &mut self.scratch.staging) }
    }
}

/// The table's kernel, if the host can run it.
pub fn find_kernel(ty: TensorType, phase: Phase, isa: Isa) -> Option<MatmulFn> {
    isa.kernels().filter(|set| set.missing_features().is_empty())?.matmul(ty, phase)
}
