//! A weight matrix: where its rows are in the file, its packed panels, and its kernels.

use std::ops::Range;

use crate::dispatch::Dispatch;
use crate::drivers::cpu::{Scratch, Tally};
use crate::memory::activations::{Activations, Forms, Segment};
use crate::memory::buffer::Arena;
use crate::threads::STREAMED_TOKENS;
use crate::weights::deal::{Deal, Panels, Split};
use crate::weights::store::{Packed, Store};
use widelane_base::gguf::Tensor;
use widelane_kernels::formats::{is_float, pack_panel, panel_bytes};
use widelane_kernels::layout::{BLOCK, CACHE_LINE, PANEL_ROWS};
use widelane_kernels::{MatmulFn, PanelJob, PanelRow, Phase, Prefetching, STREAMS, Signature};

/// Which rows of each expert of a tensor make the matrix. A fused tensor holds several matrices.
pub type RowRange = Range<usize>;

pub struct Matrix {
    tensor: Tensor,
    rows: RowRange,
    routed: bool,
    /// For each expert, what its products are multiplied by; or empty.
    scales: Vec<f32>,
    /// For each expert and panel, what is then added to them; or empty.
    bias: Vec<PanelRow>,
    /// An expert that has no panels here is packed from the file at each use.
    pub(crate) store: Option<Store>,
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
        let matrix = Self {
            routed: tensor.dims().get(2).is_some_and(|&experts| experts > 1),
            tensor,
            rows,
            scales: Vec::new(),
            bias: Vec::new(),
            store: None,
            kernels,
            several_streams,
            calls: Default::default(),
        };
        assert!(matrix.depth().is_multiple_of(BLOCK) && !matrix.rows.is_empty() && matrix.rows.end <= matrix.dim(1));
        matrix
    }

    /// Says that the third dimension is of heads, all of which every token takes, rather than of experts.
    #[must_use]
    pub fn by_head(self) -> Self {
        Self { routed: false, ..self }
    }

    /// Whether a token takes only some of its experts.
    pub fn is_routed(&self) -> bool {
        self.routed
    }

    /// `scales` has one for each expert.
    pub fn set_scales(&mut self, scales: Vec<f32>) {
        assert_eq!(scales.len(), self.experts());
        self.scales = scales;
    }

    /// `bias` has a value for each row of the tensor, of which the matrix may be a part.
    pub fn set_bias(&mut self, bias: &[f32]) {
        assert_eq!(bias.len(), self.dim(1) * self.experts());
        let padded = |part: &[f32]| std::array::from_fn(|row| part.get(row).copied().unwrap_or(0.0));
        let panels = bias.chunks_exact(self.dim(1)).flat_map(|expert| expert[self.rows.clone()].chunks(PANEL_ROWS));
        self.bias = panels.map(padded).collect();
    }

    /// Whether it has neither scales nor a bias.
    pub fn is_plain(&self) -> bool {
        self.scales.is_empty() && self.bias.is_empty()
    }

    /// Either may be empty. Each expert's bias is padded to whole panels.
    pub fn scales_and_bias(&self) -> [&[f32]; 2] {
        [&self.scales, self.bias.as_flattened()]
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
    pub(crate) fn deal(&self, input: &Activations, share: usize, nodes: usize) -> Deal {
        self.deal_within(input, share, Split { panels: self.panels(), nodes })
    }

    pub(crate) fn deal_within(&self, input: &Activations, share: usize, split: Split) -> Deal {
        let streams = |segment: &Segment| {
            segment.tokens <= STREAMED_TOKENS && self.several_streams[Phase::of_batch(segment.tokens) as usize]
        };
        // Packing from the file prefetches the next panel, so each further stream adds a panel that is waited for.
        let is_mostly_packed = 2 * self.packed_experts() >= self.experts();
        Deal::new(split, if is_mostly_packed && input.segments().iter().all(streams) { share } else { 0 })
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

    /// How many of the experts have panels at any time. A dense matrix is one expert.
    pub fn packed_experts(&self) -> usize {
        self.store.as_ref().map_or(0, Store::slots)
    }

    pub fn is_packed(&self) -> bool {
        self.packed_experts() == self.experts()
    }

    /// The panels, if they lie as a device reads them.
    pub fn packed(&self) -> Option<&Packed> {
        self.store.as_ref()?.in_one_piece()
    }

    /// Lets go of the panels.
    pub fn unpack(&mut self) {
        self.store = None;
    }

    pub(crate) fn arena(&self) -> Option<&Arena> {
        self.store.as_ref().map(Store::arena)
    }

    pub(super) fn panel_range(&self, expert: usize, panel: usize) -> Range<usize> {
        self.file_range(expert, panel * PANEL_ROWS..(panel + 1) * PANEL_ROWS)
    }

    pub(super) fn pack(&self, expert: usize, panel: usize, out: &mut [u8]) {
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
        let held = self.store.as_ref().and_then(|store| store.find(segment.expert, panels));
        let (first, panel_stride) = match &held {
            Some(held) => (held.first, panels.stride * bytes),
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
        if !self.is_plain() {
            for (panel, tile) in panels.iter().zip(scratch.tiles[tile].chunks_exact_mut(segment.tokens)) {
                self.scale_and_shift(segment.expert, panel, tile);
            }
        }
    }

    fn scale_and_shift(&self, expert: usize, panel: usize, tile: &mut [PanelRow]) {
        if let Some(scale) = self.scales.get(expert) {
            tile.as_flattened_mut().iter_mut().for_each(|sum| *sum *= scale);
        }
        if let Some(bias) = self.bias.get(expert * self.panels() + panel) {
            tile.iter_mut().for_each(|sums| sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias));
        }
    }
}
