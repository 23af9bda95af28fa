//! A weight matrix: where its rows are in the file, its packed panels, and its kernels.

use std::ops::Range;
use std::sync::Arc;

use crate::dispatch::Dispatch;
use crate::drivers::cpu::{Cpu, Scratch, Tally};
use crate::memory::activations::{Activations, Forms, Segment};
use crate::memory::buffer::{Arena, SharedPtr};
use crate::threads::STREAMED_TOKENS;
use crate::weights::deal::{Deal, Panels};
use widelane_base::Result;
use widelane_base::gguf::Tensor;
use widelane_kernels::formats::{is_float, pack_panel, panel_bytes};
use widelane_kernels::layout::{BLOCK, CACHE_LINE, PANEL_ROWS};
use widelane_kernels::{MatmulFn, PanelJob, Phase, Prefetching, STREAMS, Signature};

/// The file's pages are released after about this much is packed, which bounds what is held twice.
const RELEASE_BYTES: usize = 4 << 20;

/// Which rows of each expert of a tensor make the matrix. A fused tensor holds several matrices.
pub type RowRange = Range<usize>;

/// Where a matrix's panels are. They stay there for as long as this or a clone of it lives.
#[derive(Clone)]
pub struct Packed {
    arena: Arc<Arena>,
    offset: usize,
}

impl Packed {
    pub fn start(&self) -> *const u8 {
        self.arena.start().wrapping_add(self.offset)
    }

    /// The start and the length of the whole pages that hold all the matrices that were packed together.
    pub fn pages(&self) -> (*const u8, usize) {
        (self.arena.start(), self.arena.len().next_multiple_of(Arena::LEAST_PAGE))
    }
}

pub struct Matrix {
    tensor: Tensor,
    rows: RowRange,
    /// With none, each panel is packed from the file at each use.
    packed: Option<Packed>,
    kernels: [MatmulFn; 2],
    /// For each phase, whether its kernel gains from reading several panels at once.
    several_streams: [bool; 2],
    calls: [Tally; 2],
}

impl Matrix {
    /// `tensor` is depth × rows × experts, of one of [`MATRIX_TYPES`](crate::MATRIX_TYPES).
    pub fn new(tensor: Tensor, rows: RowRange, dispatch: &mut Dispatch) -> Self {
        let kernels = Phase::ALL.map(|phase| dispatch.matmul(tensor.ty(), phase));
        let several_streams = Phase::ALL.map(|phase| {
            let set = dispatch.choice(tensor.ty(), phase).isa.kernels();
            set.is_some_and(|set| set.prefetching == Prefetching::FourStreams)
        });
        let matrix = Self { tensor, rows, packed: None, kernels, several_streams, calls: Default::default() };
        assert!(matrix.depth().is_multiple_of(BLOCK) && !matrix.rows.is_empty() && matrix.rows.end <= matrix.dim(1));
        matrix
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    fn dim(&self, index: usize) -> usize {
        self.tensor.dims().get(index).copied().unwrap_or(1)
    }

    pub fn depth(&self) -> usize {
        self.dim(0)
    }

    /// The rows of one expert.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn experts(&self) -> usize {
        self.dim(2)
    }

    pub(crate) fn panels(&self) -> usize {
        self.rows().div_ceil(PANEL_ROWS)
    }

    /// How the panels are dealt for `input`, in a loop where each thread has `share` panels.
    pub(crate) fn deal(&self, input: &Activations, share: usize) -> Deal {
        let streams = |segment: &Segment| {
            segment.tokens <= STREAMED_TOKENS && self.several_streams[Phase::of_batch(segment.tokens) as usize]
        };
        Deal::new(self.panels(), if input.segments().iter().all(streams) { share } else { 0 })
    }

    pub(crate) fn panel_bytes(&self) -> usize {
        panel_bytes(self.tensor.ty(), self.depth())
    }

    /// The memory that packing takes.
    pub fn packed_bytes(&self) -> usize {
        (self.experts() * self.panels() * self.panel_bytes()).next_multiple_of(CACHE_LINE)
    }

    /// The matrix's size in the file.
    pub fn file_bytes(&self) -> usize {
        self.experts() * self.file_range(0, 0..self.rows()).len()
    }

    /// Where some of an expert's rows are within the tensor's bytes.
    pub fn file_range(&self, expert: usize, rows: Range<usize>) -> Range<usize> {
        let stride = self.tensor.ty().bytes_for(self.depth());
        let first = expert * self.dim(1) + self.rows.start;
        (first + rows.start) * stride..(first + rows.end.min(self.rows())) * stride
    }

