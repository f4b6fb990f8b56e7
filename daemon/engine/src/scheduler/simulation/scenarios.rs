//! Situations whose right outcome is one exact figure.

use std::time::Duration;

use kvlodge_backend::{Shape, Token};
use kvlodge_cache::{MissReason, Policy, SharedPrefix, Terms};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::client::Ask;
use super::world::World;
use crate::Rejection;

const BLOCKS: usize = 64;

fn policy(change: impl Fn(&mut Terms)) -> Policy {
    let mut terms = Terms { salt: [1; 32], guaranteed_blocks: 0, limit_blocks: BLOCKS, ttl: None };
    change(&mut terms);
    let tenants = ["a", "b"].map(|name| (name.to_owned(), terms.clone())).into();
    Policy { tenants, adapters: vec![[7; 32]], ..Policy::default() }
}

fn world(policy: Policy) -> World {
    let mut world = World::new(Shape { vocabulary: 3, blocks: BLOCKS, block_size: 16 }, 4096, 64);
    world.edit(policy);
    world
}

fn text(seed: u64, len: usize) -> Vec<Token> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(0..3)).collect()
}

fn answer(world: &mut World, ask: Ask) -> (usize, MissReason) {
    let ear = world.submit(ask);
    world.drain();
    let admission = ear.lock().admission.unwrap();
    (admission.cached_tokens, admission.miss_reason)
}

#[test]
fn prefixes_that_arrive_together_are_computed_once_for_each_tenant() {
    let mut world = world(policy(|_| {}));
    for tenant in ["a", "b"].repeat(5) {
        world.submit(Ask::plain(tenant, text(1, 300), 1));
    }
    world.drain();
    assert_eq!(world.model.computed_tokens, 2 * (300 + 4));
}

#[test]
fn choices_share_one_prefill() {
    let mut world = world(policy(|_| {}));
    answer(&mut world, Ask { choices: 16, ..Ask::plain("a", text(1, 300), 1) });
    assert_eq!(world.model.computed_tokens, 300 + 15);
}

#[test]
fn a_shared_prefix_is_computed_once_for_all() {
    let shared_prefixes = vec![SharedPrefix { tokens: text(1, 100), tenants: None }];
    let mut world = world(Policy { shared_prefixes, ..policy(|_| {}) });
    for (tenant, cache_salt) in [("a", None), ("b", None), ("b", Some("x".into()))] {
        world.submit(Ask { cache_salt, ..Ask::plain(tenant, text(1, 110), 1) });
    }
    world.drain();
    assert_eq!(world.model.computed_tokens, 100 + 3 * 10);
}

#[test]
fn a_backlog_does_not_delay_another_tenant() {
    let mut world = world(policy(|_| {}));
    for seed in 0..50 {
        world.submit(Ask::plain("a", text(seed, 400), 1));
    }
    world.plan();
    let ear = world.submit(Ask::plain("b", text(99, 8), 1));
    world.compute();
    assert_eq!(world.run_until(|_| ear.lock().outcome.is_some()), 1);
}

#[test]
fn a_full_queue_refuses_its_own_tenant_alone() {
    let mut world = world(policy(|_| {}));
    let mut submit = |tenant| world.scheduler.submit(Ask::plain(tenant, vec![1], 1).request().0);
    assert!((0..256).all(|_| submit("a").is_ok()));
    assert_eq!(submit("a"), Err(Rejection::QueueFull { limit: 256 }));
    assert_eq!(submit("b"), Ok(()));
}

#[test]
fn a_miss_is_explained_from_the_tenants_own_history() {
    let mut world = world(policy(|terms| terms.ttl = Some(Duration::from_secs(60))));
    let ask = || Ask::plain("a", text(1, 100), 1);
    assert_eq!(answer(&mut world, ask()), (0, MissReason::New));
    assert_eq!(answer(&mut world, ask()), (99, MissReason::None));
    assert_eq!(answer(&mut world, Ask { scores_prompt: true, ..ask() }), (0, MissReason::Scored));
    assert_eq!(answer(&mut world, Ask { adapter: Some(([7; 32], None)), ..ask() }), (0, MissReason::Adapter));
    let dated = Ask { prompt: [vec![(text(1, 1)[0] + 1) % 3; 5], text(1, 100)].concat(), ..ask() };
    assert_eq!(answer(&mut world, dated.clone()), (0, MissReason::PrefixChanged));
    assert_eq!(answer(&mut world, Ask { cache_salt: Some("x".into()), ..dated.clone() }), (0, MissReason::New));
    assert_eq!(answer(&mut world, Ask::plain("b", dated.prompt, 1)), (0, MissReason::New));

    let pictured = |image| Ask { image: Some((20..90, image)), cache_salt: Some("y".into()), ..ask() };
    answer(&mut world, pictured(1));
    assert_eq!(answer(&mut world, pictured(2)), (20, MissReason::Media));

    world.wait(Duration::from_secs(60));
    assert_eq!(answer(&mut world, ask()), (0, MissReason::Expired));
    answer(&mut world, Ask::plain("b", text(2, BLOCKS * 16), 0));
    assert_eq!(answer(&mut world, ask()), (0, MissReason::Evicted));
    world.edit(policy(|terms| terms.limit_blocks = 2));
    world.edit(policy(|_| {}));
    assert_eq!(answer(&mut world, ask()), (32, MissReason::Limit));
    world.edit(policy(|terms| terms.salt = [2; 32]));
    assert_eq!(answer(&mut world, ask()), (0, MissReason::New));
}
