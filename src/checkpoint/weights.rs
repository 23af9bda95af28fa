//! The tensors in a checkpoint's safetensors files, and lazy rearrangements of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::Dtype;
use serde::Deserialize;

use super::SourceTensor;
use super::{CONFIG, Checkpoint, LFS_POINTER, LFS_REMEDY, MAX_TEXT_BYTES, unsupported};
use crate::gguf::{TensorInfo, TensorType};
use crate::os::read_exact_at;
use crate::{Error, Result};

pub(super) const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";

/// What may stand before the names of the language model's tensors, in this order.
const PREFIXES: [&str; 4] = ["model.", "language_model.", "model.", "backbone."];
const UNUSED_PARTS: [&str; 4] = ["visual.", "vision_tower.", "multi_modal_projector.", "mtp."];

/// Whether `name` may be a file of weights. Mistral's repositories hold a second copy called `consolidated`.
pub fn holds_weights(name: &str) -> bool {
    name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/')
}

#[derive(Clone)]
struct Stored {
    file: Arc<(File, PathBuf)>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// The tensors of the language model that have not been taken yet, named without the prefix `model.`.
pub(super) struct Weights(BTreeMap<String, Stored>);

impl Weights {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let shards: BTreeSet<String> = if checkpoint.files.contains_key(SINGLE_FILE) {
            [SINGLE_FILE.into()].into()
        } else {
            checkpoint.json::<Index>(INDEX)?.weight_map.into_values().collect()
        };
        let mut weights = Self(BTreeMap::new());
        shards.iter().try_for_each(|shard| weights.add_file(checkpoint, shard))?;
        Ok(weights)
    }

    /// A file is a u64 length, that many bytes of JSON, and the data.
    fn add_file(&mut self, checkpoint: &Checkpoint, shard: &str) -> Result<()> {
        let path = checkpoint.path(shard)?;
        let mut file = File::open(path).map_err(Error::io("open", path))?;
        let file_len = file.metadata().map_err(Error::io("read", path))?.len();
        let cut_short =
            || checkpoint.damaged(shard, format!("it is cut short, at {file_len} bytes; download it again"));
        let mut prefix = [0; 8];
        if file_len < 8 {
            return Err(cut_short());
        }
        file.read_exact(&mut prefix).map_err(Error::io("read", path))?;
        let header_len = u64::from_le_bytes(prefix);
        if LFS_POINTER.as_bytes().starts_with(&prefix) {
            return Err(checkpoint.damaged(shard, LFS_REMEDY));
        } else if header_len > MAX_TEXT_BYTES {
            return Err(checkpoint.damaged(shard, "it is not a safetensors file; download it again"));
        }
        let data_len = file_len.checked_sub(8 + header_len).ok_or_else(cut_short)?;
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header).map_err(Error::io("read", path))?;
        // Parsing checks that the tensors' shapes agree with their offsets, and that they tile the data.
        let header: safetensors::tensor::Metadata =
            serde_json::from_slice(&header).map_err(|error| checkpoint.damaged(shard, error))?;
        if header.data_len() as u64 > data_len {
            return Err(cut_short());
        }

        let file = Arc::new((file, path.to_owned()));
        for (name, info) in header.tensors() {
            let name = PREFIXES.iter().fold(name.as_str(), |name, prefix| name.trim_start_matches(prefix));
            // The image encoder, the draft blocks and tables that are computed again are not needed.
            if UNUSED_PARTS.iter().any(|part| name.starts_with(part)) || name.ends_with("rotary_emb.inv_freq") {
                continue;
            }
            let offset = 8 + header_len + info.data_offsets.0 as u64;
            let stored = Stored { file: file.clone(), offset, dtype: info.dtype, shape: info.shape.clone() };
            if self.0.insert(name.to_owned(), stored).is_some() {
                return Err(checkpoint.damaged(shard, format!("tensor {name} is also in another file")));
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.0.get(name).map(|stored| stored.shape.as_slice())
    }

    /// Gives each tensor the name that `rename` returns, or drops it.
    pub fn rename(&mut self, rename: impl Fn(String) -> Option<String>) {
        self.0 = std::mem::take(&mut self.0).into_iter().filter_map(|(name, at)| Some((rename(name)?, at))).collect();
    }

    /// Takes the tensor of floats `name`, which must have `shape` (the row length last).
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        self.take_as(
            name,
            shape,
            &[(Dtype::F32, TensorType::F32), (Dtype::F16, TensorType::F16), (Dtype::BF16, TensorType::BF16)],
        )
    }

    pub fn take_bytes(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        self.take_as(name, shape, &[(Dtype::U8, TensorType::I8)])
    }

