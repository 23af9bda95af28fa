//! Parses and checks all that precedes a file's tensor data.
//!
//! The layout is: magic, version, tensor count, key count, the keys and values, a record for each tensor, padding to
//! the alignment. Numbers are little-endian. A string is a u64 length and that many bytes.

use std::borrow::Cow;
use std::ops::Range;

use super::tensor::MAX_DIMS;
use super::value::{ARRAY_ID, with_scalars};
use super::{Array, MAGIC, Metadata, TensorInfo, TensorType, Value};
use crate::{Error, Result};

// A 262,144-token vocabulary with its merges takes 16 MB and arrays of about 500,000 items.
const MAX_HEADER_BYTES: usize = 128 << 20;
const MAX_ARRAY_ITEMS: usize = 1 << 23;
const MAX_NESTING: usize = 4;
const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1024;

pub(super) struct Header {
    pub metadata: Metadata,
    /// Each tensor, and where its data lies in the file.
    pub tensors: Vec<(TensorInfo, Range<usize>)>,
    /// The size of the header, without padding.
    pub len: usize,
}

/// Parses a whole file's bytes. An error's message does not name the file.
pub(super) fn parse(file: &[u8]) -> Result<Header> {
    if !file.starts_with(MAGIC) {
        return Err(Error::BadModel(what_else(file).to_owned()));
    }
    let mut reader = Reader { file, position: MAGIC.len(), replaced_text: false };
    check_version(reader.read()?)?;
    let tensor_count = reader.count("tensors", MAX_TENSORS)?;
    let key_count = reader.count("metadata keys", MAX_KEYS)?;

    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = reader.text("bytes in a key", MAX_NAME_BYTES)?;
        if metadata.get(&key).is_some() {
            return Err(damaged(format!("the key {key} appears twice")));
        }
        let type_id = reader.read()?;
        metadata.insert(key, reader.value(type_id)?);
    }
    let records = (0..tensor_count).map(|_| reader.tensor_record()).collect::<Result<Vec<_>>>()?;
    let tensors = place(records, reader.position, metadata.alignment()?, file.len())?;
    if reader.replaced_text {
        tracing::warn!("the model's metadata has text that is not UTF-8; U+FFFD stands for the invalid bytes");
    }
    Ok(Header { metadata, tensors, len: reader.position })
}

/// Names the things that people are given in place of a model.
fn what_else(file: &[u8]) -> &'static str {
    let start = file[..file.len().min(256)].to_ascii_lowercase();
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    if file.is_empty() {
        "the file is empty; download it again"
    } else if MAGIC.starts_with(file) {
        "the file is cut short within its first four bytes; download it again"
    } else if text.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer, not the model itself; run `git lfs pull`, or give the model as owner/repo"
    } else if text.starts_with(b"<") {
        "this is an HTML page, not a model; use the hub's /resolve/ link rather than /blob/, or give the model as \
         owner/repo"
    } else if file.get(8..10) == Some(b"{\"") {
        "this is a safetensors file, not GGUF; give the folder that holds it and its config.json"
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| file.starts_with(*magic)) {
        "this is the GGML format that came before GGUF; download a GGUF version of the model"
    } else if file.starts_with(b"PK\x03\x04") {
        "this is a zip archive or a PyTorch checkpoint, not GGUF; download a GGUF or safetensors version of the model"
    } else {
        "this is not a GGUF file: it does not start with the letters GGUF"
    }
}

fn check_version(version: u32) -> Result<()> {
    match version {
        2 | 3 => Ok(()),
        _ if matches!(version.swap_bytes(), 2 | 3) => {
            Err(Error::Unsupported("this GGUF file is big-endian; download the little-endian one".into()))
        }
        _ => Err(Error::Unsupported(format!("this is GGUF version {version}, and only 2 and 3 can be read"))),
    }
}

fn damaged(cause: String) -> Error {
    Error::BadModel(format!("the file is damaged: {cause}; download or convert it again"))
}

/// Turns offsets from the start of the data into ranges of the file, which must be aligned, present and disjoint.
fn place(
    records: Vec<(TensorInfo, u64)>,
    header_len: usize,
    alignment: usize,
    file_len: usize,
) -> Result<Vec<(TensorInfo, Range<usize>)>> {
    let data_start = header_len.next_multiple_of(alignment);
    let mut tensors = Vec::with_capacity(records.len());
    for (info, offset) in records {
        let byte_len = info.byte_len()?;
        let range = usize::try_from(offset)
            .ok()
            .filter(|offset| offset.is_multiple_of(alignment))
            .and_then(|offset| offset.checked_add(data_start))
            .and_then(|start| Some(start..start.checked_add(byte_len)?))
            .ok_or_else(|| {
                damaged(format!("tensor {} has the offset {offset}, with an alignment of {alignment}", info.name))
            })?;
        tensors.push((info, range));
    }

    let mut in_order: Vec<_> = tensors.iter().collect();
    in_order.sort_by_key(|(_, range)| range.start);
    if let Some([first, second]) = in_order.windows(2).find(|pair| pair[0].1.end > pair[1].1.start) {
        return Err(damaged(format!("tensors {} and {} overlap", first.0.name, second.0.name)));
    }
    match in_order.last() {
        Some((_, last)) if last.end > file_len => Err(Error::BadModel(format!(
            "the file is cut short: it has {file_len} of {} bytes ({} missing); download it again",
            last.end,
            last.end - file_len
        ))),
        _ => Ok(tensors),
    }
}

