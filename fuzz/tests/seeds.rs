//! Keeps the targets working between runs of the fuzzer.

macro_rules! seeds_pass {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            let seeds = kvlodge_fuzz::seeds(stringify!($target));
            assert!(!seeds.is_empty());
            seeds.iter().for_each(|seed| kvlodge_fuzz::$target::check(seed));
        }
    )*};
}

seeds_pass!(manifests, peer_messages, quantities, requests, spill_records, tool_calls);
