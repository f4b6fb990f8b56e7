//! Replaying a trace of prompts through the cache and the routing, to see what a fleet would have reused.

mod fleet;
mod replica;

use std::time::Duration;

use kvlodge_backend::Token;
use kvlodge_cache::Eviction;
pub use kvlodge_cache::{Answer, Ending};
use rustc_hash::FxHashMap;

use self::fleet::Replicas;

/// A traced block becomes this many tokens, and a partial one becomes one token.
const WHOLE: usize = 2;

#[derive(Default)]
pub struct TracedPrompt {
    pub arrival: Duration,
    pub tokens: u64,
    /// One for each block. An equal id means an equal prompt up to the end of that block.
    pub block_ids: Vec<u64>,
    /// It takes no blocks.
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// The daemon's own.
    Learned,
    Lru,
    /// Evicts the block that is needed last, which takes knowing the future. For one replica only.
    Optimal,
}

#[derive(Clone, Copy, Debug)]
pub enum Routing {
    /// The daemon's own.
    Forwarding,
    /// Each request stays where a Service sent it.
    Random,
}

#[derive(Clone, Copy, Debug)]
pub struct Fleet {
    pub replicas: usize,
    /// Of each replica.
    pub blocks: usize,
    pub block_tokens: u64,
    /// The size of a recurrent state, or zero for plain attention. For one replica only.
    pub snapshot_blocks: usize,
    pub order: Order,
    pub routing: Routing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replayed {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Prompts that are larger than a pool. They count as reusing nothing.
    pub refused: usize,
    pub forwarded: usize,
    /// The requests that the busiest replica ran.
    pub most_requests: usize,
    /// Those of the cached tokens that were copied from a peer.
    pub copied_tokens: u64,
    /// Names of blocks that replicas sent each other.
    pub names_told: u64,
}

pub fn replay(trace: &[TracedPrompt], fleet: Fleet) -> Replayed {
    let fits = |prompt: &&TracedPrompt| prompt.block_ids.len() + fleet.snapshot_blocks <= fleet.blocks;
    let fitting: Vec<_> = trace.iter().filter(fits).collect();
    let mut ids = FxHashMap::default();
    let prompts: Vec<_> = fitting.iter().map(|prompt| tokenize(prompt, fleet.block_tokens, &mut ids)).collect();
    let eviction = || match fleet.order {
        Order::Learned => Eviction::Learned,
        Order::Lru => Eviction::Lru,
        Order::Optimal => optimal(&prompts, ids.len()),
    };
    let work = prompts.iter().map(Vec::len).sum();
    let arrivals = || trace.iter().map(|prompt| prompt.arrival);
    let span = arrivals().max().unwrap_or_default() - arrivals().min().unwrap_or_default();
    let mut replicas = Replicas::new(fleet, work, span, eviction);

    let prompt_tokens = trace.iter().fold(0u64, |sum, prompt| sum.saturating_add(prompt.tokens));
    let mut totals = Replayed { prompt_tokens, refused: trace.len() - fitting.len(), ..Replayed::default() };
    for (traced, tokens) in fitting.iter().zip(prompts) {
        let served = replicas.serve(traced, tokens, &mut totals);
        let held = traced_tokens(served.held, traced, fleet.block_tokens);
        let reused = traced_tokens(served.reused, traced, fleet.block_tokens);
        totals.cached_tokens = totals.cached_tokens.saturating_add(reused);
        totals.copied_tokens = totals.copied_tokens.saturating_add(reused - held);
    }
    totals
}

/// `ids` has the token that stands for each block id seen so far.
fn tokenize(prompt: &TracedPrompt, block_tokens: u64, ids: &mut FxHashMap<u64, Token>) -> Vec<Token> {
    let mut tokens = Vec::new();
    for id in &prompt.block_ids {
        let unused = ids.len() as Token;
        let token = *ids.entry(*id).or_insert(unused);
        tokens.extend([token; WHOLE]);
    }
    let ends_in_a_partial_block = !prompt.tokens.is_multiple_of(block_tokens);
    if ends_in_a_partial_block {
        tokens.pop();
    }
    tokens
}

/// The tokens of a traced prompt that `reused` of a replay's own stand for. The last one is always computed.
fn traced_tokens(reused: usize, prompt: &TracedPrompt, block_tokens: u64) -> u64 {
    let blocks = reused.div_ceil(WHOLE) as u64;
    blocks.saturating_mul(block_tokens).min(prompt.tokens.saturating_sub(1))
}

fn optimal(prompts: &[Vec<Token>], ids: usize) -> Eviction {
    // For each block, the prompts that use it, the next one last.
    let mut uses = vec![Vec::new(); ids];
    for (index, prompt) in prompts.iter().enumerate().rev() {
        for id in prompt.iter().step_by(WHOLE) {
            uses[*id as usize].push(index as u64);
        }
    }
    Eviction::Optimal(Box::new(move |block| {
        let uses = &mut uses[block[0] as usize];
        uses.pop();
        uses.last().copied().unwrap_or(u64::MAX)
    }))
}
