//! Replaying a trace of prompts through the cache, one at a time, to see what a pool would have reused.

use std::time::Duration;

use kvlodge_backend::Token;
use rustc_hash::FxHashMap;

use crate::{Cache, CacheConfig, Content, Eviction, Policy, Tenant, Terms};

/// A traced block becomes this many tokens, and a partial one becomes one token.
const WHOLE: usize = 2;

pub struct TracedPrompt {
    pub tokens: u64,
    /// One for each block. An equal id means an equal prompt up to the end of that block.
    pub block_ids: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// The daemon's own.
    Learned,
    Lru,
    /// Evicts the block that is needed last, which takes knowing the future.
    Optimal,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replayed {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Prompts that are larger than the pool. They count as reusing nothing.
    pub refused: usize,
}

pub fn replay(trace: &[TracedPrompt], blocks: usize, block_tokens: u64, order: Order) -> Replayed {
    let mut names = FxHashMap::default();
    let mut spell = |prompt: &TracedPrompt| {
        let mut tokens = Vec::new();
        for id in &prompt.block_ids {
            let fresh = names.len() as Token;
            tokens.extend([*names.entry(*id).or_insert(fresh); WHOLE]);
        }
        tokens.truncate(tokens.len().saturating_sub(usize::from(!prompt.tokens.is_multiple_of(block_tokens))));
        tokens
    };
    let (fitting, refused): (Vec<_>, Vec<_>) = trace.iter().partition(|prompt| prompt.block_ids.len() <= blocks);
    let prompts: Vec<Vec<Token>> = fitting.iter().map(|prompt| spell(prompt)).collect();
    let eviction = match order {
        Order::Learned => Eviction::Learned,
        Order::Lru => Eviction::Lru,
        Order::Optimal => foresight(&prompts, names.len()),
    };
    // No pool can hold more than the trace has.
    let blocks = blocks.min(prompts.iter().map(Vec::len).sum());
    let (mut cache, tenant) = single_tenant(blocks, eviction);

    let prompt_tokens = trace.iter().fold(0u64, |sum, prompt| sum.saturating_add(prompt.tokens));
    let mut totals = Replayed { prompt_tokens, cached_tokens: 0, refused: refused.len() };
    for (traced, tokens) in fitting.iter().zip(prompts) {
        let len = tokens.len();
        let chain = cache.open(&tenant, None, Content { tokens, ..Content::default() }).expect("the tenant is listed");
        let found = cache.find(&chain, len);
        let held = (found.tokens().div_ceil(WHOLE) as u64).saturating_mul(block_tokens);
        totals.cached_tokens = totals.cached_tokens.saturating_add(held.min(traced.tokens.saturating_sub(1)));
        let (mut lease, _) = cache.acquire(&chain, found).expect("the prompt fits the pool");
        cache.commit(&chain, &mut lease, len);
        cache.release(&chain, lease);
        cache.close(chain);
    }
    totals
}

pub(crate) fn single_tenant(blocks: usize, eviction: Eviction) -> (Cache, Tenant) {
    let mut cache = Cache::new(CacheConfig {
        blocks,
        block_size: WHOLE,
        max_context: usize::MAX,
        pressure_window: Duration::from_secs(300),
        eviction,
        explains_misses: false,
    });
    let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: blocks, ttl: None };
    let policy = Policy { tenants: vec![(String::new(), terms)], ..Policy::default() };
    cache.set_policy(policy).expect("nothing is guaranteed or pinned");
    (cache, Tenant::Listed(String::new()))
}

fn foresight(prompts: &[Vec<Token>], names: usize) -> Eviction {
    // For each block, the prompts that use it, the next one last.
    let mut uses = vec![Vec::new(); names];
    for (index, prompt) in prompts.iter().enumerate().rev() {
        prompt.iter().step_by(WHOLE).for_each(|name| uses[*name as usize].push(index as u64));
    }
    Eviction::Foresight(Box::new(move |block| {
        let uses = &mut uses[block[0] as usize];
        uses.pop();
        uses.last().copied().unwrap_or(u64::MAX)
    }))
}
