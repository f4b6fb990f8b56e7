//! Forgettings that are late, large, or meet a handover.

use std::task::Waker;

use kvlodge_backend::Shape;
use kvlodge_cache::{MissReason, Policy, SharedPrefix, Tenant};

use super::client::Ask;
use super::forget_checks::Whom;
use super::scenarios::{BLOCKS, answer, policy, spilling, text, world};
use super::tiers::{hand_over, stopping};
use super::world::World;
use crate::scheduler::erasures::ERASED_AT_ONCE;

fn user(name: &str) -> Whom {
    Whom { tenant: Tenant::Listed("a".into()), cache_salt: Some(Some(name.into())) }
}

fn ask(name: &str, tokens: usize) -> Ask {
    Ask { cache_salt: Some(name.into()), ..Ask::plain("a", text(1, tokens), 0) }
}

#[test]
fn a_late_record_erases_only_what_no_later_request_has_sent() {
    let shared_prefixes = vec![SharedPrefix { tokens: text(1, 32), tenants: None }];
    let mut world = world(Policy { shared_prefixes, ..policy(|_| {}) });
    answer(&mut world, ask("x", 160));
    answer(&mut world, ask("y", 160));
    let called = world.sent.tick();
    answer(&mut world, ask("x", 96));

    let record = world.record(&user("x"), called).unwrap();
    world.tell(&record);
    assert_eq!(answer(&mut world, ask("x", 160)), (96, MissReason::New));
    world.tell(&record);
    assert_eq!(answer(&mut world, ask("x", 160)).0, 159);
    assert_eq!(answer(&mut world, ask("y", 160)).0, 159);
}

#[test]
fn a_handover_brings_nothing_back_whenever_the_call_meets_it() {
    let (chain, wire) = stopping(policy(|_| {}), ask("x", 160));
    for steps_before_the_call in 0..16 {
        let mut receiver = spilling(policy(|_| {}));
        let _outcome = receiver.scheduler.accept_handover(chain.clone(), wire.clone());
        for step in 0..20 {
            if step == steps_before_the_call {
                receiver.tell(&receiver.record(&user("x"), chain.arrived + 1).unwrap());
            }
            receiver.scheduler.plan(&mut receiver.batch, Waker::noop());
            receiver.model.transfer(&mut receiver.batch, receiver.scheduler.tier.as_deref());
        }
        assert_eq!((receiver.holdings().len(), receiver.scheduler.has_work()), (0, false));
    }
    for (whom, until, taken) in [("x", chain.arrived + 1, 0), ("x", chain.arrived, 10), ("y", chain.arrived + 1, 10)] {
        let mut receiver = spilling(policy(|_| {}));
        receiver.tell(&receiver.record(&user(whom), until).unwrap());
        assert_eq!(hand_over(&mut receiver, &chain, wire.clone()), Ok(taken));
    }
}

#[test]
fn a_large_forgetting_takes_several_steps_and_is_confirmed_after_the_last() {
    let blocks = 3 * ERASED_AT_ONCE;
    let mut world = World::new(Shape { vocabulary: 3, blocks, block_size: 1 }, BLOCKS, BLOCKS);
    world.edit(policy(|terms| terms.limit_blocks = blocks));
    let cache = &mut world.scheduler.cache;
    for name in 0..blocks / BLOCKS {
        let content = kvlodge_cache::Content { tokens: text(1, BLOCKS), ..Default::default() };
        let mut chain = cache.open(&Tenant::Listed("a".into()), Some(&name.to_string()), content).unwrap();
        cache.set_arrival(&mut chain, 1);
        let (mut lease, _) = cache.acquire(&chain, cache.find(&chain, 0)).unwrap();
        cache.commit(&chain, &mut lease, BLOCKS);
        cache.release(&chain, lease);
        cache.close(chain);
    }

    let record = world.record(&Whom { cache_salt: None, ..user("") }, 2).unwrap();
    let mut answers = [(); 2].map(|()| world.scheduler.forget(&record).1);
    for left in [2 * ERASED_AT_ONCE, ERASED_AT_ONCE, 0] {
        let are_confirmed = answers.each_mut().map(|answer| answer.try_recv().unwrap().is_some());
        assert_eq!((world.holdings().len(), are_confirmed), (left, [left == 0; 2]));
        world.scheduler.plan(&mut world.batch, Waker::noop());
    }
}
