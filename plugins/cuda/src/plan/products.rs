//! Plans norms and matrix products.

use super::{FEW_ROWS, Planner, Step};
use crate::arguments::{Activate, Combine, GROUP, GROUP_BYTES, Input, Norm, Normalize, Product, Segment, TILE_ROWS};
use crate::driver::Address;
use crate::kernel::{Kernel, Launch, MATVEC_THREADS, matvec_shared_bytes};
use crate::matrix::{Matrix, Type};
use crate::sublayer::Ffn;

/// A float matrix with no more rows than this, such as a router, has too few panels to occupy the device as a GEMM.
const FEW_FLOAT_ROWS: usize = 512;

/// Says which expert each row of a product goes through. `experts` lists the number of each pick's or each batch's.
#[derive(Clone, Copy)]
pub enum Routes {
    /// For few tokens: a pick for each row of the output, of which `for_input` read each row of the input.
    Picks { picks: Address, experts: Address, for_input: usize, are_new: bool },
    /// Up to `count` batches, each of at most 32 slots for each of `token_warps`.
    Batches { batches: Address, experts: Address, count: usize, token_warps: usize },
}

impl Routes {
    /// The routes of a later product, which has a row of input for each row of output.
    pub fn onward(self) -> Self {
        match self {
            Self::Picks { picks, experts, .. } => Self::Picks { picks, experts, for_input: 1, are_new: false },
            batches => batches,
        }
    }
}

fn output_rows(input: Input, routes: Option<Routes>) -> usize {
    input.rows as usize * if let Some(Routes::Picks { for_input, .. }) = routes { for_input } else { 1 }
}

