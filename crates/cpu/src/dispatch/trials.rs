//! Small random inputs, on which kernels are checked and timed.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use crate::drivers::cpu::Scratch;
use crate::drivers::floats::Floats;
use crate::memory::activations::{Activations, Forms, SEGMENT_TOKENS};
use crate::memory::buffer::Buffer;
use widelane_base::gguf::TensorType;
use widelane_kernels::Isa;
use widelane_kernels::attention::{BlockJob, Partials};
use widelane_kernels::delta::{ConvolutionJob, RuleJob, STRIP};
use widelane_kernels::layout::{
    GROUP, HeadLayout, KvType, MATRIX_TYPES, PANEL_ROWS, panel_bytes, row_bytes, stored_type, word_bytes,
};
use widelane_kernels::pack_panel;
use widelane_kernels::{Activation, MatmulFn, Pairing, PanelJob, Phase, STREAMS, Signature, TABLE};

pub fn random_floats(seed: u64, len: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| random.next_u32() as i32 as f32 / (1 << 30) as f32).collect()
}

/// Rows in the file's format, with random codes and integer scales.
pub fn random_rows(ty: TensorType, seed: u64, rows: usize, depth: usize) -> Vec<u8> {
    let mut bytes = vec![0; rows * row_bytes(ty, depth)];
    ChaCha8Rng::seed_from_u64(seed).fill_bytes(&mut bytes);
    tame_floats(ty, &mut bytes);
    bytes
}

/// Gives every float field of the blocks an exponent near that of real weights, keeping its sign and mantissa.
pub fn tame_floats(ty: TensorType, blocks: &mut [u8]) {
    let words = if stored_type(ty) == TensorType::IQ4_XS { 2..ty.block_bytes() } else { word_bytes(ty) };
    for block in blocks.chunks_exact_mut(ty.block_bytes()) {
        match ty {
            TensorType::MXFP4 => block[0] = 120 + block[0] % 4,
            TensorType::F32 | TensorType::BF16 => block[block.len() - 1] = block[block.len() - 1] & 0x81 | 0x3c,
            _ => (0..words.start).chain(words.end..block.len()).skip(1).step_by(2).for_each(|high| {
                block[high] = block[high] & 0x87 | 0x20;
            }),
        }
    }
}

fn quantized(floats: Floats, depth: usize, tokens: usize) -> Activations {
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
        let depth = groups * GROUP + if ty.block_len() < GROUP { 96 } else { 0 };
        let panels = if tokens == 1 { STREAMS } else { 1 };
        let mut packed = Buffer::zeroed(panels * panel_bytes(ty, depth));
        for (seed, panel) in (1..).zip(packed.chunks_exact_mut(panel_bytes(ty, depth))) {
            pack_panel(ty, depth, &random_rows(ty, seed, PANEL_ROWS, depth), panel);
        }
        // Plain code quantises, so that a check of one kernel does not rest on another.
        let input = quantized(Floats::of(TABLE[0])?, depth, tokens);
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
        // SAFETY: kernels come from `find_kernel`, for this type and phase, and `new` sized the panels and the input.
        unsafe { (self.kernel)(&job, out.as_mut_ptr(), &mut self.scratch.staging) }
    }
}

/// The table's kernel, if the host can run it.
pub fn find_kernel(ty: TensorType, phase: Phase, isa: Isa) -> Option<MatmulFn> {
    let set = TABLE.iter().find(|set| set.isa == isa && isa.missing_features().is_empty())?;
    set.matmuls.iter().copied().flatten().find(|row| row.ty == ty && row.phase == phase).map(|row| row.run)
}

/// The bits that every float loop gives on fixed inputs.
pub fn loop_results(floats: Floats) -> Vec<u32> {
    const SIZE: usize = 48;
    const ROWS: usize = 9;
    let noise = random_floats(3, 2 * ROWS * 64);
    let mut row = noise[..SIZE].to_vec();
    floats.rms_norm(&mut row, Some(&noise[1..=SIZE]), 1e-5);
    for activation in [Activation::Silu, Activation::Gelu, Activation::Sigmoid] {
        floats.gate(activation, &mut row, &noise[2..2 + SIZE]);
        floats.add_scaled(&mut row, &noise[3..3 + SIZE], 0.7);
    }
    for pairing in [Pairing::Adjacent, Pairing::Halves] {
        floats.rotate(pairing, &mut row, &noise[4..4 + SIZE]);
    }
    floats.finish_logits(&mut row[3..], Some(3.0));
    let mut results = row;

    let loops = floats.entries();
    for ty in [KvType::F16, KvType::Q8] {
        let layout = HeadLayout { ty, size: SIZE };
        let mut block = Buffer::zeroed(layout.bytes());
        let (elements, scales) = block.split_at_mut(layout.scales_offset());
        elements.copy_from_slice(&random_rows(TensorType::F16, 4, 1, elements.len() / 2));
        scales.copy_from_slice(&random_rows(TensorType::F32, 5, 1, scales.len() / 4));
        let visible: [_; ROWS] = std::array::from_fn(|row| row as u8..56 + row as u8);
        let queries = &noise[..ROWS * SIZE];
        let job =
            BlockJob { layout, block: &block, next_blocks: [block.as_ptr(); STREAMS], queries, visible: &visible };
        let [mut total, mut part] = [0, 1].map(|_| noise[..ROWS * 66].to_vec());
        fn split(buffer: &mut [f32]) -> Partials<'_> {
            let (peaks, rest) = buffer.split_at_mut(ROWS);
            let (totals, values) = rest.split_at_mut(ROWS);
            Partials { peaks, totals, values }
        }
        // SAFETY: `Floats` holds only loops that this host can run.
        unsafe {
            (loops.attend_block)(&job, &mut bytemuck::zeroed_box(), split(&mut part));
            (loops.merge_block)(split(&mut total), split(&mut part), layout.padded_size());
        }
        results.extend(total);
    }

    let (mut channels, mut state, mut out) =
        (noise[..3 * SIZE].to_vec(), noise[..SIZE * STRIP].to_vec(), [0.0; 2 * STRIP]);
    let (values, taps) = (channels.as_mut_ptr(), &noise[7..7 + 4 * SIZE]);
    let convolution = ConvolutionJob { values, stride: SIZE, tokens: 3, size: SIZE, taps, unit_length: Some(1e-6) };
    let [queries, keys, values, decays, strengths] = [0, 100, 200, 300, 400].map(|start| noise[start..].as_ptr());
    let (input_stride, out_stride) = (SIZE, STRIP);
    let rule = RuleJob {
        queries,
        keys,
        values,
        input_stride,
        decays,
        strengths,
        gate_stride: 1,
        out: out.as_mut_ptr(),
        out_stride,
        tokens: 2,
        size: SIZE,
    };
    // SAFETY: as above, and the jobs' rows lie within `channels`, `noise` and `out`.
    unsafe {
        (loops.convolve)(&convolution, &mut state[..3 * SIZE]);
        (loops.delta_rule)(&rule, &mut state);
    }
    results.extend(channels.into_iter().chain(state).chain(out));

    let input = quantized(floats, GROUP, 1);
    let codes = bytemuck::cast_slice::<_, u32>(input.groups());
    results.into_iter().map(f32::to_bits).chain(codes.iter().copied()).collect()
}
