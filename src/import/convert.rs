//! Streams a model's tensors through the quantisers into a GGUF file.

use std::collections::BTreeSet;
use std::path::Path;

use rayon::prelude::*;

use super::file_type::{FileType, Mix};
use super::progress_bar;
use crate::checkpoint::{Source, SourceTensor};
use crate::gguf::{Gguf, TensorInfo, TensorType, Writer};
use crate::quant::{can_dequantize, dequantize, largest_weight, quantize};
use crate::{Error, Result};

/// The values that one thread converts at a time: whole blocks of every type, and few enough to stay in its cache.
const PIECE: usize = 1 << 15;
/// The values between two writes, which bounds the memory in use whatever the size of the model.
const ROUND: usize = 128 * PIECE;
/// The layout of the quantised blocks, as ggml numbers it.
const QUANTIZATION_VERSION: u32 = 2;

impl Source {
    pub(super) fn from_gguf(path: &Path) -> Result<Self> {
        let file = Gguf::open(path)?;
        let types = file.tensors().iter().map(|tensor| tensor.ty());
        let unknown: BTreeSet<_> = types.clone().filter(|&ty| !can_dequantize(ty)).map(TensorType::name).collect();
        if !unknown.is_empty() {
            return Err(Error::Unsupported(format!(
                "{} holds tensors of type {}, which cannot be converted; start from an F16, BF16 or Q8_0 file",
                path.display(),
                Vec::from_iter(unknown).join(", ")
            )));
        }
        // The result is one file, made with no importance matrix.
        let stale = |key: &str| key.starts_with("split.") || key.starts_with("quantize.");
        let metadata = file.metadata().iter().filter(|(key, _)| !stale(key)).map(|(key, value)| (key, value.clone()));
        let tensors = file.tensors().iter().cloned().map(|tensor| SourceTensor {
            info: TensorInfo::new(tensor.name(), tensor.dims(), tensor.ty()),
            read_at: Box::new(move |offset, out| tensor.read_at(offset, out)),
            adjust: None,
            keeps_type: false,
        });
        Ok(Self { metadata: metadata.collect(), tensors: tensors.collect() })
    }

    /// Writes the model to `out`, whole or not at all.
    pub(super) fn write(mut self, out: &Path, file_type: FileType) -> Result<()> {
        let targets = self.targets(file_type);
        self.metadata.insert("general.file_type", file_type.id());
        self.metadata.insert("general.quantization_version", QUANTIZATION_VERSION);
        let mut writer = Writer::create(out, &self.metadata, &targets)?;

        let value_count = |info: &TensorInfo| info.dims.iter().product::<usize>();
        let total = targets.iter().map(|target| target.ty.bytes_for(value_count(target)) as u64).sum();
        let progress = progress_bar(format!("writing {file_type}"), total);
        let mut bytes = Vec::new();
        for (tensor, target) in self.tensors.iter().zip(&targets) {
            let count = value_count(target);
            for start in (0..count).step_by(ROUND) {
                bytes.resize(target.ty.bytes_for(ROUND.min(count - start)), 0);
                let pieces = bytes.par_chunks_mut(target.ty.bytes_for(PIECE)).enumerate();
                pieces.try_for_each_init(Scratch::default, |scratch, (index, out)| {
                    tensor.convert(start + index * PIECE, target.ty, scratch, out)
                })?;
                writer.write(&bytes)?;
                progress.inc(bytes.len() as u64);
            }
        }
        writer.finish()
    }

    fn targets(&self, file_type: FileType) -> Vec<TensorInfo> {
        let sources: Vec<_> = self.tensors.iter().map(|tensor| &tensor.info).collect();
        let mix = Mix::new(file_type, &self.metadata, &sources);
        let (mut fallbacks, mut requantised) = (0, 0);
        let targets = self.tensors.iter().map(|SourceTensor { info: source, keeps_type, .. }| {
            let (ty, fell_back) = if *keeps_type { (source.ty, false) } else { mix.choose(source) };
            fallbacks += usize::from(fell_back);
            requantised += usize::from(ty != source.ty && ty.block_len() > 1 && source.ty.block_len() > 1);
            TensorInfo::new(&source.name, &source.dims, ty)
        });
        let targets = targets.collect();
        if fallbacks > 0 {
            tracing::info!(
                "the blocks of {file_type} do not fit the rows of {fallbacks} tensor(s), which take more bits"
            );
        }
        if requantised > 0 {
            tracing::warn!("{requantised} tensor(s) are quantised a second time; the original weights would lose less");
        }
        targets
    }
}

#[derive(Default)]
struct Scratch {
    stored: Vec<u8>,
    values: Vec<f32>,
}

impl SourceTensor {
    /// Fills `out` with blocks of `ty` for the values from `start` on.
    fn convert(&self, start: usize, ty: TensorType, scratch: &mut Scratch, out: &mut [u8]) -> Result<()> {
        let Scratch { stored, values } = scratch;
        values.resize(out.len() / ty.block_bytes() * ty.block_len(), 0.0);
        stored.resize(self.info.ty.bytes_for(values.len()), 0);
        (self.read_at)(self.info.ty.bytes_for(start), stored)?;
        dequantize(self.info.ty, stored, values);
        if let Some(adjust) = self.adjust {
            values.iter_mut().for_each(|value| *value = adjust(*value));
        }
        self.check_range(values, ty)?;
        if ty == self.info.ty && self.adjust.is_none() {
            out.copy_from_slice(stored);
        } else {
            quantize(ty, values, out);
        }
        Ok(())
    }

    fn check_range(&self, values: &[f32], ty: TensorType) -> Result<()> {
        // Magnitudes order as their bits do, with NaN above all others.
        let peak = f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())));
        let name = &self.info.name;
        if !peak.is_finite() {
            return Err(Error::BadModel(format!("tensor {name} holds {peak}; the source model is damaged")));
        }
        if !self.keeps_type && peak > largest_weight(ty) {
            return Err(Error::BadModel(format!("tensor {name} holds {peak:e}, too large for {ty}; use BF16 or F32")));
        }
        Ok(())
    }
}
