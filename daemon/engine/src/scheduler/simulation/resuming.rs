//! Where requests resume, with a recurrent state and with a window.

use std::time::Duration;

use kvlodge_backend::{Shape, States, Token, Window};
use kvlodge_cache::{MissReason, Policy, SharedPrefix, Tenant, Terms};

use super::client::Ask;
use super::scenarios::{answer, policy, text};
use super::world::World;

const RECURRENT: States = States { state_blocks: 6, window: None };
const WINDOWED: States = States { state_blocks: 0, window: Some(Window { tokens: 32, blocks: 5 }) };
/// Every turn begins with it. A template that rewrites an answer changes the last token.
const HEADER: [Token; 3] = [2, 2, 0];
const ANSWER_TOKENS: usize = 40;

fn world_of(states: States, blocks: usize) -> World {
    let mut world = World::with_states(Shape { vocabulary: 3, blocks, block_size: 16 }, states, 4096, 256);
    world.edit(policy(|terms| terms.limit_blocks = blocks));
    world
}

/// With one of these seeds for each turn. The answer's own turn follows them.
fn chat(turns: &[u64]) -> Ask {
    let mut ask = Ask::plain("a", Vec::new(), ANSWER_TOKENS);
    ask.turn_starts.push(0);
    ask.prompt.extend(HEADER);
    turns.iter().fold(ask, |ask, seed| with_turn(ask, *seed))
}

/// Ends the open turn with some text, and opens the next.
fn with_turn(mut ask: Ask, seed: u64) -> Ask {
    ask.prompt.extend(text(seed, 100));
    ask.turn_starts.push(ask.prompt.len());
    ask.prompt.extend(HEADER);
    ask
}

/// Returns the conversation with its answer.
fn run(world: &mut World, ask: Ask) -> Ask {
    answer(world, ask);
    world.answered.pop().unwrap()
}

/// Each row of the table: a request that follows two turns of a conversation, and the tokens that it reuses.
fn assert_rows(prepare: impl Fn(&mut World), states: States) {
    type Row = fn(Ask, Ask) -> (Ask, usize);
    let rows: [Row; 6] = [
        |asked, _| (asked.clone(), asked.prompt.len() - 1),
        // The answer's last token was never computed.
        |_, answered| (with_turn(answered.clone(), 9), answered.prompt.len() - 1),
        |mut asked, _| {
            let start = asked.prompt.len() - HEADER.len();
            asked.prompt[start + 1] = 1;
            (with_turn(asked, 9), start)
        },
        |asked, _| (chat(&[1, 9]), asked.turn_starts[1]),
        |mut asked, _| {
            asked.turn_starts.pop();
            let start = *asked.turn_starts.last().unwrap();
            asked.prompt.truncate(start + HEADER.len());
            (with_turn(asked, 9), start)
        },
        |asked, _| (chat(&[1, 2]), asked.turn_starts[2]),
    ];
    for (index, row) in rows.iter().enumerate() {
        let mut world = world_of(states, 600);
        let first = run(&mut world, chat(&[1, 2]));
        let asked = with_turn(with_turn(first, 3), 4);
        let answered = run(&mut world, asked.clone());
        prepare(&mut world);
        let (ask, least) = row(asked, answered);
        let (cached, reason) = answer(&mut world, ask);
        assert!((least..least + 16).contains(&cached), "row {index} reuses {cached} tokens, not {least}");
        assert_ne!(reason, MissReason::State);
    }
}

#[test]
fn a_conversation_resumes_from_its_snapshots() {
    assert_rows(|_| {}, RECURRENT);
}

/// Lowers the limit by eight blocks of tokens' windowed KV, and raises it again.
fn drop_what_is_behind_windows(world: &mut World) {
    let held = |world: &World| world.scheduler.cache.report().tenants[0].retained;
    let behind = 8 * WINDOWED.window.unwrap().blocks;
    let tokens_before = world.holdings().len();
    let limit = held(world) - behind;
    world.edit(policy(|terms| terms.limit_blocks = limit));
    assert_eq!((held(world), world.holdings().len()), (limit, tokens_before));
    world.edit(policy(|terms| terms.limit_blocks = 600));
}

#[test]
fn what_lies_behind_a_window_goes_before_the_windows_where_requests_resume() {
    assert_rows(drop_what_is_behind_windows, WINDOWED);
}

fn sharing(tokens: usize, seed: u64) -> Ask {
    Ask::plain("a", [text(1, tokens), vec![seed as Token], text(seed + 10, 200)].concat(), 1)
}

