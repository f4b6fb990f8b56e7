//! What eviction learns from requests as the scheduler runs them.

use std::time::Duration;

use kvlodge_backend::{Shape, Token};
use kvlodge_cache::{Policy, Terms};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::client::Ask;
use super::scenarios::text;
use super::world::World;
use crate::Finish;

const CONVERSATIONS: u64 = 800;
/// In seconds, and so in conversations. That is four times as many as the pool holds.
const RETURN_AFTER: u64 = 64;

fn world(blocks: usize) -> World {
    let mut world = World::new(Shape { vocabulary: 3, blocks, block_size: 16 }, 4096, 512);
    let terms = Terms { salt: [1; 32], guaranteed_blocks: 0, limit_blocks: blocks, ttl: None };
    world.edit(Policy { tenants: vec![("a".into(), terms)], ..Policy::default() });
    world
}

/// Returns the tokens that were reused.
fn run(world: &mut World, Turn { prompt, finish, key, .. }: Turn) -> usize {
    let stop_tokens = if finish == Finish::Length { Vec::new() } else { vec![0, 1, 2] };
    let ear = world.submit(Ask { stop_tokens, key, ..Ask::plain("a", prompt, 1) });
    ear.lock().calls_tools = finish == Finish::ToolCalls;
    world.drain();
    ear.lock().admission.unwrap().cached_tokens
}

#[test]
fn a_loop_that_is_a_little_too_large_is_mostly_reused() {
    let mut world = world(20_480 / 16);
    let mut rounds = [0; 7];
    for reused in &mut rounds {
        for seed in 0..22 {
            let cached = run(&mut world, Turn { finish: Finish::Length, ..Turn::first(text(seed, 1000)) });
            // A hit is quick, so the loop gathers pace as it is learned.
            world.wait(Duration::from_millis(1020 - cached as u64));
            *reused += cached;
        }
    }
    assert!(rounds[2..].iter().all(|reused| *reused >= 22 * 700), "{rounds:?}");
}

#[derive(Clone)]
struct Turn {
    second: u64,
    prompt: Vec<Token>,
    finish: Finish,
    key: Option<String>,
}

impl Turn {
    fn first(prompt: Vec<Token>) -> Self {
        Self { second: 0, prompt, finish: Finish::Stop, key: None }
    }
}

/// A conversation begins each second, with the turns that `opening` gives for its prompt and for whether it is marked.
/// One in eight is marked, and one in eight returns. This is the share of the returns that hit, once some have come.
fn hits(opening: &impl Fn(Vec<Token>, bool) -> Vec<Turn>, do_the_marked_return: bool) -> f64 {
    let mut rng = StdRng::seed_from_u64(1);
    let mut turns = Vec::new();
    for start in 0..CONVERSATIONS {
        let prompt = text(start, 64);
        let is_marked = rng.random_ratio(1, 8);
        for turn in opening(prompt.clone(), is_marked) {
            turns.push((Turn { second: start + turn.second, ..turn }, false));
        }
        let returns = if do_the_marked_return { is_marked } else { rng.random_ratio(1, 8) };
        if returns && start + RETURN_AFTER < CONVERSATIONS {
            let is_counted = start >= 2 * RETURN_AFTER;
            turns.push((Turn { second: start + RETURN_AFTER, ..Turn::first(prompt) }, is_counted));
        }
    }
    turns.sort_by_key(|(turn, _)| turn.second);

    let mut world = world(64);
    let mut outcomes = Vec::new();
    for (turn, is_counted) in turns {
        world.wait(Duration::from_secs(turn.second) - world.now);
        let cached = run(&mut world, turn);
        outcomes.extend(is_counted.then_some(cached == 63));
    }
    outcomes.iter().filter(|is_hit| **is_hit).count() as f64 / outcomes.len() as f64
}

/// The same traffic with a mark that foretells nothing shows what the pool does without it.
#[track_caller]
fn assert_mark_is_learned(opening: impl Fn(Vec<Token>, bool) -> Vec<Turn>) {
    let [foretold, not_foretold] = [true, false].map(|do_the_marked_return| hits(&opening, do_the_marked_return));
    assert!(foretold > 0.8 && not_foretold < 0.5, "{foretold} against {not_foretold}");
}

#[test]
fn the_cache_hears_how_an_answer_ended() {
    let pairs =
        [(Finish::ToolCalls, Finish::Stop), (Finish::Length, Finish::Stop), (Finish::Length, Finish::ToolCalls)];
    for (marked, other) in pairs {
        assert_mark_is_learned(|prompt, is_marked| {
            vec![Turn { finish: if is_marked { marked } else { other }, ..Turn::first(prompt) }]
        });
    }
}

#[test]
fn the_cache_hears_of_a_conversations_gaps() {
    assert_mark_is_learned(|prompt, is_marked| {
        let first = Turn::first(prompt);
        vec![first.clone(), Turn { second: if is_marked { 1 } else { 3 }, ..first }]
    });
}

#[test]
fn the_cache_hears_of_an_abandoned_branch() {
    assert_mark_is_learned(|prompt, is_marked| {
        let branch = Turn { second: 1, ..Turn::first(prompt[..16].to_vec()) };
        let first = Turn::first(prompt);
        if is_marked { vec![first] } else { vec![first, branch] }
    });
}

#[test]
fn the_cache_hears_of_a_key_that_comes_again() {
    assert_mark_is_learned(|prompt, is_marked| {
        let key = if is_marked { "a long session".into() } else { format!("{prompt:?}") };
        vec![Turn { key: Some(key), ..Turn::first(prompt) }]
    });
}
