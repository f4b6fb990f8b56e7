//! Zeroed, aligned memory on huge pages, and ways for threads to share it.

use std::ffi::c_void;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;
use rustix::mm::{self, MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;
pub(crate) const CACHE_LINE: usize = 64;

struct Mapping {
    address: *mut c_void,
    len: usize,
}

// SAFETY: a mapping is only an address range to give back; buffers do all the access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: each buffer in the range holds this mapping, so none is left.
        let _ = unsafe { mm::munmap(self.address, self.len) };
    }
}

/// One stretch of memory for many matrices, so that small ones also lie on huge pages.
pub struct Arena {
    mapping: Arc<Mapping>,
    /// Offsets in the mapping.
    next: AtomicUsize,
    end: usize,
}

impl Arena {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let len = bytes.checked_add(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing in use is replaced.
        let address = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        let start = address.addr().next_multiple_of(HUGE_PAGE) - address.addr();
        #[cfg(target_os = "linux")]
        // SAFETY: the range is inside the mapping, and this advice changes no contents. A refusal costs only speed.
        let _ = unsafe { mm::madvise(address.byte_add(start), bytes, mm::Advice::LinuxHugepage) };
        Ok(Self { mapping: Arc::new(Mapping { address, len }), next: start.into(), end: start + bytes })
    }

    /// # Panics
    ///
    /// When the arena was made too small.
    pub(crate) fn take<T: Pod>(&self, len: usize) -> Buffer<T> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= self.end).expect("the arena is too small");
        let offset = self.next.fetch_add(bytes.next_multiple_of(CACHE_LINE), Ordering::Relaxed);
        assert!(offset + bytes <= self.end, "the arena is too small");
        Buffer { start: self.mapping.address.wrapping_byte_add(offset).cast(), len, _mapping: self.mapping.clone() }
    }
}

/// A part of an arena that nothing else points into.
pub(crate) struct Buffer<T> {
    start: *mut T,
    len: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: a buffer owns its values, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Arena::new(len.saturating_mul(size_of::<T>()))?.take(len))
    }

    /// Wholly on huge pages, whose lines spread evenly over a core's cache.
    pub fn huge(len: usize) -> io::Result<Self> {
        Ok(Arena::new((len * size_of::<T>()).next_multiple_of(HUGE_PAGE))?.take(len))
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `take` gave this aligned range to this buffer alone, and zeros are valid for its `Pod` values.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// A slice that several tasks write, each its own parts.
pub(crate) struct Parts<'a, T> {
    start: *mut T,
    len: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` obliges its callers to keep threads apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrowed: PhantomData }
    }

    /// # Safety
    ///
    /// No other part that overlaps `range` may be in use.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.end - range.start) }
    }
}
