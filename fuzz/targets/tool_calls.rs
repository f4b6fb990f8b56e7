#![cfg_attr(fuzzing, no_main)]

kvlodge_fuzz::target!(tool_calls);
