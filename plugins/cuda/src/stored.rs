//! Copies one sublayer's state to and from the host's stored form: for the prompt cache, and for visitors.

use crate::arguments::{Convert, KV_BLOCK, MOST_PIECES};
use crate::compile::Library;
use crate::driver::{Address, Gpu};
use crate::kernel::{Kernel, Launch};
use crate::memory::Memory;
use crate::state::State;
use crate::sublayer::{Body, Limits, Place, Sublayer};
use crate::{Failure, Result, abi, sublayers};

/// Pieces are converted this many bytes at a time, or singly if they are larger.
const STAGING_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToHost,
    ToDevice,
}

/// The kernel that converts a sublayer's state, and the size of a piece on the host.
pub fn conversion_of(sublayer: &Sublayer, limits: &Limits) -> Option<(Kernel, usize)> {
    match &sublayer.body {
        _ if !sublayer.has_state() => None,
        Body::Attention(it) => Some((Kernel::ConvertCache(it.size, limits.kv_bytes), it.stored_bytes(limits.kv_bytes))),
        Body::Delta(it) => Some((Kernel::ConvertRecurrent(it.size, it.taps), it.state_bytes())),
        Body::Ffn(_) | Body::Experts(_) | Body::LayerInput(_) => None,
    }
}

/// The memory that [`Converter`] needs for this sublayer.
pub fn staging_bytes(sublayer: &Sublayer, limits: &Limits) -> usize {
    conversion_of(sublayer, limits).map_or(0, |(_, piece_bytes)| piece_bytes.max(STAGING_BYTES))
}

pub struct Converter<'a> {
    pub gpu: &'a Gpu,
    pub library: &'a Library,
    pub limits: &'a Limits,
    pub staging: &'a Memory,
}

impl Converter<'_> {
    /// Copies what `pieces` has of the blocks from `first_block` on, of a state that has `tokens` tokens.
    ///
    /// # Safety
    /// The pieces must be as the header describes.
    pub unsafe fn copy(
        &self,
        sublayer: &Sublayer,
        state: &State,
        (first_block, tokens): (usize, usize),
        pieces: &sublayers::Pieces,
        direction: Direction,
    ) -> Result<()> {
        let lacking = || Failure(abi::FAILED, format!("sublayer {} does not hold that state", sublayer.index));
        let (kernel, piece_bytes) = conversion_of(sublayer, self.limits).ok_or_else(lacking)?;
        // SAFETY: by the caller's promise.
        let on_host = unsafe { std::slice::from_raw_parts(pieces.starts, pieces.count as usize) };
        let (mut job, home) = (
            Convert {
                stored: self.staging.start,
                to_stored: (direction == Direction::ToHost).into(),
                ..Convert::default()
            },
            sublayer.home,
        );

        // Each piece's block, its place on the device, and its place on the host.
        let mut listed: Vec<(usize, Address, *mut u8)> = Vec::new();
        if let Body::Delta(delta) = &sublayer.body {
            (job.heads, job.value_heads) = (delta.heads() as u32, delta.job.value_heads);
            listed.push((0, Some(state.recurrent()).filter(|&start| start != 0).ok_or_else(lacking)?, on_host[0]));
        } else if let Body::Attention(attention) = &sublayer.body {
            job.heads = attention.job.kv_heads;
            let pages =
                state.pages.get(if sublayer.place == Place::Visitor { 0 } else { home.class }).ok_or_else(lacking)?;
            let addresses: Vec<Address> = pages.addresses().collect();
            for block in first_block.max(pieces.first as usize)..tokens.div_ceil(KV_BLOCK) {
                let page = block.checked_sub(pages.first).and_then(|index| addresses.get(index)).ok_or_else(lacking)?;
                listed.push((block, *page, on_host[block - pieces.first as usize]));
            }
        }

        for some in listed.chunks((self.staging.bytes / piece_bytes).min(MOST_PIECES)) {
            job.positions = (tokens - some[0].0 * KV_BLOCK) as u32;
            job.pieces.iter_mut().zip(some).for_each(|(piece, &(_, page, _))| *piece = page + home.offset as u64);
            let grid =
                if job.value_heads > 0 { [self.limits.processors, 1, 1] } else { [some.len(), job.heads as usize, 1] };
            let (launch, stream) = (Launch::new(kernel.clone(), grid, 256, &job), &self.gpu.main);
            if direction == Direction::ToHost {
                self.library.launch(stream, &launch)?;
            }
            for (staged, &(.., start)) in (self.staging.start..).step_by(piece_bytes).zip(some) {
                // SAFETY: by the caller's promise, each piece has this size, and those that are written are the plugin's alone.
                unsafe {
                    match direction {
                        Direction::ToHost => {
                            stream.download(std::slice::from_raw_parts_mut(start, piece_bytes), staged)?
                        }
                        Direction::ToDevice => stream.upload(staged, std::slice::from_raw_parts(start, piece_bytes))?,
                    }
                }
            }
            if direction == Direction::ToDevice {
                self.library.launch(stream, &launch)?;
            }
        }
        Ok(())
    }
}
