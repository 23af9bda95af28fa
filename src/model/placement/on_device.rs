//! What stands, in a sequence, for a state that the device holds; and storing such a state in the host's own form.

use std::any::Any;
use std::io::{self, Read};
use std::sync::Arc;

use crate::Result;
use crate::cpu::KV_BLOCK;
use crate::model::Sequence;
use crate::model::state::{Access, Blanks, Rewind, State};
use crate::model::sublayer::Sublayer;
use crate::offload::{Device, DeviceState, Pieces};

#[derive(Clone)]
pub struct OnDevice {
    device: Arc<Device>,
    /// What the host would start with.
    blank: Arc<dyn State>,
    rewind: Rewind,
    /// The blocks of positions before this one have left a window.
    first_block: usize,
    /// About what it takes there.
    fixed_bytes: usize,
    block_bytes: usize,
}

impl OnDevice {
    /// `None` if the sublayer keeps no state. `token_bytes` is the plugin's own figure.
    pub fn new(device: &Arc<Device>, sublayer: &Sublayer, token_bytes: u64, blanks: &mut Blanks) -> Option<Self> {
        let [empty, one_block] =
            [0, KV_BLOCK].map(|tokens| sublayer.body.state_bytes(tokens, KV_BLOCK, blanks.kv_type));
        Some(Self {
            device: Arc::clone(device),
            blank: sublayer.body.empty_state(blanks)?.into(),
            rewind: sublayer.body.rewind()?,
            first_block: 0,
            fixed_bytes: empty as usize,
            block_bytes: if device.takes_sublayers() { one_block - empty } else { token_bytes * KV_BLOCK as u64 }
                as usize,
        })
    }
}

impl State for OnDevice {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn can_go_back(&self, len: usize) -> bool {
        self.rewind != Rewind::Never && self.first_piece_seen_from(len) >= self.first_block
    }

    /// The device learns of it from the position of the next pass.
    fn go_back(&mut self, _len: usize) {}

    fn bytes_held(&self, tokens: usize, _: &mut dyn FnMut(usize) -> bool) -> usize {
        self.fixed_bytes + self.block_bytes * tokens.div_ceil(KV_BLOCK).saturating_sub(self.first_block)
    }

    /// Version 1 of the interface has a plugin keep every position of a window.
    fn first_piece_seen_from(&self, position: usize) -> usize {
        if self.device.takes_sublayers() { self.blank.first_piece_seen_from(position) } else { 0 }
    }

    /// The host has none to lend, and only notes what the device will let go of.
    fn pieces(&mut self, access: Access) -> Result<Pieces<'_>> {
        if let Access::Advance(positions) = access {
            self.first_block = self.first_piece_seen_from(positions.start);
        }
        Ok(Pieces::default())
    }

    /// Only a plugin of version 1 comes here, or to `restore`.
    fn store(&self, _: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        Err(not_storable())
    }

    fn restore(&mut self, _tokens: usize, _: &mut dyn Read) -> io::Result<()> {
        Err(not_storable())
    }
}

fn not_storable() -> io::Error {
    io::Error::other("this plugin's layers cannot be kept on disk; --offload-layers 0 keeps them on the host")
}

impl Sequence {
    /// Makes `copy` a KV cache on the host that equals a sublayer's. Its first `still_valid` positions already do.
    pub(in crate::model) fn copy_cache(
        &self,
        sublayer: usize,
        copy: &mut Option<Box<dyn State>>,
        still_valid: usize,
    ) -> Result<()> {
        let (tokens, state) = (self.tokens.len(), self.states[sublayer].as_deref().expect("the sublayer has a cache"));
        let Some((away, held)) = (state as &dyn Any).downcast_ref::<OnDevice>().zip(self.device.as_ref()) else {
            *copy = Some(state.fork());
            return Ok(());
        };
        let first_changed = still_valid / KV_BLOCK;
        let pieces = match copy {
            Some(copy) if first_changed >= away.first_block && copy.can_go_back(still_valid) => {
                copy.go_back(still_valid);
                copy.pieces(Access::Advance(still_valid..tokens))?.starting_at(first_changed)
            }
            _ => copy.insert(away.blank.fork()).pieces(Access::Fill(away.first_block..tokens.div_ceil(KV_BLOCK)))?,
        };
        held.export(sublayer, tokens, &pieces)
    }

    /// Gives each state's stored form to `put`, wherever the state is.
    pub(in crate::model) fn store_states(&self, put: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let tokens = self.tokens.len();
        for (sublayer, state) in
            self.states.iter().enumerate().filter_map(|(index, state)| Some((index, state.as_deref()?)))
        {
            let Some(away) = (state as &dyn Any).downcast_ref::<OnDevice>().filter(|it| it.device.takes_sublayers())
            else {
                state.store(put)?;
                continue;
            };
            let mut copy = away.blank.fork();
            // A sequence that has been in no pass has nothing there.
            if let Some(held) = &self.device {
                let blocks = away.first_block..tokens.div_ceil(KV_BLOCK);
                let pieces = copy.pieces(Access::Fill(blocks));
                pieces.and_then(|pieces| held.export(sublayer, tokens, &pieces)).map_err(io::Error::other)?;
            }
            copy.store(put)?;
        }
        Ok(())
    }

    /// The reverse, for an empty sequence that has been given its tokens.
    pub(in crate::model) fn restore_states(&mut self, source: &mut dyn Read) -> io::Result<()> {
        let tokens = self.tokens.len();
        for (sublayer, state) in
            self.states.iter_mut().enumerate().filter_map(|(index, state)| Some((index, state.as_deref_mut()?)))
        {
            let Some(away) =
                (state as &mut dyn Any).downcast_mut::<OnDevice>().filter(|it| it.device.takes_sublayers())
            else {
                state.restore(tokens, source)?;
                continue;
            };
            let mut copy = away.blank.fork();
            copy.restore(tokens, source)?;
            let pieces = copy.pieces(Access::Read).map_err(io::Error::other)?;
            let held =
                self.device.take().map_or_else(|| DeviceState::empty(&away.device), Ok).map_err(io::Error::other)?;
            self.device.insert(held).import(sublayer, tokens, &pieces).map_err(io::Error::other)?;
            away.first_block = pieces.first();
        }
        Ok(())
    }
}
