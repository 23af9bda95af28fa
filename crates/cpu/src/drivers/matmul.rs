//! Matrix products in parallel. An item is a few panels by one segment of tokens; the depth is never split.

use crate::drivers::cpu::Cpu;
use crate::memory::activations::{Activations, Forms};
use crate::memory::buffer::{Buffer, SharedPtr};
use crate::weights::matrix::Matrix;
use widelane_kernels::layout::PANEL_ROWS;
use widelane_kernels::{Activation, prefetch};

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
        let share = self.share(input, products.iter().flatten().map(|(matrix, _)| matrix.panels()).sum());
        let products = products.map(|product| product.map(|(matrix, out)| (matrix, out, matrix.deal(input, share))));
        let items: usize = products.iter().flatten().map(|(.., deal)| deal.items()).sum();
        self.pool.run(input.segments().len() * items, &|item, scratch| {
            let (segment, mut item) = (input.segments()[item / items], item % items);
            for &(matrix, out, deal) in products.iter().flatten() {
                if item >= deal.items() {
                    item -= deal.items();
                    continue;
                }
                let panels = deal.panels(item);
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
                break;
            }
        });
    }

    /// `activation(gate · input) * (up · input)`, stored in the forms that the next matrix needs. A panel's 32 outputs
    /// are one block of that input, so they are quantised where they are made.
    pub fn gated(
        &mut self,
        input: &Activations,
        [gate, up]: [&Matrix; 2],
        activation: Activation,
        out: &mut Activations,
        forms: Forms,
    ) {
        assert_eq!(gate.rows(), up.rows());
        self.count_product(input, gate);
        self.count_product(input, up);
        out.reset_like(input, gate.rows(), forms);
        let (floats, deal) = (self.floats, gate.deal(input, self.share(input, gate.panels())));
        let filler = out.filler(floats);
        self.pool.run(input.segments().len() * deal.items(), &|item, scratch| {
            let (segment, panels) = (input.segments()[item / deal.items()], deal.panels(item % deal.items()));
            gate.multiply(input, segment, panels, scratch, 0);
            up.multiply(input, segment, panels, scratch, 1);
            let [gates, values] = scratch.tiles.each_mut().map(|tile| &mut tile[..panels.count * segment.tokens]);
            floats.gate(activation, values.as_flattened_mut(), gates.as_flattened());
            for (panel, tile) in panels.iter().zip(values.chunks_exact(segment.tokens)) {
                for (token, values) in tile.iter().enumerate() {
                    // SAFETY: only this item has this block of this token.
                    unsafe { filler.store(segment.first + token, panel * PANEL_ROWS, values) };
                }
            }
        });
    }

    /// The panels that fall to one thread, where each segment meets `panels`.
    fn share(&self, input: &Activations, panels: usize) -> usize {
        input.segments().len() * panels / self.pool.active()
    }

    fn count_product(&mut self, input: &Activations, matrix: &Matrix) {
        self.count_work(|| {
            let experts = input.segments().chunk_by(|a, b| a.expert == b.expert).count();
            (experts * matrix.panels() * matrix.panel_bytes(), input.tokens() * matrix.rows() * matrix.depth())
        });
    }
}
