//! What the sets of real instructions have in common.

/// Methods whose bodies are instructions of the set.
macro_rules! instructions {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` exists only where `detect` found these instructions, and they touch no memory.
            unsafe { $body }
        }
    )*};
}

/// Calls `$work` inside a function that is compiled for `$features`.
macro_rules! enter {
    ($features:literal, $work:ident) => {{
        #[target_feature(enable = $features)]
        #[inline(never)]
        fn entered<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the caller holds a value that exists only where `detect` found these features.
        unsafe { entered($work) }
    }};
}

pub(super) use {enter, instructions};
