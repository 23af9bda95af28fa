//! An open model: one file, or all the files of a split one.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::mapping::Mapping;
use super::split::{self, ShardName};
use super::{Metadata, Tensor, TensorInfo, header};
use crate::{Error, Result};

/// A mapped GGUF model. The file must not be shortened or rewritten in place while it is open.
#[derive(Debug)]
pub struct Gguf {
    path: PathBuf,
    file_bytes: u64,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
}

impl Gguf {
    /// Opens a GGUF file of version 2 or 3, and checks that all its tensors are there.
    /// For a split model, `path` may be any of its files.
    pub fn open(path: &Path) -> Result<Self> {
        let mut model = Self::open_one(path)?;
        if let Some(count @ 2..) = model.metadata.optional::<usize>(split::COUNT_KEY)? {
            model = Self::open_split(path, count)?;
        }
        for (position, tensor) in model.tensors.iter().enumerate() {
            if model.positions.insert(tensor.name().to_owned(), position).is_some() {
                return Err(bad_model(path, format!("the file is damaged: tensor {} appears twice", tensor.name())));
            }
        }
        Ok(model)
    }

    fn open_one(path: &Path) -> Result<Self> {
        let mapping = Arc::new(Mapping::open(path)?);
        let header = header::parse(mapping.bytes()).map_err(|error| match error {
            Error::Unsupported(cause) => Error::Unsupported(format!("{}: {cause}", path.display())),
            other => bad_model(path, other.to_string()),
        })?;
        mapping.release(0..header.len);
        let tensors = header.tensors.into_iter().map(|(info, range)| Tensor { info, mapping: mapping.clone(), range });
        Ok(Self {
            path: path.to_owned(),
            file_bytes: mapping.bytes().len() as u64,
            metadata: header.metadata,
            tensors: tensors.collect(),
            positions: HashMap::new(),
        })
    }

    /// The first file holds the metadata, and each holds some of the tensors.
    fn open_split(path: &Path, count: usize) -> Result<Self> {
        let name = path.file_name().and_then(|name| ShardName::parse(name.to_str()?));
        let name = name.filter(|name| name.count == count).ok_or_else(|| {
            let pattern = format!("NAME-00001-of-{count:05}.gguf");
            bad_model(path, format!("this is one of the {count} files of a split model; name them {pattern} and so on"))
        })?;
        let mut shards = name.all().enumerate().map(|(index, name)| {
            let path = path.with_file_name(name);
            if !path.exists() {
                let cause = format!("part {} of {count} of this split model is missing; download it too", index + 1);
                return Err(bad_model(&path, cause));
            }
            let shard = Self::open_one(&path)?;
            let number = |key| shard.metadata.optional::<usize>(key);
            if (number(split::INDEX_KEY)?, number(split::COUNT_KEY)?) != (Some(index), Some(count)) {
                let cause = format!("this is not part {} of {count}, as its name says; download it again", index + 1);
                return Err(bad_model(&path, cause));
            }
            Ok(shard)
        });

        let mut model = shards.next().expect("a split model has at least two files")?;
        for shard in shards {
            let shard = shard?;
            model.file_bytes += shard.file_bytes;
            model.tensors.extend(shard.tensors);
        }
        let found = model.tensors.len();
        match model.metadata.optional::<usize>(split::TENSORS_KEY)? {
            Some(stated) if stated != found => Err(bad_model(
                path,
                format!("the parts of this split model hold {found} tensors, not {stated}; download them all again"),
            )),
            _ => Ok(model),
        }
    }

    /// The same file under other keys and names. A tensor that `rename` gives no name is left out.
    #[doc(hidden)]
    pub fn translated(&self, metadata: Metadata, rename: impl Fn(&str) -> Option<String>) -> Self {
        let renamed = |tensor: &Tensor| {
            Some(Tensor { info: TensorInfo { name: rename(tensor.name())?, ..tensor.info.clone() }, ..tensor.clone() })
        };
        let tensors: Vec<Tensor> = self.tensors.iter().filter_map(renamed).collect();
        let positions = tensors.iter().map(|tensor| tensor.name().to_owned()).zip(0..).collect();
        Self { path: self.path.clone(), file_bytes: self.file_bytes, metadata, tensors, positions }
    }

    /// The keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the file's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.positions.get(name).map(|&position| &self.tensors[position])
    }

    /// The file's path; for a split model, the first file's.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size of the file, or of all the files of a split model.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }
}

fn bad_model(path: &Path, cause: String) -> Error {
    Error::BadModel(format!("{}: {cause}", path.display()))
}
