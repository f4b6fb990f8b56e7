use std::time::Duration;

use kvlodge_simulator::{Fleet, Order, Replayed, TracedPrompt, replay};

use crate::traces::{Maker, single};

fn cached(trace: &[TracedPrompt], blocks: usize, order: Order) -> f64 {
    replay(trace, single(blocks, order)).cached_tokens as f64
}

#[test]
fn a_replay_counts_tokens_to_the_end_of_each_prompt() {
    let prompt =
        |tokens, block_ids: &[u64]| TracedPrompt { tokens, block_ids: block_ids.to_vec(), ..TracedPrompt::default() };
    let trace = [
        prompt(25, &[1, 2, 3]),
        prompt(25, &[1, 2, 3]),
        prompt(20, &[1, 4]),
        prompt(40, &[1, 2, 5, 6]),
        prompt(25, &[1, 2, 3]),
        prompt(0, &[]),
    ];
    let lru = |blocks| replay(&trace, Fleet { block_tokens: 10, ..single(blocks, Order::Lru) });
    let Replayed { prompt_tokens, cached_tokens, refused, .. } = lru(3);
    assert_eq!((prompt_tokens, cached_tokens, refused), (135, 24 + 10 + 20, 1));
    assert_eq!(lru(99).cached_tokens, 24 + 10 + 20 + 24);
}

#[test]
fn learned_eviction_is_never_much_worse_than_lru() {
    let mut maker = Maker::new(1);
    let changing = [maker.conversations(0.2, 400.0), maker.recency(), maker.pairs(30), maker.library(300, 2)];
    let traces = [
        ("short chats", maker.conversations(0.4, 100.0)),
        ("long chats", maker.conversations(0.9, 30.0)),
        ("slow chats", maker.conversations(0.7, 400.0)),
        ("a library", maker.library(1000, 1)),
        ("a changing library", maker.library(200, 10)),
        ("recency", maker.recency()),
        ("pairs", maker.pairs(100)),
        ("rounds", maker.rounds(100)),
        ("changing traffic", changing.into_iter().flatten().collect()),
    ];
    let mut losses = Vec::new();
    for (name, trace) in &traces {
        for blocks in [100, 300, 1000, 3000] {
            let [learned, lru] = [Order::Learned, Order::Lru].map(|order| cached(trace, blocks, order));
            println!("{name}, {blocks} blocks: {:.3} times LRU", learned / lru);
            losses.extend((learned < 0.98 * lru).then_some((name, blocks, learned / lru)));
        }
    }
    assert_eq!(losses, []);
}

#[test]
fn a_loop_that_is_a_little_too_large_is_mostly_reused_at_any_pace() {
    for milliseconds in [0, 10, 1000, 1100, 1200, 60_000] {
        let prompt = |request: u64| TracedPrompt {
            arrival: Duration::from_millis(request * milliseconds),
            tokens: 1000,
            block_ids: (0..63).map(|block| request % 22 * 63 + block).collect(),
            ..TracedPrompt::default()
        };
        let trace: Vec<_> = (0..22 * 12).map(prompt).collect();
        let fleet = Fleet { block_tokens: 16, ..single(1280, Order::Learned) };
        let [learning, all] = [&trace[..22 * 2], &trace].map(|trace| replay(trace, fleet).cached_tokens);
        assert!(all - learning > 22 * 10 * 850, "{milliseconds} ms apart, {} tokens are reused", all - learning);
    }
}

#[test]
fn learned_eviction_keeps_more_of_a_small_pool_and_the_optimal_order_keeps_most() {
    let trace = Maker::new(2).library(1000, 1);
    let [lru, learned, optimal] = [Order::Lru, Order::Learned, Order::Optimal].map(|order| cached(&trace, 300, order));
    assert!(1.15 * lru < learned && learned < optimal, "{lru} {learned} {optimal}");
}
