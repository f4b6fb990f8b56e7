#![cfg_attr(fuzzing, no_main)]

kvlodge_fuzz::target!(spill_records);
