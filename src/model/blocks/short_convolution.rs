//! LFM2's gated short convolution: `C * convolution(B * x)`, where one matrix makes B, C and x.

use super::recurrent::{Mixer, Recurrent, convolution_part};
use crate::Result;
use crate::cpu::{Cpu, Floats, Matrix, Recurrence, Write};
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::Loader;
use crate::model::pass::Memory;

pub struct ShortConvolutionSpec {
    pub taps: usize,
}

impl ShortConvolutionSpec {
    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Recurrent<ShortConvolution>> {
        let width = loader.width;
        let [before, after, channels] = [0, width, 2 * width]
            .map(|first| loader.linear_part("shortconv.in_proj", &[width, 3 * width], first..first + width));
        let mixer = ShortConvolution([before?, after?, channels?]);
        let mut convolution = loader.convolution("shortconv.conv", self.taps, width, convolution_part(width))?;
        convolution.bias = loader.optional_values("shortconv.conv.bias", width)?;
        let output = loader.linear("shortconv.out_proj", &[width, width])?;
        Ok(Recurrent { recurrence: Recurrence { convolution, heads: None }, output, mixer })
    }
}

/// The matrices of B, C and x.
pub struct ShortConvolution([Matrix; 3]);

impl Mixer for ShortConvolution {
    const ROLES: [&'static str; 3] = ["conv_in", "convolution", "conv_out"];

    fn inputs(&self) -> impl Iterator<Item = &Matrix> {
        self.0.iter()
    }

    fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        self.0.iter_mut()
    }

    fn project(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { input, wide, branch, narrow: [factors, _], .. } = memory;
        let [before, after, channels] = self.0.each_ref().map(Some);
        cpu.project(input, Write::Replace, [(before, factors), (after, branch), (channels, wide)]);
    }

    fn finish(&self, floats: Floats, result: &mut [f32], gates: &[f32]) {
        floats.multiply(result, gates);
    }

    fn lend<'a>(_: &'a Recurrent<Self>, _: &mut Lending<'a>) -> Result<LentBody, Declined> {
        Err("short convolutions")
    }
}
