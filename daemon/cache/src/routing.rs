//! Which replica will answer a request soonest, from what replicas have told each other.

use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::Name;

/// A larger pool tells its peers of an even sample of its blocks, so they see a prefix short by about its stride.
const MOST_TOLD: usize = 65_536;
/// A stream slows a newcomer about as much as this many tokens ahead of it in the queue.
const STREAM_TOKENS: usize = 8;
const SHARE_HALF_LIFE: Duration = Duration::from_secs(60);
/// Added to every replica's count, so that a handful of requests is never taken for an imbalance.
const SHARE_PRIOR: f64 = 4.0;
/// What a replica's share of recent requests costs, in prompts for each even share: a little throughout, which
/// spreads new conversations, and much past `FAIR_SHARE`, which moves even a prefix that all requests have.
const SHARE_COST: f64 = 0.2;
const EXCESS_COST: f64 = 4.0;
const FAIR_SHARE: f64 = 1.2;
/// In prefixes. It outweighs `SHARE_COST` while all shares are fair.
const HOME_BONUS: f64 = 0.1;

/// Changes to a replica's blocks, as the beginnings of their names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct News {
    pub gained: Vec<u64>,
    pub lost: Vec<u64>,
}

/// What one replica is known to hold.
#[derive(Default)]
pub struct Directory(FxHashSet<u64>);

fn short(name: &Name) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| name.0[index]))
}

impl Directory {
    pub(crate) fn news(pool: usize, changes: Vec<(Name, bool)>) -> News {
        let (stride, mut told, mut news) = (pool.div_ceil(MOST_TOLD) as u64, FxHashSet::default(), News::default());
        for (name, is_held) in changes.iter().rev().map(|(name, is_held)| (short(name), *is_held)) {
            if name.is_multiple_of(stride) && told.insert(name) {
                if is_held { &mut news.gained } else { &mut news.lost }.push(name);
            }
        }
        news
    }

    pub fn apply(&mut self, news: &News) {
        news.lost.iter().for_each(|name| _ = self.0.remove(name));
        let room = (2 * MOST_TOLD).saturating_sub(self.0.len());
        self.0.extend(news.gained.iter().take(room));
    }

    /// What brings an empty directory up to this one.
    pub fn as_news(&self) -> News {
        News { gained: self.0.iter().copied().collect(), lost: Vec::new() }
    }

    /// The prompt's leading tokens that the replica holds.
    pub fn held(&self, outlook: &Outlook) -> usize {
        let told = self.told_blocks(outlook) * outlook.block_size;
        told.min(outlook.prompt_tokens.saturating_sub(1)).max(outlook.held_everywhere)
    }

    /// The prompt's leading blocks, up to the last that the replica has told of. It has all that come before that one.
    pub fn told_blocks(&self, outlook: &Outlook) -> usize {
        outlook.names.iter().rposition(|name| self.0.contains(&short(name))).map_or(0, |last| last + 1)
    }
}

/// A prompt as the replica that received it sees it. Lengths are in tokens.
pub struct Outlook {
    pub(crate) names: Vec<Name>,
    pub(crate) block_size: usize,
    pub prompt_tokens: usize,
    pub held: usize,
    /// The part that is a shared prefix.
    pub(crate) held_everywhere: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Prompt tokens that are yet to be computed.
    pub queued_tokens: usize,
    pub streams: usize,
    /// From [`Share::at`].
    pub recent_requests: f64,
}

impl Load {
    /// Counts a request that was sent to the replica since it last reported.
    pub fn add(&mut self, uncached_tokens: usize) {
        self.queued_tokens += uncached_tokens;
        self.recent_requests += 1.0;
    }
}

/// A count of requests in which older ones fade.
#[derive(Clone, Copy, Default)]
pub struct Share {
    requests: f64,
    since: Duration,
}

impl Share {
    pub fn count(&mut self, now: Duration) {
        *self = Self { requests: self.at(now) + 1.0, since: now };
    }

    pub fn at(&self, now: Duration) -> f64 {
        self.requests * 0.5f64.powf(now.saturating_sub(self.since).div_duration_f64(SHARE_HALF_LIFE))
    }
}

