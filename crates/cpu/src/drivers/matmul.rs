//! Matrix products in parallel. An item is a few panels by one segment of tokens; the depth is never split.

use crate::drivers::cpu::{Cpu, Scratch};
use crate::memory::activations::{Activations, Forms, Segment};
use crate::memory::buffer::{Buffer, SharedPtr};
use crate::weights::deal::{Panels, Split};
use crate::weights::matrix::Matrix;
use widelane_kernels::layout::PANEL_ROWS;
use widelane_kernels::{Activation, prefetch};

pub const BAND_ROWS: usize = 1024;

/// What becomes of the output buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Replace,
    Add,
}

impl Cpu {
    /// Multiplies each matrix by `input` in one parallel loop. Its buffer gets a row for each token.
    pub fn project<const N: usize>(
        &mut self,
        input: &Activations,
        write: Write,
        products: [(Option<&Matrix>, &mut Buffer); N],
    ) {
        let products = products.map(|(matrix, out)| matrix.map(|m| (m, out.resized(input.tokens() * m.rows()))));
        self.project_into(input, write, products);
    }

    /// [`project`](Self::project), into slices of the right size.
    pub fn project_into<const N: usize>(
        &mut self,
        input: &Activations,
        write: Write,
        products: [Option<(&Matrix, &mut [f32])>; N],
    ) {
        let products = products.map(|product| {
            let (matrix, out) = product?;
            assert_eq!(out.len(), input.tokens() * matrix.rows());
            self.count_product(input, matrix);
            Some((matrix, SharedPtr::new(out.as_mut_ptr())))
        });
        let matrices = products.map(|product| product.map(|(matrix, _)| matrix));
        self.for_panels(input, matrices, |index, segment, panels, scratch| {
            let (matrix, out) = products[index].expect("only matrices that are there are dealt");
            matrix.multiply(input, segment, panels, scratch, 0);
            for (panel, tile) in panels.iter().zip(scratch.tiles[0].chunks_exact(segment.tokens)) {
                let rows = PANEL_ROWS.min(matrix.rows() - panel * PANEL_ROWS);
                let start = |token| (segment.first + token) * matrix.rows() + panel * PANEL_ROWS;
                for (token, sums) in tile.iter().enumerate() {
                    // The rows are too far apart for the hardware to foresee.
                    if token + 6 < tile.len() {
                        prefetch(out.at(start(token + 6)).cast());
                        prefetch(out.at(start(token + 6) + PANEL_ROWS / 2).cast());
                    }
                    // SAFETY: within the buffer by the assertion above; only this item has these rows of this token.
                    let out = unsafe { out.slice(start(token), rows) };
                    match write {
                        Write::Replace => out.copy_from_slice(&sums[..rows]),
                        Write::Add => out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum),
                    }
                }
            }
        });
    }

    /// Multiplies one token by some bands of [`BAND_ROWS`] rows, given in rising order. The rest of `out` is left alone.
    pub fn project_bands(&mut self, input: &Activations, matrix: &Matrix, bands: &[usize], out: &mut [f32]) {
        const PANELS: usize = BAND_ROWS / PANEL_ROWS;
        assert!(input.tokens() == 1 && out.len() == matrix.rows() && bands.is_sorted_by(|a, b| a < b));
        // Panels that are read side by side must be on one node.
        let share = if self.pool.nodes() == 1 { PANELS } else { 0 };
        let deal = matrix.deal_within(input, share, Split { panels: PANELS, nodes: 1 });
        let (segment, out) = (input.segments()[0], SharedPtr::new(out.as_mut_ptr()));
        self.pool.run(bands.len() * deal.items(), &|item, scratch| {
            let within = deal.panels(0, item % deal.items()).expect("one node has every item");
            let dealt = Panels { first: bands[item / deal.items()] * PANELS + within.first, ..within };
            let is_whole = dealt.iter().all(|panel| panel < matrix.panels());
            let singly = dealt.iter().filter(|&panel| !is_whole && panel < matrix.panels()).map(Panels::only);
            for panels in is_whole.then_some(dealt).into_iter().chain(singly) {
                matrix.multiply(input, segment, panels, scratch, 0);
                for (panel, sums) in panels.iter().zip(&*scratch.tiles[0]) {
                    let rows = PANEL_ROWS.min(matrix.rows() - panel * PANEL_ROWS);
                    // SAFETY: within `out` by the assertion, and no band or panel is dealt twice.
                    unsafe { out.slice(panel * PANEL_ROWS, rows) }.copy_from_slice(&sums[..rows]);
                }
            }
        });
    }

    /// `activation(gate · input) * (up · input)`, or with no gate `activation(up · input)`, stored in the forms that the
    /// next matrix needs. A panel's 32 outputs are one block of that input, so they are quantised where they are made.
    pub fn gated(
        &mut self,
        input: &Activations,
        (gate, up): (Option<&Matrix>, &Matrix),
        activation: Activation,
        out: &mut Activations,
        forms: Forms,
    ) {
        assert!(gate.is_none_or(|gate| gate.rows() == up.rows()));
        gate.into_iter().chain([up]).for_each(|matrix| self.count_product(input, matrix));
        out.reset_like(input, up.rows(), forms);
        let floats = self.floats;
        let filler = out.filler(floats);
        self.for_panels(input, [gate.or(Some(up))], |_, segment, panels, scratch| {
            gate.inspect(|gate| gate.multiply(input, segment, panels, scratch, 0));
            up.multiply(input, segment, panels, scratch, 1);
            let [gates, values] = scratch.tiles.each_mut().map(|tile| &mut tile[..panels.count * segment.tokens]);
            match gate {
                Some(_) => floats.gate(activation, values.as_flattened_mut(), gates.as_flattened()),
                None => floats.activate(activation, values.as_flattened_mut()),
            }
            for (panel, tile) in panels.iter().zip(values.chunks_exact(segment.tokens)) {
                for (token, values) in tile.iter().enumerate() {
                    // SAFETY: only this item has this block of this token.
                    unsafe { filler.store(segment.first + token, panel * PANEL_ROWS, values) };
                }
            }
        });
    }

    /// Brings each segment to each panel of each matrix, whose index `body` is given. The items go node by node, as the
    /// pool's shares do, so that a thread starts on panels that were packed on its node.
    fn for_panels<const N: usize>(
        &mut self,
        input: &Activations,
        matrices: [Option<&Matrix>; N],
        body: impl Fn(usize, Segment, Panels, &mut Scratch) + Sync,
    ) {
        let (segments, nodes) = (input.segments(), self.pool.nodes());
        let panels: usize = matrices.iter().flatten().map(|matrix| matrix.panels()).sum();
        let share = segments.len() * panels / self.pool.active();
        let deals = matrices.map(|matrix| matrix.map(|matrix| matrix.deal(input, share, nodes)));
        let in_segment: usize = deals.iter().flatten().map(|deal| deal.items()).sum();
        let in_node = segments.len() * in_segment;
        self.pool.run(nodes * in_node, &|item, scratch| {
            let (node, segment, mut item) = (item / in_node, segments[item % in_node / in_segment], item % in_segment);
            for (index, deal) in deals.iter().enumerate().filter_map(|(index, deal)| Some((index, (*deal)?))) {
                if item < deal.items() {
                    return deal
                        .panels(node, item)
                        .into_iter()
                        .for_each(|panels| body(index, segment, panels, scratch));
                }
                item -= deal.items();
            }
        });
    }

    fn count_product(&mut self, input: &Activations, matrix: &Matrix) {
        self.count_work(|| {
            let experts = input.segments().chunk_by(|a, b| a.expert == b.expert).count();
            (experts * matrix.panels() * matrix.panel_bytes(), input.tokens() * matrix.rows() * matrix.depth())
        });
    }
}
