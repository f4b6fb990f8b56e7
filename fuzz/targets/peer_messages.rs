#![cfg_attr(fuzzing, no_main)]

kvlodge_fuzz::target!(peer_messages, json);
