use kvlodge_cache::{BlockEvent, Name, PrefixLookup};
use rustc_hash::FxHashSet;

use crate::directory::MOST_TOLD;
use crate::{Candidate, Directory, Load, News, choose};

fn name(number: u64) -> Name {
    let hash = blake3::hash(&number.to_le_bytes());
    Name(std::array::from_fn(|index| hash.as_bytes()[index]))
}

fn lookup(blocks: u64) -> PrefixLookup {
    let names = (0..blocks).map(name).collect();
    let prompt_tokens = blocks as usize * 16 + 5;
    PrefixLookup {
        points: None,
        names,
        block_size: 16,
        prompt_tokens,
        held: 0,
        held_everywhere: 0,
        is_pool_full: false,
        forgotten: 0,
        key: None,
    }
}

#[test]
fn held_tokens_are_weighed_against_queue_and_share() {
    let load = |queued_tokens, recent_requests| Load { queued_tokens, streams: 0, recent_requests };
    let own = Candidate { id: 0, held: 0, load: load(0, 100.0) };
    let choice = |(held, load)| choose(&lookup(100), &[own, Candidate { id: 1, held, load }]);
    assert_eq!(choice((0, load(0, 100.0))), 0);
    assert_eq!(choice((1500, load(1000, 100.0))), 1);
    assert_eq!(choice((1500, load(2000, 100.0))), 0);
    assert_eq!(choice((1500, load(0, 130.0))), 1);
    assert_eq!(choice((1600, load(0, 280.0))), 0);
}

#[test]
fn all_replicas_send_a_prefix_that_several_hold_to_the_same_one() {
    let mut homes = FxHashSet::default();
    for blocks in 1..20 {
        let chosen = [0, 1, 2].map(|receiver| {
            let held = |id| blocks as usize * 16 + if id == receiver { 4 } else { 0 };
            let mut replicas = [0, 1, 2].map(|id| Candidate { id, held: held(id), load: Load::default() });
            replicas.rotate_left(receiver as usize);
            replicas[choose(&lookup(blocks), &replicas)].id
        });
        assert_eq!(chosen, [chosen[0]; 3]);
        homes.insert(chosen[0]);
    }
    assert_eq!(homes.len(), 3);
}

#[test]
fn so_they_do_a_prompt_of_exactly_one_block() {
    let lookup = PrefixLookup { prompt_tokens: 16, ..lookup(1) };
    let chosen = [0, 1, 2].map(|receiver| {
        let mut replicas = [0, 1, 2].map(|id| Candidate { id, held: 15, load: Load::default() });
        replicas.rotate_left(receiver);
        replicas[choose(&lookup, &replicas)].id
    });
    assert_eq!(chosen, [chosen[0]; 3]);
}

#[test]
fn in_full_pools_a_conversation_returns_to_where_it_began_unless_that_replica_is_busy() {
    let choice = |lookup: &PrefixLookup, receiver: usize, held: usize, busy: Option<u64>| {
        let load = |id| Load { queued_tokens: if busy == Some(id) { 1000 } else { 0 }, ..Load::default() };
        let mut replicas = [0, 1, 2].map(|id| Candidate { id, held, load: load(id) });
        replicas.rotate_left(receiver);
        replicas[choose(lookup, &replicas)].id
    };
    let [first_turn, later_turn] = [50, 80].map(|blocks| PrefixLookup { is_pool_full: true, ..lookup(blocks) });
    let mut homes = FxHashSet::default();
    for system_prompt in (0..20).map(|blocks| blocks * 16) {
        let home = choice(&first_turn, 0, system_prompt, None);
        homes.insert(home);
        for receiver in 0..3 {
            assert_eq!(choice(&later_turn, receiver, system_prompt, None), home);
            assert_ne!(choice(&later_turn, receiver, system_prompt, Some(home)), home);
            assert_eq!(choice(&lookup(80), receiver, system_prompt, None), receiver as u64);
        }
    }
    assert_eq!(homes.len(), 3);
}

#[test]
fn a_key_keeps_requests_together_but_yields_to_held_blocks() {
    let mut homes = FxHashSet::default();
    for key in 0..20 {
        let choice = |blocks, receiver, holder| {
            let held = |id| if holder == Some(id) { 32 } else { 0 };
            let mut replicas = [0, 1, 2].map(|id| Candidate { id, held: held(id), load: Load::default() });
            replicas.rotate_left(receiver);
            replicas[choose(&PrefixLookup { key: Some(name(key)), ..lookup(blocks) }, &replicas)].id
        };
        let home = choice(10, 0, None);
        homes.insert(home);
        assert_eq!([choice(20, 1, None), choice(30, 2, None)], [home; 2]);
        assert_eq!(choice(10, 0, Some(1)), 1);
    }
    assert_eq!(homes.len(), 3);
}

#[test]
fn one_key_on_every_request_does_not_load_one_replica() {
    let lookup = PrefixLookup { key: Some(name(7)), ..lookup(100) };
    let mut replicas = [0, 1, 2, 3].map(|id| Candidate { id, held: 0, load: Load::default() });
    for _ in 0..400 {
        replicas.rotate_left(1);
        replicas[choose(&lookup, &replicas)].load.recent_requests += 1.0;
    }
    let most = replicas.iter().map(|replica| replica.load.recent_requests).fold(0.0, f64::max);
    assert!((110.0..130.0).contains(&most), "{most}");
}

#[test]
fn the_last_change_to_a_block_is_the_one_told() {
    let mut directory = Directory::default();
    let stored = |number| BlockEvent::Stored(name(number));
    let removed = |number| BlockEvent::Removed(name(number));
    directory.apply(&News::of(&[stored(0), stored(1), stored(2), removed(2), removed(1), stored(1)], 100));
    assert_eq!(directory.held(&lookup(10)), 32);
}

#[test]
fn a_huge_pool_tells_of_a_bounded_sample() {
    let pool = 4 * MOST_TOLD;
    let events: Vec<_> = (0..pool as u64).map(name).map(BlockEvent::Stored).collect();
    let mut directory = Directory::default();
    directory.apply(&News::of(&events, pool));
    assert!(directory.as_news().gained.len() < MOST_TOLD * 11 / 10);
    assert!(directory.held(&lookup(500)) > 480 * 16);
}
