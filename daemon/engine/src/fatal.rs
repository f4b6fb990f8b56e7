//! A panic in the engine ends the process, which would otherwise look healthy and hang or answer wrongly.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

/// Ends the process if a panic drops it.
pub(crate) struct Tripwire;

impl Drop for Tripwire {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::exit(101);
        }
    }
}

/// Any thread can run the scheduler's code under this lock, and most of them outlive their panics.
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    /// First, so that no other thread gets the lock on half-changed accounts.
    _tripwire: Tripwire,
    value: parking_lot::MutexGuard<'a, T>,
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { _tripwire: Tripwire, value: self.0.lock() }
    }

    pub fn try_lock_for(&self, timeout: Duration) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock_for(timeout).map(|value| MutexGuard { _tripwire: Tripwire, value })
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