    fn take_as(&mut self, name: &str, shape: &[usize], types: &[(Dtype, TensorType)]) -> Result<View> {
        let stored = self.0.remove(name).ok_or_else(|| {
            Error::BadModel(format!("the checkpoint lacks the tensor {name}, which its {CONFIG} implies"))
        })?;
        if stored.shape != shape {
            let found = stored.shape;
            return Err(Error::BadModel(format!(
                "tensor {name} has the shape {found:?}, but {CONFIG} implies {shape:?}"
            )));
        }
        let Some(&(_, ty)) = types.iter().find(|(dtype, _)| *dtype == stored.dtype) else {
            return Err(unsupported(format!("tensor {name}, which is stored as {:?}", stored.dtype)));
        };
        let part_len = shape.iter().product();
        let (parts, shape) = (Arc::new([stored]), shape.to_vec());
        Ok(View { parts, part_len, ty, shape, run: part_len, source_run: Arc::new(|run| run), map: None })
    }

    /// Takes the tensors `names`, each of `shape`, as one with a new outermost dimension.
    pub fn stack(&mut self, names: impl Iterator<Item = String>, shape: &[usize]) -> Result<View> {
        let views = names.map(|name| self.take(&name, shape)).collect::<Result<Vec<_>>>()?;
        let first = views.first().expect("a size is at least 1").clone();
        if views.iter().any(|view| view.ty != first.ty) {
            return Err(unsupported("experts that are stored in different types"));
        }
        let parts = views.iter().map(|view| view.parts[0].clone()).collect();
        Ok(View { parts, shape: [&[views.len()], shape].concat(), ..first })
    }

    /// Fails if a tensor is left, since the model would compute something else without it.
    pub fn finish(self) -> Result<()> {
        match self.0.keys().next() {
            Some(name) => Err(unsupported(format!("tensor {name}, which this architecture does not have"))),
            None => Ok(()),
        }
    }
}

/// A tensor made of equal runs of values, each copied from somewhere in the concatenation of `parts`.
#[derive(Clone)]
pub struct View {
    parts: Arc<[Stored]>,
    part_len: usize,
    ty: TensorType,
    shape: Vec<usize>,
    /// The values in a run; it divides `part_len`.
    run: usize,
    source_run: Arc<dyn Fn(usize) -> usize + Send + Sync>,
    /// The file of the one part, where runs are too short to be worth a system call each.
    map: Option<Arc<Mmap>>,
}

impl View {
    /// Run `i` of the result is run `source_run(i)` of the stored values.
    pub fn gather(self, run: usize, source_run: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        Self { run, source_run: Arc::new(source_run), ..self }
    }

    /// For one stored tensor: value `[matrix, row, column]` of the result, whose shape is given, is stored value
    /// `source(matrix, row, column)`. This is how matrices are transposed.
    pub fn scatter(
        self,
        shape @ [_, rows, columns]: [usize; 3],
        source: impl Fn(usize, usize, usize) -> usize + Send + Sync + 'static,
    ) -> Result<Self> {
        let (file, path) = &*self.parts[0].file;
        // SAFETY: the map is read-only, and valid while no process shortens or rewrites the checkpoint.
        let map = Some(Arc::new(unsafe { Mmap::map(file) }.map_err(Error::io("map", path))?));
        let gathered = self.gather(1, move |at| source(at / (rows * columns), at / columns % rows, at % columns));
        Ok(Self { map, ..gathered.reshape(&shape) })
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), ..self }
    }

    pub(super) fn into_tensor(self, name: String, adjust: Option<fn(f32) -> f32>) -> SourceTensor {
        let info = TensorInfo::new(name, &Vec::from_iter(self.shape.iter().rev().copied()), self.ty);
        SourceTensor {
            info,
            read_at: Box::new(move |offset, out| self.read_at(offset, out)),
            adjust,
            keeps_type: false,
        }
    }

    pub(super) fn read_at(&self, mut offset: usize, mut out: &mut [u8]) -> Result<()> {
        let (run_bytes, part_bytes) = (self.ty.bytes_for(self.run), self.ty.bytes_for(self.part_len));
        while !out.is_empty() {
            let (run, within) = (offset / run_bytes, offset % run_bytes);
            let source = (self.source_run)(run) * run_bytes + within;
            let part = &self.parts[source / part_bytes];
            let (file, path) = &*part.file;
            let (piece, rest) = out.split_at_mut(out.len().min(run_bytes - within));
            let start = part.offset + (source % part_bytes) as u64;
            match &self.map {
                Some(map) => piece.copy_from_slice(&map[start as usize..][..piece.len()]),
                None => read_exact_at(file, start, piece).map_err(Error::io("read", path))?,
            }
            offset += piece.len();
            out = rest;
        }
        Ok(())
    }
}