    /// The forms of input that these matrices need between them.
    pub fn forms<'a>(matrices: impl IntoIterator<Item = &'a Self>) -> Forms {
        matrices.into_iter().fold(Forms::default(), |forms, matrix| {
            let float = is_float(matrix.tensor.ty());
            Forms { floats: forms.floats || float, codes: forms.codes || !float }
        })
    }

    /// The kernels that have said they ran since this was last asked, and for how many products.
    pub fn take_calls(&self) -> impl Iterator<Item = (Signature, u64)> {
        let of_phase =
            |phase| self.calls[phase as usize].take().map(move |(isa, calls)| (Signature { isa, phase }, calls));
        Phase::ALL.into_iter().flat_map(of_phase)
    }

    pub fn is_packed(&self) -> bool {
        self.packed.is_some()
    }

    pub fn packed(&self) -> Option<&Packed> {
        self.packed.as_ref()
    }

    /// Lets go of the panels.
    pub fn unpack(&mut self) {
        self.packed = None;
    }

    pub(crate) fn arena(&self) -> Option<&Arena> {
        self.packed.as_ref().map(|packed| &*packed.arena)
    }

    fn panel_range(&self, expert: usize, panel: usize) -> Range<usize> {
        self.file_range(expert, panel * PANEL_ROWS..(panel + 1) * PANEL_ROWS)
    }

    fn pack(&self, expert: usize, panel: usize, out: &mut [u8]) {
        pack_panel(self.tensor.ty(), self.depth(), &self.tensor.bytes()[self.panel_range(expert, panel)], out);
    }

    /// Multiplies panels by a segment's tokens, into `scratch.tiles[tile]`: the first panel's row for each token, then
    /// the next one's.
    pub(crate) fn multiply(
        &self,
        input: &Activations,
        segment: Segment,
        panels: Panels,
        scratch: &mut Scratch,
        tile: usize,
    ) {
        let has_form = if is_float(self.tensor.ty()) { input.forms().floats } else { input.forms().codes };
        assert!(has_form && input.width() == self.depth() && segment.expert < self.experts());
        assert!(panels.count == 1 || panels.count == STREAMS);
        assert!(panels.iter().all(|panel| panel < self.panels()));
        let bytes = self.panel_bytes();
        let (first, panel_stride) = match &self.packed {
            Some(packed) => {
                let start = (segment.expert * self.panels() + panels.first) * bytes;
                (packed.start().wrapping_add(start), panels.stride * bytes)
            }
            None => {
                let rooms = scratch.panels.resized(panels.count * bytes).chunks_exact_mut(bytes);
                panels.iter().zip(rooms).for_each(|(panel, room)| self.pack(segment.expert, panel, room));
                (scratch.panels.as_ptr(), bytes)
            }
        };
        let job = PanelJob { panels: panels.count, panel_stride, ..input.job(first, segment) };
        let kernel = self.kernels[Phase::of_batch(segment.tokens) as usize];
        let out = scratch.tiles[tile][..panels.count * segment.tokens].as_mut_ptr();
        // SAFETY: `Dispatch` gave a kernel for this type that the host can run, and the pool sets up its threads. The
        // assertions bound the panels and the depth, a segment lies within its activations, and slicing bounds the output.
        let ran = unsafe { kernel(&job, out, &mut scratch.staging) };
        if panels.first == 0 {
            self.calls[ran.phase as usize].add(ran.isa);
        }
    }
}

/// Packs the matrices into one arena, releasing the file's pages on the way. Decode's threads do it, each
/// starting on its own part of a matrix.
pub fn pack_matrices(cpu: &mut Cpu, matrices: &mut [&mut Matrix], mut progress: impl FnMut(usize)) -> Result<()> {
    let arena = Arc::new(Arena::new(matrices.iter().map(|matrix| matrix.packed_bytes()).sum())?);
    let memory = SharedPtr::new(arena.start());
    let mut offset = 0;
    cpu.begin_pass(1);
    for matrix in matrices {
        let (panels, bytes) = (matrix.panels(), matrix.panel_bytes());
        let total = matrix.experts() * panels;
        let step = total.div_ceil((total * bytes).div_ceil(RELEASE_BYTES).next_multiple_of(cpu.pool.active()));
        let source = &**matrix;
        cpu.pool.run(total.div_ceil(step), &|item, _| {
            let (first, last) = (item * step, total.min((item + 1) * step) - 1);
            for index in first..=last {
                // SAFETY: the arena has `packed_bytes` for this matrix, and each panel belongs to one item.
                source.pack(index / panels, index % panels, unsafe { memory.slice(offset + index * bytes, bytes) });
            }
            let range = |index| source.panel_range(index / panels, index % panels);
            source.tensor.release(range(first).start..range(last).end);
        });
        // Reading one page maps its neighbours, some of which another item had just released.
        source.tensor.release(0..source.tensor.bytes().len());
        matrix.packed = Some(Packed { arena: Arc::clone(&arena), offset });
        offset += matrix.packed_bytes();
        progress(matrix.packed_bytes());
    }
    Ok(())
}
