//! Writes a GGUF file of version 3, a piece at a time.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::value::{ARRAY_ID, with_scalars};
use super::{Array, MAGIC, Metadata, TensorInfo, Value};
use crate::{Error, Result};

const VERSION: u32 = 3;

/// Streams a GGUF file into a temporary file beside its path, which [`finish`](Self::finish) renames.
/// If the writer is dropped before that, the path keeps what it held.
///
/// ```
/// # use widelane_base as widelane;
/// use widelane::gguf::{Gguf, Metadata, TensorInfo, TensorType, Writer};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("tiny.gguf");
/// let mut metadata = Metadata::default();
/// metadata.insert("general.name", "tiny");
/// let mut writer = Writer::create(&path, &metadata, &[TensorInfo::new("bias", &[1], TensorType::F32)])?;
/// writer.write(&1.5f32.to_le_bytes())?;
/// writer.finish()?;
/// assert_eq!(Gguf::open(&path)?.tensors()[0].bytes(), 1.5f32.to_le_bytes());
/// # Ok::<(), widelane::Error>(())
/// ```
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    out: BufWriter<NamedTempFile>,
    alignment: usize,
    position: usize,
    /// The bytes that each unfinished tensor still needs.
    pending: VecDeque<usize>,
}

impl Writer {
    /// Starts a file that will hold `metadata` and `tensors`. The key `general.alignment` is honoured.
    pub fn create(path: &Path, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        let alignment = metadata.alignment()?;
        let pending = tensors.iter().map(TensorInfo::byte_len).collect::<Result<VecDeque<_>>>()?;
        let mut names = HashSet::new();
        if let Some(repeat) = tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            return Err(Error::BadInput(format!("tensor {} is listed twice", repeat.name)));
        }

        let mut header = MAGIC.to_vec();
        VERSION.encode(&mut header);
        tensors.len().encode(&mut header);
        header.extend(metadata.encoded());
        let mut offset = 0;
        for (tensor, byte_len) in tensors.iter().zip(&pending) {
            tensor.name.encode(&mut header);
            (tensor.dims.len() as u32).encode(&mut header);
            tensor.dims.iter().for_each(|dim| dim.encode(&mut header));
            tensor.ty.id().encode(&mut header);
            offset.encode(&mut header);
            offset += byte_len.next_multiple_of(alignment);
        }

        let out = BufWriter::new(create_beside(path).map_err(Error::io("write", path))?);
        let mut writer = Self { path: path.to_owned(), out, alignment, position: 0, pending };
        writer.append(&header, true)?;
        Ok(writer)
    }

    /// Appends tensor data, in the order of the list given to [`create`](Self::create).
    /// A call may hold part of a tensor, or several. The writer adds the padding.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let needed = self.pending.pop_front().ok_or_else(|| self.wrong_amount("more"))?;
            let (piece, rest) = bytes.split_at(needed.min(bytes.len()));
            if piece.len() < needed {
                self.pending.push_front(needed - piece.len());
            }
            self.append(piece, piece.len() == needed)?;
            bytes = rest;
        }
        Ok(())
    }

    /// Flushes the file to the disk and gives it its name. It is an error if any tensor lacks data.
    pub fn finish(self) -> Result<()> {
        if !self.pending.is_empty() {
            return Err(self.wrong_amount("less"));
        }
        let persist = || -> io::Result<()> {
            let file = self.out.into_inner()?;
            file.as_file().sync_all()?;
            file.persist(&self.path)?;
            Ok(())
        };
        persist().map_err(Error::io("write", &self.path))
    }

    fn append(&mut self, bytes: &[u8], pad: bool) -> Result<()> {
        let end = self.position + bytes.len();
        self.position = if pad { end.next_multiple_of(self.alignment) } else { end };
        let mut padding = io::repeat(0).take((self.position - end) as u64);
        let written = self.out.write_all(bytes).and_then(|()| io::copy(&mut padding, &mut self.out));
        written.map(drop).map_err(Error::io("write", &self.path))
    }

    fn wrong_amount(&self, how: &str) -> Error {
        Error::BadInput(format!("{} was given {how} data than its tensors hold", self.path.display()))
    }
}

fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    // The rename would fail on a folder only after all the work, and would replace a device.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a plain file; give the name of the file to write"));
    }
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".partial-");
    // `create_new` gives the usual permissions, where a temporary file's would be the owner's alone.
    tempfile::Builder::new().prefix(&prefix).make_in(folder, |name| File::create_new(name))
}

impl Metadata {
    /// The count of keys, and each key and value, as a file holds them.
    #[doc(hidden)]
    pub fn encoded(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.iter().len().encode(&mut bytes);
        for (key, value) in self.iter() {
            key.encode(&mut bytes);
            value.encode(&mut bytes);
        }
        bytes
    }
}

trait Encode {
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! encode_numbers {
    ($($rust:ty),*) => {$(
        impl Encode for $rust {
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
encode_numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Encode for usize {
    fn encode(&self, out: &mut Vec<u8>) {
        (*self as u64).encode(out);
    }
}

impl Encode for bool {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Encode for str {
    fn encode(&self, out: &mut Vec<u8>) {
        self.len().encode(out);
        out.extend_from_slice(self.as_bytes());
    }
}

impl Encode for String {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_str().encode(out);
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.len().encode(out);
        self.iter().for_each(|item| item.encode(out));
    }
}

fn encode_tagged(type_id: u32, payload: &impl Encode, out: &mut Vec<u8>) {
    type_id.encode(out);
    payload.encode(out);
}

macro_rules! encode_values {
    ($($variant:ident $rust:ident $id:literal),*) => {
        impl Encode for Value {
            fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => encode_tagged($id, value, out),)*
                    Self::Array(array) => encode_tagged(ARRAY_ID, array, out),
                }
            }
        }

        impl Encode for Array {
            fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(items) => encode_tagged($id, items, out),)*
                    Self::Nested(items) => encode_tagged(ARRAY_ID, items, out),
                }
            }
        }
    };
}
with_scalars!(encode_values);
