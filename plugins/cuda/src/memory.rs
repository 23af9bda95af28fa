//! Memory on the device, which is counted against a limit, and host memory that the device can reach.

use std::cell::Cell;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use cudarc::driver::sys;

use crate::Result;
use crate::driver::{Address, call, checked, out_of_memory};

/// The driver hands out memory in pieces of this size, and packs smaller allocations into shared ones.
pub const GRANULE: usize = 2 << 20;

/// What an allocation takes of the device's memory. The last granule of small ones is left to the reserve.
pub fn footprint(bytes: usize) -> usize {
    if bytes > GRANULE / 2 {
        bytes.next_multiple_of(GRANULE)
    } else {
        GRANULE / (GRANULE / bytes.max(512).next_multiple_of(512))
    }
}

/// The bytes that the plugin may allocate, and those that it has.
#[derive(Default)]
pub struct Account {
    pub limit: Cell<usize>,
    pub used: Cell<usize>,
    pub peak: Cell<usize>,
}

impl Account {
    pub fn left(&self) -> usize {
        self.limit.get().saturating_sub(self.used.get())
    }
}

#[derive(Default)]
pub struct Memory {
    pub start: Address,
    pub bytes: usize,
    account: Option<Rc<Account>>,
}

impl Memory {
    /// It holds anything.
    pub fn new(account: &Rc<Account>, bytes: usize) -> Result<Self> {
        if footprint(bytes) > account.left() {
            return Err(out_of_memory());
        }
        let mut start = 0;
        call!(cuMemAlloc_v2(&mut start, bytes.max(1)))?;
        account.used.update(|used| used + footprint(bytes));
        account.peak.update(|peak| peak.max(account.used.get()));
        Ok(Self { start, bytes, account: Some(Rc::clone(account)) })
    }

    /// It frees nothing, and is of use only while the whole lives.
    pub fn part(&self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { start: self.start + offset as Address, bytes, account: None }
    }
}

// Freeing fails only after a fault, which has been reported.

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(account) = &self.account {
            let _ = call!(cuMemFree_v2(self.start));
            account.used.update(|used| used - footprint(self.bytes));
        }
    }
}

/// Host memory that copies read directly, and that kernels can use at [`Self::address`].
#[derive(Default)]
pub struct Pinned {
    start: Option<NonNull<u8>>,
    pub bytes: usize,
    pub address: Address,
}

impl Pinned {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        call!(cuMemHostAlloc(&mut start, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(0, bytes) };
        let mut pinned = Self { start: NonNull::new(start.cast()), bytes, address: 0 };
        call!(cuMemHostGetDevicePointer_v2(&mut pinned.address, start, 0)).map(|()| pinned)
    }

    /// Not to be used while the device reads or writes it.
    pub fn contents(&mut self) -> &mut [u8] {
        // SAFETY: `new` allocated and initialised these bytes.
        self.start.map_or(&mut [], |start| unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.bytes) })
    }

    /// For parts that the device is not using, while it uses others.
    pub fn as_ptr<T>(&self) -> *mut T {
        self.start.map_or(null_mut(), |start| start.as_ptr().cast())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(start) = self.start {
            let _ = call!(cuMemFreeHost(start.as_ptr().cast()));
        }
    }
}

/// The host's own memory, locked in place so that copies read it directly, at the link's full rate.
pub struct Locked(*mut std::ffi::c_void);

impl Locked {
    /// # Safety
    /// The range must stay mapped for as long as the result lives.
    pub unsafe fn new(start: *const std::ffi::c_void, bytes: usize) -> Result<Self> {
        call!(cuMemHostRegister_v2(start.cast_mut(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP))
            .map(|()| Self(start.cast_mut()))
    }

    /// Where kernels find a byte of the host's, if it is locked.
    pub fn address_of(at: *const u8) -> Option<Address> {
        let mut address = 0;
        call!(cuMemHostGetDevicePointer_v2(&mut address, at.cast_mut().cast(), 0)).ok().map(|()| address)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = call!(cuMemHostUnregister(self.0));
    }
}
