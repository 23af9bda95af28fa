//! Memory that ends at a guard page, so that a kernel that overruns it crashes the test.

use memmap2::MmapMut;

/// At least the page size of every system.
const GUARD: usize = 64 << 10;

pub struct Guarded {
    map: MmapMut,
    start: usize,
}

impl Guarded {
    pub fn copy_of<T: bytemuck::Pod>(values: &[T]) -> Self {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let end = bytes.len().next_multiple_of(GUARD);
        let mut map = MmapMut::map_anon(end + GUARD).unwrap();
        map[end - bytes.len()..end].copy_from_slice(bytes);
        #[cfg(unix)]
        // SAFETY: the range is whole pages of this mapping, and no slice is made of them from here on.
        assert_eq!(unsafe { libc::mprotect(map.as_mut_ptr().add(end).cast(), GUARD, libc::PROT_NONE) }, 0);
        Self { map, start: end - bytes.len() }
    }

    pub fn pointer<T>(&mut self) -> *mut T {
        self.map.as_mut_ptr().wrapping_add(self.start).cast()
    }

    pub fn values<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        let end = self.map.len() - GUARD;
        bytemuck::cast_slice_mut(&mut self.map[self.start..end])
    }
}
