//! The rule: a replica costs its queue and its share of recent requests, less the tokens that it holds.

use kvlodge_cache::{Name, PrefixLookup};

use crate::Load;

/// A stream slows a newcomer about as much as this many tokens ahead of it in the queue.
const STREAM_TOKENS: usize = 8;
/// Added to every replica's count, so that a handful of requests is never taken for an imbalance.
const SHARE_PRIOR: f64 = 4.0;
/// What a replica's share of recent requests costs, in prompts for each even share: a little throughout, which
/// spreads new conversations, and much past `FAIR_SHARE`, which moves even a prefix that all requests have.
const SHARE_COST: f64 = 0.2;
const EXCESS_COST: f64 = 4.0;
const FAIR_SHARE: f64 = 1.2;
/// In prefixes. It outweighs `SHARE_COST` while all shares are fair.
const HOME_BONUS: f64 = 0.1;
/// In uncached prompts, for the replica that has a conversation's history. It too outweighs `SHARE_COST`.
const HISTORY_BONUS: f64 = 0.25;

/// One replica, as the one that received a request knows it.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// The same to all who know the replica.
    pub id: u64,
    pub held: usize,
    pub load: Load,
}

/// Takes the receiving replica first, and returns the index of the one to run the request.
pub fn choose(lookup: &PrefixLookup, replicas: &[Candidate]) -> usize {
    let all_requests: f64 = replicas.iter().map(|replica| replica.load.recent_requests).sum();
    let even_share = all_requests / replicas.len() as f64;
    let home = home(lookup, replicas);
    let history_keeper = history_keeper(lookup, replicas);
    let cost = |index: usize| {
        let Candidate { held, load, .. } = replicas[index];
        let queue = (load.queued_tokens + STREAM_TOKENS * load.streams) as f64;

        let share = (load.recent_requests + SHARE_PRIOR) / (even_share + SHARE_PRIOR);
        let excess = (share - FAIR_SHARE).max(0.0);
        let imbalance = (SHARE_COST * share + EXCESS_COST * excess) * lookup.prompt_tokens as f64;

        let in_whole_blocks = (whole_blocks(lookup, held) * lookup.block_size) as f64;
        let saved = match home {
            Some(home) if index == home => in_whole_blocks * (1.0 + HOME_BONUS),
            Some(_) => in_whole_blocks,
            // Peers' holdings are known by the block, so a smaller gain is no reason to leave.
            None if index == 0 => (held + lookup.block_size / 2) as f64,
            None => held as f64,
        };
        let uncached = lookup.prompt_tokens.saturating_sub(held) as f64;
        let remembered = if history_keeper == Some(index) { HISTORY_BONUS * uncached } else { 0.0 };
        queue + imbalance - saved - remembered
    };
    (0..replicas.len()).min_by(|a, b| cost(*a).total_cmp(&cost(*b))).unwrap_or(0)
}

/// If several replicas hold most of the prompt, the one that all agree to prefer, by rendezvous hashing. The other
/// copies then go cold, where taking turns would keep each of them in a pool.
fn home(lookup: &PrefixLookup, replicas: &[Candidate]) -> Option<usize> {
    let most_blocks = most_blocks(lookup, replicas);
    if !is_mostly_held(lookup, most_blocks) {
        return None;
    }
    let holders = holders(lookup, replicas, most_blocks);
    if holders.len() < 2 {
        return None;
    }
    rendezvous(lookup.names.get(most_blocks - 1)?, holders, replicas)
}

/// Once pools evict, the replica for a prompt that is mostly held nowhere. It goes by the first block that nobody
/// holds, which is the same when the conversation starts and when it returns after its eviction. That replica can
/// then tell that it came back, and learn to keep such conversations. A request's key names it directly, also in
/// pools with room. It decides only among equal holders, and weighs too little to take a replica far past its share.
fn history_keeper(lookup: &PrefixLookup, replicas: &[Candidate]) -> Option<usize> {
    let most_blocks = most_blocks(lookup, replicas);
    if is_mostly_held(lookup, most_blocks) {
        return None;
    }
    let first_missing = lookup.names.get(most_blocks).filter(|_| lookup.is_pool_full);
    rendezvous(lookup.key.as_ref().or(first_missing)?, holders(lookup, replicas, most_blocks), replicas)
}

/// The last token is never reused, but a replica that holds all others has the block that it ends.
fn whole_blocks(lookup: &PrefixLookup, held: usize) -> usize {
    let tokens = if held + 1 == lookup.prompt_tokens { lookup.prompt_tokens } else { held };
    tokens / lookup.block_size
}

fn most_blocks(lookup: &PrefixLookup, replicas: &[Candidate]) -> usize {
    replicas.iter().map(|replica| whole_blocks(lookup, replica.held)).max().unwrap_or(0)
}

fn holders(lookup: &PrefixLookup, replicas: &[Candidate], blocks: usize) -> Vec<usize> {
    (0..replicas.len()).filter(|index| whole_blocks(lookup, replicas[*index].held) == blocks).collect()
}

fn is_mostly_held(lookup: &PrefixLookup, blocks: usize) -> bool {
    blocks * lookup.block_size > lookup.held_everywhere.max(lookup.prompt_tokens / 2)
}

/// The one of `among` that every replica picks for this name.
fn rendezvous(name: &Name, among: Vec<usize>, replicas: &[Candidate]) -> Option<usize> {
    let weight = |index: &usize| {
        *blake3::Hasher::new().update(&name.0).update(&replicas[*index].id.to_le_bytes()).finalize().as_bytes()
    };
    among.into_iter().max_by_key(weight)
}