struct Reader<'a> {
    file: &'a [u8],
    position: usize,
    replaced_text: bool,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let end = self.position.saturating_add(count);
        if end > MAX_HEADER_BYTES {
            return Err(damaged(format!("its metadata is past the limit of {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        let bytes = self.file.get(self.position..end).ok_or_else(|| {
            let len = self.file.len();
            Error::BadModel(format!("the file is cut short within its metadata, at {len} bytes; download it again"))
        })?;
        self.position = end;
        Ok(bytes)
    }

    fn read<T: Decode>(&mut self) -> Result<T> {
        T::decode(self)
    }

    /// Nothing is reserved for `count` items, so a false count costs no more memory than the bytes that are there.
    fn read_many<T: Decode>(&mut self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|_| self.read()).collect()
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        let count: u64 = self.read()?;
        if count > limit as u64 {
            return Err(damaged(format!("it claims {count} {what}, and the limit is {limit}")));
        }
        Ok(count as usize)
    }

    fn text(&mut self, what: &str, limit: usize) -> Result<String> {
        let len = self.count(what, limit)?;
        let text = String::from_utf8_lossy(self.take(len)?);
        self.replaced_text |= matches!(text, Cow::Owned(_));
        Ok(text.into_owned())
    }

    fn tensor_record(&mut self) -> Result<(TensorInfo, u64)> {
        let name = self.text("bytes in a tensor's name", MAX_NAME_BYTES)?;
        let rank = self.read::<u32>()? as usize;
        if rank > MAX_DIMS {
            return Err(damaged(format!("tensor {name} has {rank} dimensions, and the limit is {MAX_DIMS}")));
        }
        let mut dims =
            (0..rank).map(|_| self.count("values along a dimension", usize::MAX)).collect::<Result<Vec<_>>>()?;
        // A scalar has no dimensions in the file.
        dims.resize(rank.max(1), 1);
        let type_id = self.read()?;
        let ty = TensorType::from_id(type_id).ok_or_else(|| {
            Error::Unsupported(format!(
                "tensor {name} has type number {type_id}, which is retired, newer than this build or from a fork of \
                 ggml; use another quantisation of the model, such as Q4_K_M"
            ))
        })?;
        Ok((TensorInfo { name, dims, ty }, self.read()?))
    }
}

macro_rules! read_values {
    ($($variant:ident $rust:ident $id:literal),*) => {
        impl Reader<'_> {
            fn value(&mut self, type_id: u32) -> Result<Value> {
                match type_id {
                    $($id => self.read().map(Value::$variant),)*
                    ARRAY_ID => self.array(1).map(Value::Array),
                    _ => Err(damaged(format!("a metadata value has the unknown type {type_id}"))),
                }
            }

            fn array(&mut self, depth: usize) -> Result<Array> {
                if depth > MAX_NESTING {
                    return Err(damaged(format!("its arrays are nested past the limit of {MAX_NESTING} levels")));
                }
                let type_id: u32 = self.read()?;
                let count = self.count("items in an array", MAX_ARRAY_ITEMS)?;
                match type_id {
                    $($id => self.read_many(count).map(Array::$variant),)*
                    ARRAY_ID => (0..count).map(|_| self.array(depth + 1)).collect::<Result<_>>().map(Array::Nested),
                    _ => Err(damaged(format!("a metadata array has the unknown type {type_id}"))),
                }
            }
        }
    };
}
with_scalars!(read_values);

trait Decode: Sized {
    fn decode(reader: &mut Reader<'_>) -> Result<Self>;
}

macro_rules! decode_numbers {
    ($($rust:ty),*) => {$(
        impl Decode for $rust {
            fn decode(reader: &mut Reader<'_>) -> Result<Self> {
                Ok(Self::from_le_bytes(bytemuck::pod_read_unaligned(reader.take(size_of::<Self>())?)))
            }
        }
    )*};
}
decode_numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Decode for bool {
    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(reader.read::<u8>()? != 0)
    }
}

impl Decode for String {
    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        reader.text("bytes in a string", MAX_HEADER_BYTES)
    }
}