#[test]
fn a_window_resumes_at_any_token_while_there_is_room() {
    let mut world = world_of(WINDOWED, 600);
    answer(&mut world, sharing(301, 0));
    assert_eq!(answer(&mut world, sharing(301, 1)), (301, MissReason::New));
}

#[test]
fn a_raw_prompt_reuses_most_of_a_common_beginning_and_the_third_all() {
    for common in [2000, 2152] {
        let mut world = world_of(RECURRENT, 400);
        answer(&mut world, sharing(common, 0));
        let (cached, reason) = answer(&mut world, sharing(common, 1));
        assert!(4 * cached >= 3 * common && reason == MissReason::State, "{cached} tokens, {reason:?}");
        assert_eq!(answer(&mut world, sharing(common, 2)), (common, MissReason::New));
    }
}

#[test]
fn a_common_beginning_is_computed_once_for_requests_and_choices_that_come_together() {
    for states in [RECURRENT, WINDOWED] {
        let mut world = world_of(states, 600);
        world.submit(sharing(301, 0));
        world.submit(Ask { choices: 4, ..sharing(301, 1) });
        world.drain();
        assert_eq!(world.model.computed_tokens, 301 + 2 * 201 + 3);
    }
}

#[test]
fn a_shared_prefix_is_pinned_with_its_snapshot_or_its_last_window() {
    for (states, pinned) in [(RECURRENT, 7 + 6), (WINDOWED, 7 + 3 * 5)] {
        let mut world = world_of(states, 600);
        let shared_prefixes = vec![SharedPrefix { tokens: text(1, 100), tenants: None }];
        world.edit(Policy { shared_prefixes, ..world.rules.policy.clone() });
        for tenant in ["a", "b"] {
            assert_eq!(answer(&mut world, Ask::plain(tenant, text(1, 110), 1)).0, 100);
        }
        assert_eq!(world.scheduler.cache.report().pinned, pinned);
    }
}

#[test]
fn the_largest_request_counts_the_state_and_only_the_window() {
    // A window and a step cover 19 blocks of tokens.
    for (states, largest) in [(RECURRENT, (140 - 6) * 16), (WINDOWED, (140 - 19 * 5) * 16)] {
        let mut world = world_of(states, 140);
        assert_eq!(world.scheduler.largest_request(&Tenant::Listed("a".into())).unwrap().tokens, largest);
        answer(&mut world, Ask::plain("a", text(1, largest - 3), 3));
    }
}

#[test]
fn a_preempted_request_goes_on_from_where_it_stopped() {
    let mut world = world_of(RECURRENT, 60);
    world.submit(Ask::plain("a", text(1, 100), 30));
    world.submit(Ask::plain("a", text(2, 100), 30));
    world.run_until(|world| world.model.computed_tokens >= 220);
    let younger = *world.scheduler.running.keys().next_back().unwrap();
    world.scheduler.preempt(younger);
    world.drain();
    assert_eq!(world.model.computed_tokens, 2 * 129);
}

#[test]
fn a_snapshot_in_use_outlives_the_conversation_that_made_it() {
    let mut world = world_of(RECURRENT, 600);
    let ttl = Some(Duration::from_secs(10));
    world.edit(policy(|terms| *terms = Terms { ttl, limit_blocks: 600, ..terms.clone() }));
    answer(&mut world, chat(&[1, 2]));
    for seed in 3..6 {
        world.wait(Duration::from_secs(6));
        assert_eq!(answer(&mut world, chat(&[1, seed])).0, 103);
    }
    world.wait(Duration::from_secs(10));
    assert_eq!(world.scheduler.cache.free_blocks(), 600);
}

#[test]
fn a_mark_keeps_what_its_conversation_resumes_from() {
    for states in [RECURRENT, WINDOWED] {
        // Seed 1 marks a whole conversation, and seed 0 nothing. The others are marked when the first is not.
        let [marked, unmarked] = [1, 0].map(|seed| {
            let mut world = world_of(states, 150);
            let seeded = |seed, ask| Ask { sampling: crate::Sampling { seed, ..Default::default() }, ..ask };
            let answered = run(&mut world, seeded(seed, chat(&[1, 2])));
            for other in 10..22 {
                run(&mut world, seeded(1 - seed, chat(&[other, 2])));
            }
            let all = answered.prompt.len() - 1;
            all - answer(&mut world, with_turn(answered, 9)).0
        });
        assert!(marked == 0 && unmarked > 0, "{marked} and {unmarked} tokens were lost");
    }
}
