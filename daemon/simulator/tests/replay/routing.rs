use std::time::Duration;

use kvlodge_simulator::{Fleet, Order, Replayed, Routing, TracedPrompt, replay};

use crate::traces::{Maker, single};

/// Conversations behind one system prompt.
fn conversations(system_blocks: u64, gap: Duration) -> Vec<TracedPrompt> {
    let mut trace = Maker::new(3).conversations(0.8, 60.0);
    for (index, prompt) in (0..).zip(&mut trace) {
        prompt.arrival = gap * index;
        prompt.tokens += system_blocks * 512;
        prompt.block_ids.splice(..0, u64::MAX - system_blocks..u64::MAX);
    }
    trace
}

fn spread(trace: &[TracedPrompt], replicas: usize, routing: Routing) -> Replayed {
    replay(trace, Fleet { replicas, routing, ..single(2400 / replicas, Order::Learned) })
}

#[test]
fn replicas_reuse_nearly_what_one_pool_does_and_share_the_requests() {
    for (replicas, system_blocks, gap) in [(3, 0, 1000), (3, 30, 1000), (8, 2, 20)] {
        let trace = conversations(system_blocks, Duration::from_millis(gap));
        let [one, many] = [1, replicas].map(|replicas| spread(&trace, replicas, Routing::Forwarding));
        println!("{one:?}\n{many:?}");
        assert!(many.cached_tokens * 10 >= one.cached_tokens * 9, "{many:?} against {one:?}");
        assert!(many.most_requests * replicas * 2 <= trace.len() * 3, "{many:?}");
    }
}

#[test]
fn without_forwarding_they_do_not() {
    let trace = conversations(0, Duration::from_secs(1));
    let [random, one] = [3, 1].map(|replicas| spread(&trace, replicas, Routing::Random));
    assert!(random.cached_tokens * 10 < one.cached_tokens * 7);
    assert_eq!((random.forwarded, random.copied_tokens, random.names_told), (0, 0, 0));
}
