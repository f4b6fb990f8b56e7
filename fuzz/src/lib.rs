//! What must hold of each parser, whatever its input. Each `check` panics if it does not.

mod families;
pub mod json;
pub mod manifests;
pub mod peer_messages;
pub mod quantities;
pub mod requests;
mod responses;
pub mod spill_records;
pub mod tool_calls;

use std::fs;
use std::path::Path;

/// The inputs that a target starts from.
pub fn seeds(target: &str) -> Vec<Vec<u8>> {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target)).unwrap();
    let mut paths: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().map(|path| fs::read(path).unwrap()).collect()
}

/// A target's program. Built without `cargo fuzz`, it checks the files that it is given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$name::check(input));

        #[cfg(not(fuzzing))]
        fn main() {
            std::env::args_os().skip(1).for_each(|file| $crate::$name::check(&std::fs::read(file).unwrap()));
        }
    };
    ($name:ident, json) => {
        $crate::target!($name);

        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], len: usize, most: usize, seed: u32| {
            use $crate::json::Mutator;
            static MUTATOR: std::sync::OnceLock<Mutator> = std::sync::OnceLock::new();
            let mutator = || Mutator::new(&$crate::seeds(stringify!($name)), libfuzzer_sys::fuzzer_mutate);
            MUTATOR.get_or_init(mutator).mutate(buffer, len, most, seed)
        });
    };
}