/// One replica, as the one that received a request knows it.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// The same to all who know the replica.
    pub id: u64,
    pub held: usize,
    pub load: Load,
}

/// Takes the receiving replica first, and returns the index of the one to run the request.
pub fn choose(outlook: &Outlook, replicas: &[Candidate]) -> usize {
    let even = replicas.iter().map(|replica| replica.load.recent_requests).sum::<f64>() / replicas.len() as f64;
    let home = home(outlook, replicas);
    let cost = |index: usize| {
        let Candidate { held, load, .. } = replicas[index];
        let share = (load.recent_requests + SHARE_PRIOR) / (even + SHARE_PRIOR);
        let imbalance = SHARE_COST * share + EXCESS_COST * (share - FAIR_SHARE).max(0.0);
        let whole = held / outlook.block_size * outlook.block_size;
        let saved = match home {
            Some(home) => whole as f64 * if index == home { 1.0 + HOME_BONUS } else { 1.0 },
            // Peers' holdings are known by the block, so a smaller gain is no reason to leave.
            None => (held + if index == 0 { outlook.block_size / 2 } else { 0 }) as f64,
        };
        (load.queued_tokens + STREAM_TOKENS * load.streams) as f64 + imbalance * outlook.prompt_tokens as f64 - saved
    };
    (0..replicas.len()).min_by(|a, b| cost(*a).total_cmp(&cost(*b))).unwrap_or(0)
}

/// If several replicas hold most of the prompt, the one that all agree to prefer. The other copies then go cold,
/// where taking turns would keep each of them in a pool.
fn home(outlook: &Outlook, replicas: &[Candidate]) -> Option<usize> {
    let blocks = |replica: &Candidate| replica.held / outlook.block_size;
    let least = outlook.held_everywhere.max(outlook.prompt_tokens / 2);
    let most = replicas.iter().map(blocks).max().filter(|most| most * outlook.block_size > least)?;
    let name = outlook.names.get(most - 1)?;
    let holders = || (0..replicas.len()).filter(|index| blocks(&replicas[*index]) == most);
    let draw = |index: &usize| {
        *blake3::Hasher::new().update(&name.0).update(&replicas[*index].id.to_le_bytes()).finalize().as_bytes()
    };
    holders().nth(1).and_then(|_| holders().max_by_key(draw))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(number: u64) -> Name {
        Name::after(None, &[0; 32], bytemuck::cast_slice(&[number]))
    }

    fn outlook(blocks: u64) -> Outlook {
        let (names, prompt_tokens) = ((0..blocks).map(name).collect(), blocks as usize * 16 + 5);
        Outlook { names, block_size: 16, prompt_tokens, held: 0, held_everywhere: 0 }
    }

    #[test]
    fn held_tokens_are_weighed_against_queue_and_share() {
        let load = |queued_tokens, recent_requests| Load { queued_tokens, streams: 0, recent_requests };
        let own = Candidate { id: 0, held: 0, load: load(0, 100.0) };
        let choice = |(held, load)| choose(&outlook(100), &[own, Candidate { id: 1, held, load }]);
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
                replicas[choose(&outlook(blocks), &replicas)].id
            });
            assert_eq!(chosen, [chosen[0]; 3]);
            homes.insert(chosen[0]);
        }
        assert_eq!(homes.len(), 3);
    }

    #[test]
    fn the_last_change_to_a_block_is_the_one_told() {
        let mut directory = Directory::default();
        let changes = [(0, true), (1, true), (2, true), (2, false), (1, false), (1, true)];
        directory.apply(&Directory::news(100, changes.map(|(number, is_held)| (name(number), is_held)).into()));
        assert_eq!(directory.held(&outlook(10)), 32);
    }

    #[test]
    fn a_huge_pool_tells_of_a_bounded_sample() {
        let (pool, mut directory) = (4 * MOST_TOLD, Directory::default());
        directory.apply(&Directory::news(pool, (0..pool as u64).map(|number| (name(number), true)).collect()));
        assert!(directory.0.len() < MOST_TOLD * 11 / 10);
        assert!(directory.held(&outlook(500)) > 480 * 16);
    }
}
