//! How a model is loaded. Only the KV type, an inexact plugin and, with LongRoPE, the context change its logits.

use std::path::PathBuf;

use crate::cpu::{Isa, KvType};
use crate::offload::{OffloadOptions, Opening};
use crate::{Error, Result};

const MOST_THREADS: usize = 1024;
const LARGEST_BATCH: usize = 1 << 14;
const LONGEST_CONTEXT: usize = 1 << 24;

/// Options for [`Model::load`](crate::Model::load). Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Threads for both phases; by default, [`Threads::detect`](crate::report::Threads::detect).
    pub threads: Option<usize>,
    /// The most tokens in a sequence; by default, what the model was trained on, as far as memory allows.
    pub context: Option<usize>,
    /// The most tokens in one forward pass. See also [`OffloadOptions::grows_batch`].
    pub batch: usize,
    /// The widest instruction set to use; by default, the best that the host has.
    pub isa: Option<Isa>,
    /// Whether to time the kernels where several qualify, rather than take the widest.
    pub time_kernels: bool,
    /// How keys and values are kept.
    pub kv_type: KvType,
    /// The bytes of memory to plan for; by default, what the system and the cgroup have free.
    pub memory_limit: Option<u64>,
    /// What goes to another device.
    pub offload: OffloadOptions,
    /// Whether to load draft blocks, with which answers speculate. True by default.
    pub drafts: bool,
    /// A file of draft blocks, such as an `mtp-` file or a Gemma 4 assistant, in place of any that the model's file has.
    pub draft_file: Option<PathBuf>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            threads: None,
            context: None,
            batch: 512,
            isa: None,
            time_kernels: true,
            kv_type: KvType::F16,
            memory_limit: None,
            offload: OffloadOptions::default(),
            drafts: true,
            draft_file: None,
        }
    }
}

impl LoadOptions {
    /// What a device is opened with, for a model of this `width`.
    pub(super) fn opening(&self, width: usize) -> Opening<'_> {
        let OffloadOptions { device, memory_limit, .. } = &self.offload;
        Opening {
            name: device.as_deref(),
            width,
            batch: self.batch,
            kv_type: self.kv_type,
            memory_limit: *memory_limit,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let counts = [
            ("threads", self.threads, MOST_THREADS),
            ("batch", Some(self.batch), LARGEST_BATCH),
            ("context", self.context, LONGEST_CONTEXT),
        ];
        if self.offload.memory_limit == Some(0) {
            return Err(Error::BadInput(
                "the limit on the device's memory is 0; --offload none uses no device".to_owned(),
            ));
        }
        for (name, count, most) in counts {
            if let Some(count) = count.filter(|count| !(1..=most).contains(count)) {
                return Err(Error::BadInput(format!("{name} must be from 1 to {most}, not {count}")));
            }
        }
        Ok(())
    }
}
