//! A KV cache as a sequence's state.

use std::io::{self, Read};

use crate::cpu::{KV_BLOCK, KvCache};
use crate::model::state::{Access, State, damaged};
use crate::offload::Pieces;
use crate::{Error, Result};

/// The stored form is the number of the first block that is held (u32), and then the pages.
impl State for KvCache {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn can_go_back(&self, len: usize) -> bool {
        self.can_resume_at(len)
    }

    fn go_back(&mut self, len: usize) {
        self.truncate(len);
    }

    fn bytes_held(&self, _tokens: usize, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize {
        self.pages().filter(|&(address, _)| is_unseen(address)).map(|(_, page)| page.len()).sum()
    }

    fn first_piece_seen_from(&self, position: usize) -> usize {
        self.first_block_seen_from(position)
    }

    fn pieces(&mut self, access: Access) -> Result<Pieces<'_>> {
        match access {
            Access::Read => {}
            Access::Advance(positions) => self.prepare(positions)?,
            Access::Fill(blocks) => KvCache::restore(self, blocks, |_| Ok(()))?,
        }
        // SAFETY: a piece is a page, and those to be written have just been made this cache's alone.
        Ok(unsafe { Pieces::new(self.first_block(), self.page_starts()) })
    }

    fn store(&self, put: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        put(&(self.first_block() as u32).to_le_bytes())?;
        self.pages().try_for_each(|(_, page)| put(page))
    }

    fn restore(&mut self, tokens: usize, source: &mut dyn Read) -> io::Result<()> {
        let mut first_block = [0; 4];
        source.read_exact(&mut first_block)?;
        let blocks = u32::from_le_bytes(first_block) as usize..tokens.div_ceil(KV_BLOCK);
        let fill =
            |page: &mut [u8]| source.read_exact(page).map_err(|source| Error::Io { context: String::new(), source });
        KvCache::restore(self, blocks, fill).map_err(|error| match error {
            Error::Io { source, .. } => source,
            other => io::Error::other(other),
        })?;
        if self.can_resume_at(tokens) { Ok(()) } else { Err(damaged("a layer lacks some of its positions")) }
    }
}
