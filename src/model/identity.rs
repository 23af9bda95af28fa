//! Digests of all that a stored sequence depends on: the weights, the metadata, the layout and the arithmetic.

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::{Logits, Model, Step};
use crate::gguf::{Metadata, Tensor};
use crate::{Error, Result};

/// The two digests by which a model's files may be known. Nothing in either may change with a release.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    /// What new files carry. It takes the metadata in GGUF's own encoding.
    pub(super) current: [u8; 32],
    /// What the first release wrote. It takes the metadata as `Debug` prints it, which may differ between compilers for
    /// characters that Unicode has assigned lately, so it is only read.
    first_release: [u8; 32],
}

impl Identity {
    pub fn of(model: &Model) -> Result<Self> {
        let (probe, metadata) = (probe(model)?, model.file().metadata());
        let tensors: Result<Vec<_>> = model.file().tensors().par_iter().map(tensor_digest).collect();
        let tensors = tensors?.concat();
        let digest = |prefix: &str, metadata: &[u8]| {
            Sha256::new_with_prefix(prefix)
                .chain_update(&probe)
                .chain_update(metadata)
                .chain_update(&tensors)
                .finalize()
        };
        Ok(Self {
            current: digest("widelane identity 2", &metadata.encoded()).into(),
            first_release: digest("0.1.0", as_first_printed(metadata).as_bytes()).into(),
        })
    }

    /// Whether a file that carries `digest` is this model's.
    pub(super) fn accepts(&self, digest: [u8; 32]) -> bool {
        [self.current, self.first_release].contains(&digest)
    }

    /// What the name of a new file starts with.
    pub fn name_prefix(&self) -> String {
        name_prefix(&self.current)
    }

    /// Whether a file of this name may be this model's.
    pub fn owns(&self, file_name: &str) -> bool {
        [&self.current, &self.first_release].into_iter().any(|digest| file_name.starts_with(&name_prefix(digest)))
    }
}

fn name_prefix(digest: &[u8; 32]) -> String {
    digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The stored state after a few tokens. It stands for the arithmetic and the layout, so no one has to remember a number.
fn probe(model: &Model) -> Result<Vec<u8>> {
    let mut sequence = model.sequence();
    let tokens = [1, 2, 3].map(|token| token % model.vocabulary() as u32);
    let tokens = &tokens[..model.context().min(tokens.len())];
    model.forward(&mut [Step::new(&mut sequence, tokens, Logits::None)], &mut Vec::new())?;
    let (nobody, mut stored) = (Identity { current: [0; 32], first_release: [0; 32] }, Vec::new());
    sequence.write(&nobody, &mut stored).map_err(|error| Error::Unsupported(error.to_string()))?;
    Ok(stored)
}

fn as_first_printed(metadata: &Metadata) -> String {
    metadata.iter().map(|entry| format!("{entry:?}")).collect()
}

/// Reads through a small buffer, since mapping the whole file again would double the resident memory.
fn tensor_digest(tensor: &Tensor) -> Result<[u8; 32]> {
    let dims: Vec<String> = tensor.dims().iter().map(usize::to_string).collect();
    let mut digest = Sha256::new_with_prefix(format!("{} {} [{}]", tensor.name(), tensor.ty().name(), dims.join(", ")));
    let (len, mut buffer) = (tensor.bytes().len(), vec![0; 1 << 18]);
    for start in (0..len).step_by(buffer.len()) {
        let count = buffer.len().min(len - start);
        tensor.read_at(start, &mut buffer[..count])?;
        digest.update(&buffer[..count]);
    }
    Ok(digest.finalize().into())
}