impl Planner<'_> {
    /// For a kernel in which a thread has four values of a row at a time.
    pub(super) fn row_threads(&self) -> usize {
        (self.limits.width / 4).next_multiple_of(32).min(if self.shape.rows > FEW_ROWS { 256 } else { 1024 })
    }

    /// Room for the forms of input that `readers` need.
    pub(super) fn input_of(&mut self, readers: &[Matrix], rows: usize) -> Input {
        let width = readers[0].depth;
        let mut form = |float: bool, row_bytes: usize| {
            if readers.iter().any(|reader| reader.ty.is_float() == float) {
                self.scratch::<u8>(rows * row_bytes)
            } else {
                0
            }
        };
        let groups = form(false, width.div_ceil(GROUP) * GROUP_BYTES);
        Input { groups, floats: form(true, width * size_of::<f32>()), width: width as u32, rows: rows as u32 }
    }

    /// Makes an input from the residual: from all its rows, or from those that are listed at `picks`.
    pub(super) fn normalize(&mut self, norm: Norm, readers: &[Matrix], rows: usize, picks: Address) -> Input {
        if let Some(out) = (picks == 0).then(|| self.append_to_sum(norm, readers)).flatten() {
            return out;
        }
        self.normalize_from(self.residual(), norm, readers, rows, picks)
    }

    /// The same from any rows that are no wider than the residual's.
    pub(super) fn normalize_from(
        &mut self,
        source: Address,
        norm: Norm,
        readers: &[Matrix],
        rows: usize,
        picks: Address,
    ) -> Input {
        let out = self.input_of(readers, rows);
        let job = Normalize { rows: source, picks, norm, out };
        let launch = Launch::new(Kernel::Normalize, [rows, 1, 1], self.row_threads(), &job);
        self.push(launch.sharing(self.limits.width * size_of::<f32>()));
        out
    }

    /// Has the last launch make the input too, if it is one that ends a sublayer for few rows.
    fn append_to_sum(&mut self, norm: Norm, readers: &[Matrix]) -> Option<Input> {
        let Some(Step::Launches(launches)) = self.steps.last() else { return None };
        let last = launches.last().filter(|last| last.kernel == Kernel::Combine && self.shape.rows <= FEW_ROWS)?;
        let sum = Some(bytemuck::pod_read_unaligned::<Combine>(&last.argument)).filter(|sum| sum.next.rows == 0)?;
        let used = std::mem::take(&mut self.used);
        let next = self.input_of(readers, self.shape.rows);
        self.used = used;
        let Some(Step::Launches(launches)) = self.steps.last_mut() else { return None };
        launches.last_mut()?.argument = bytemuck::bytes_of(&Combine { next_norm: norm, next, ..sum }).to_vec();
        Some(next)
    }

    /// The job for matrices side by side, in thread blocks of `block_rows`; and the number of those.
    fn product(
        &self,
        matrices: &[Matrix],
        input: Input,
        mut out: Address,
        routes: Option<Routes>,
        block_rows: usize,
    ) -> (Product, usize) {
        let (mut segments, mut blocks) = ([Segment { first_block: i32::MAX as u32, ..Segment::default() }; 4], 0);
        for (segment, matrix) in segments.iter_mut().zip(matrices) {
            let (tiles, ty) =
                (matrix.tiles + if routes.is_some() { 0 } else { self.matrices_at }, matrix.ty.in_file().id());
            let Matrix { scales, bias, .. } = *matrix;
            *segment = Segment {
                tiles,
                out,
                scales,
                bias,
                rows: matrix.rows as u32,
                ty,
                first_block: blocks as u32,
                padding: 0,
            };
            (out, blocks) = (out + (matrix.rows * size_of::<f32>()) as u64, blocks + matrix.rows.div_ceil(block_rows));
        }
        let mut job = Product { segments, input, ..Product::default() };
        match routes {
            Some(Routes::Picks { picks, experts, for_input, are_new }) => {
                (job.routes, job.experts) = (picks, experts);
                (job.picks_for_input, job.routes_are_new) = (for_input as u32, are_new.into());
            }
            Some(Routes::Batches { batches, experts, .. }) => {
                (job.routes, job.experts, job.routes_are_new) = (batches, experts, 1)
            }
            None => {}
        }
        (job, blocks)
    }

    /// Writes each matrix's outputs side by side in scratch memory, and returns where, and the length of a row there.
    pub(super) fn multiply(&mut self, matrices: &[Matrix], input: Input, routes: Option<Routes>) -> (Address, usize) {
        let length: usize = matrices.iter().map(|matrix| matrix.rows).sum();
        // Kernels read four values at a time from rows that hold several products.
        let stride = if matrices.len() > 1 { length.next_multiple_of(4) } else { length };
        let out = self.scratch::<f32>(output_rows(input, routes) * stride);
        self.multiply_into(matrices, input, (out, stride), false, routes);
        (out, stride)
    }

    /// Writes, or adds, each matrix's outputs side by side in rows of `stride`.
    pub(super) fn multiply_into(
        &mut self,
        matrices: &[Matrix],
        input: Input,
        (out, stride): (Address, usize),
        add: bool,
        routes: Option<Routes>,
    ) {
        let (tokens, depth) = (output_rows(input, routes), input.width as usize);
        let mut types: Vec<Type> = matrices.iter().map(|matrix| matrix.ty).collect();
        types.sort();
        types.dedup();
        let in_blocks_of = |block_rows: usize| {
            let (job, blocks) = self.product(matrices, input, out, routes, block_rows);
            (Product { out_stride: stride as u32, add: add.into(), ..job }, blocks)
        };
        let is_small = matches!(matrices, [only] if only.ty.is_float() && only.rows <= FEW_FLOAT_ROWS);
        let gemm = match routes {
            Some(Routes::Batches { count, token_warps, .. }) => Some((count, token_warps)),
            Some(Routes::Picks { .. }) => None,
            None if tokens <= FEW_ROWS || is_small => None,
            None if tokens <= 32 => Some((1, 1)),
            None => Some((tokens.div_ceil(64), 2)),
        };
        let launch = if let Some((columns, token_warps)) = gemm {
            let tile_bytes = types.iter().filter(|ty| !ty.is_float()).map(|ty| ty.tile_bytes()).max();
            let shared = |row_warps: usize| {
                tile_bytes.map_or(0, |tile| 2 * (32 * token_warps * GROUP_BYTES + 2 * row_warps * tile))
            };
            // Taller blocks read the input less often, but must fit, and be enough to occupy most of the device.
            let suits = |&row_warps: &usize| {
                let blocks = columns * in_blocks_of(32 * row_warps).1;
                shared(row_warps) <= self.limits.shared_bytes && 4 * blocks >= 3 * self.limits.processors
            };
            let row_warps = [4, 2].into_iter().find(suits).unwrap_or(1);
            let (job, blocks) = in_blocks_of(32 * row_warps);
            let launch = Launch::new(Kernel::Gemm(types), [columns, blocks, 1], 32, &job);
            Launch { block: [32, row_warps, token_warps], ..launch.sharing(shared(row_warps)) }
        } else {
            let (job, blocks) = in_blocks_of(TILE_ROWS);
            Launch::new(Kernel::Matvec(types), [tokens, blocks, 1], matvec_threads(depth, 1), &job)
                .sharing(matvec_shared_bytes(depth, 1))
        };
        self.push(Launch { matrices: matrices.iter().map(|matrix| matrix.id).collect(), ..launch });
    }

    /// The first half of an FFN, which makes the input of its last matrix.
    pub(super) fn expand(&mut self, ffn: &Ffn, input: Input, routes: Option<Routes>) -> Input {
        let rows = output_rows(input, routes);
        let hidden = self.input_of(&[ffn.down], rows);
        if let [gate, up] = ffn.inputs[..]
            && self.shape.rows <= FEW_ROWS
            && gate.ty == up.ty
        {
            let job =
                Product { hidden, activation: ffn.activation, ..self.product(&ffn.inputs, input, 0, routes, 32).0 };
            let launch = Launch::new(
                Kernel::GatedMatvec(gate.ty),
                [rows, gate.rows / 32, 1],
                matvec_threads(gate.depth, 4),
                &job,
            );
            self.push(Launch { matrices: vec![gate.id, up.id], ..launch.sharing(matvec_shared_bytes(gate.depth, 4)) });
        } else {
            let (gates, stride) = self.multiply(&ffn.inputs, input, routes);
            let values = ffn.inputs.get(1).map_or(0, |up| gates + (up.rows * size_of::<f32>()) as u64);
            self.activate((gates, stride), (values, stride), ffn.activation, hidden);
        }
        hidden
    }

    /// Fills `out` with each value times its gate's activation, or with no values that alone. Both come with the length
    /// of their rows.
    pub(super) fn activate(&mut self, gates: (Address, usize), values: (Address, usize), activation: u32, out: Input) {
        let (gate_stride, value_stride) = (gates.1 as u32, values.1 as u32);
        let job = Activate { gates: gates.0, values: values.0, out, gate_stride, value_stride, activation, padding: 0 };
        self.push(Launch::new(
            Kernel::Activate,
            [out.rows as usize, (out.width as usize).div_ceil(4 * 256), 1],
            256,
            &job,
        ));
    }
}

/// 16 threads for each group of each tile, in as few equal rounds as a thread block allows.
fn matvec_threads(depth: usize, tiles: usize) -> usize {
    let all = tiles * depth.div_ceil(GROUP) * TILE_ROWS;
    all.div_ceil(all.div_ceil(MATVEC_THREADS)).next_multiple_of(32)
}
