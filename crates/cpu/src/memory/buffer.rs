//! Aligned memory: growable buffers, and huge-page arenas.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use widelane_base::{Error, Result};
use widelane_kernels::layout::CACHE_LINE;

/// A slice that starts on a cache line and keeps its memory when it shrinks, so that passes do not allocate.
pub struct Buffer<T = f32> {
    /// Plain bytes, which the allocator zeroes by taking fresh pages. So each page's fault falls to the thread that first
    /// writes it, where aligned memory would all be cleared by the thread that asked.
    bytes: Vec<u8>,
    /// Where the first cache line starts within `bytes`.
    start: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { bytes: Vec::new(), start: 0, len: 0, element: PhantomData }
    }
}

impl<T: Pod> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        let mut copy = Self::default();
        copy.resized(self.len).copy_from_slice(self);
        copy
    }
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(len: usize) -> Self {
        let mut buffer = Self::default();
        buffer.resized(len);
        buffer
    }

    /// Keeps the elements that remain. New ones are zeros or left over from earlier use.
    pub fn resized(&mut self, len: usize) -> &mut [T] {
        let (needed, room) = (len * size_of::<T>(), self.bytes.len().saturating_sub(CACHE_LINE));
        if needed > room {
            let mut bytes = vec![0; needed.max(2 * room).next_multiple_of(CACHE_LINE) + CACHE_LINE];
            let start = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
            let kept = &self.bytes[self.start..][..self.len * size_of::<T>()];
            bytes[start..][..kept.len()].copy_from_slice(kept);
            (self.bytes, self.start) = (bytes, start);
        }
        self.len = len;
        self
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self.len {
            0 => &[],
            len => bytemuck::cast_slice(&self.bytes[self.start..][..len * size_of::<T>()]),
        }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self.len {
            0 => &mut [],
            len => bytemuck::cast_slice_mut(&mut self.bytes[self.start..][..len * size_of::<T>()]),
        }
    }
}

/// Zeroed memory that starts on a huge page. A page is taken when it is first written, on the writer's NUMA node.
pub struct Arena {
    map: MmapRaw,
    len: usize,
}

impl Arena {
    pub const HUGE_PAGE: usize = 2 << 20;
    /// Aligning the start leaves at least this much of the mapping after the end.
    pub const LEAST_PAGE: usize = 4096;

    pub fn new(len: usize) -> Result<Self> {
        let map = MmapOptions::new().len(len + Self::HUGE_PAGE).map_anon().map_err(|source| Error::Io {
            context: format!("cannot reserve {} MB of memory", len.div_ceil(1_000_000)),
            source,
        })?;
        let map = MmapRaw::from(map);
        widelane_base::os::prefer_huge_pages(&map);
        Ok(Self { map, len })
    }

    pub fn start(&self) -> *mut u8 {
        let base = self.map.as_mut_ptr();
        base.wrapping_add(base.align_offset(Self::HUGE_PAGE))
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// A pointer that a parallel loop shares. Each use says why the tasks' ranges are disjoint.
pub struct SharedPtr<T>(*mut T);

// SAFETY: holding the pointer does nothing; each dereference is justified where it is made.
unsafe impl<T> Send for SharedPtr<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for SharedPtr<T> {}

impl<T> Clone for SharedPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SharedPtr<T> {}

impl<T> SharedPtr<T> {
    pub fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    pub fn at(self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset)
    }

    /// # Safety
    /// The range must be within the allocation, and used by nothing else while the slice lives.
    pub unsafe fn slice<'a>(self, offset: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset), len) }
    }
}
