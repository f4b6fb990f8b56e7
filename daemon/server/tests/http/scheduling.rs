//! The settings that divide compute reach the engine, with no restart.
//!
//! Each outcome is impossible without its setting. A busy machine can hide it, so each is tried until it shows.

use std::cell::Cell;

use kvlodge_tests::{Daemon, Manifests, completion, eventually, merged, prompt};
use serde_json::json;

use crate::{COMPLETIONS, PROGRAM};

struct Trials {
    daemon: Daemon,
    seed: Cell<u32>,
}

impl Trials {
    fn cold_prompt(&self, len: u32) -> Vec<u32> {
        self.seed.set(self.seed.get() + 1);
        prompt(self.seed.get(), len)
    }

    /// How many tokens a stream gets while a prompt that fits the largest step is computed.
    fn tokens_during_a_prompt(&self) -> f64 {
        self.daemon.until_idle();
        let client = self.daemon.tenant("a");
        let long_answer = merged(completion(&self.cold_prompt(4)), json!({"max_tokens": 1000, "ignore_eos": true}));
        let mut stream = client.stream(COMPLETIONS, long_answer);
        stream.next().unwrap();
        let tokens = || self.daemon.metric("kvlodge_inter_token_seconds_count", &[]);
        let before = tokens();
        client.complete(&self.cold_prompt(500), json!({}));
        tokens() - before
    }

    /// Whether one tenant's prompt ends before another's that is shorter and began earlier.
    fn overtakes(&self, later: &str, earlier: &str) -> bool {
        self.daemon.until_idle();
        let answered = || self.daemon.metric("kvlodge_generated_tokens_total", &[("tenant", earlier)]);
        let before = answered();
        let _connection = self.daemon.tenant(earlier).begin(COMPLETIONS, completion(&self.cold_prompt(300)));
        let is_running = || self.daemon.cache()["running_requests"] != 0;
        eventually("the earlier prompt to begin", || (is_running() || answered() > before).then_some(()));
        self.daemon.tenant(later).complete(&self.cold_prompt(400), json!({}));
        is_running()
    }
}

#[test]
fn a_target_and_weights_apply_to_a_running_daemon() {
    let mut manifests = Manifests::new(128, json!({"a": {}, "b": {"weight": 1000}}));
    let trials = Trials { daemon: Daemon::start(PROGRAM, &manifests), seed: Cell::new(0) };
    eventually("b to overtake a", || trials.overtakes("b", "a").then_some(()));

    manifests.tenant("a")["weight"] = 1000.into();
    manifests.tenant("b")["weight"] = 1.into();
    trials.daemon.edit(&manifests);
    eventually("a to overtake b", || trials.overtakes("a", "b").then_some(()));

    manifests.model["scheduling"] = json!({"interTokenTarget": "1m"});
    trials.daemon.edit(&manifests);
    eventually("a prompt in one step", || (trials.tokens_during_a_prompt() <= 4.0).then_some(()));

    manifests.model["scheduling"] = json!({"interTokenTarget": "1ms"});
    trials.daemon.edit(&manifests);
    eventually("a prompt in many steps", || (trials.tokens_during_a_prompt() >= 25.0).then_some(()));
}
