//! What a device remembers of one sequence.

use std::ptr;
use std::sync::Arc;

use super::table::{checked, in_both};
use super::{Device, Pieces, abi};
use crate::Result;

pub struct DeviceState {
    pub(super) device: Arc<Device>,
    pub(super) state: *mut abi::State,
}

// SAFETY: the pointer is only passed to the plugin, under the device's lock.
unsafe impl Send for DeviceState {}
// SAFETY: likewise.
unsafe impl Sync for DeviceState {}

impl DeviceState {
    pub fn empty(device: &Arc<Device>) -> Result<Self> {
        Self::copy_of(device, ptr::null())
    }

    pub fn fork(&self) -> Result<Self> {
        Self::copy_of(&self.device, self.state)
    }

    fn copy_of(device: &Arc<Device>, source: *const abi::State) -> Result<Self> {
        let mut state = ptr::null_mut();
        // SAFETY: the device is open and locked, and the source is null or one of its live states.
        checked(|error| unsafe {
            in_both!(device.table, new_state)(device.handle().device, source, &mut state, error)
        })
        .map_err(|refusal| device.failed(refusal))?;
        Ok(Self { device: Arc::clone(device), state })
    }

    /// Fills the pieces of a host's state of `sublayer` from this one, which has `tokens` tokens.
    pub fn export(&self, sublayer: usize, tokens: usize, pieces: &Pieces<'_>) -> Result<()> {
        let (device, export) = (&self.device, self.device.second_version().export_state);
        // SAFETY: the device is open and locked, the state is live, and the pieces are lent.
        checked(|error| unsafe {
            export(device.handle().device, self.state, sublayer as u32, tokens as u32, &pieces.described(), error)
        })
        .map_err(|refusal| device.failed(refusal))
    }

    /// The reverse, into a state that has been in no pass.
    pub fn import(&mut self, sublayer: usize, tokens: usize, pieces: &Pieces<'_>) -> Result<()> {
        let (device, import) = (&self.device, self.device.second_version().import_state);
        // SAFETY: as in `export`.
        checked(|error| unsafe {
            import(device.handle().device, self.state, sublayer as u32, tokens as u32, &pieces.described(), error)
        })
        .map_err(|refusal| device.failed(refusal))
    }
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        // SAFETY: the device is open and locked, and the state is not used again.
        unsafe { in_both!(self.device.table, free_state)(self.device.handle().device, self.state) };
    }
}
