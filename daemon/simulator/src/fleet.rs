//! Simulated replicas behind a Service, which know of each other only what they last heard.

use std::time::Duration;

use kvlodge_backend::Token;
use kvlodge_cache::{Eviction, PrefixLookup};
use kvlodge_routing::{Candidate, Directory, Load, News, choose};

use crate::replica::Replica;
use crate::{Fleet, Replayed, Routing, TracedPrompt};

/// Several times as long as real replicas take to hear of a change.
const NEWS_INTERVAL: Duration = Duration::from_millis(100);
/// How busy the fleet would be if it reused nothing.
const UTILISATION: f64 = 0.5;

pub(crate) struct Replicas {
    replicas: Vec<Replica>,
    forwards: bool,
    /// What all have heard of each replica.
    heard: Vec<(Directory, Load)>,
    heard_at: Option<Duration>,
    /// The requests that were routed since then.
    sent: Vec<Sent>,
    arrivals: u64,
    now: Duration,
}

struct Sent {
    from: usize,
    to: usize,
    uncached_tokens: usize,
}

/// In a replay's own tokens.
pub(crate) struct Served {
    /// Where the request ran.
    pub held: usize,
    /// With what was copied from a peer.
    pub reused: usize,
}

impl Replicas {
    /// `work` is the tokens of all prompts, which arrive over `span`.
    pub fn new(fleet: Fleet, work: usize, span: Duration, eviction: impl Fn() -> Eviction) -> Self {
        let demand_per_replica = work as f64 / span.as_secs_f64().max(1.0) / fleet.replicas as f64;
        let tokens_per_second = (demand_per_replica / UTILISATION).max(1e-9);
        // No pool can hold more than the trace has, with a snapshot and a state for each token.
        let most_needed = work.saturating_mul(1 + 2 * fleet.snapshot_blocks);
        let pool = Fleet { blocks: fleet.blocks.min(most_needed), ..fleet };
        let mut replicas: Vec<_> =
            (0..fleet.replicas).map(|_| Replica::new(pool, eviction(), tokens_per_second)).collect();
        let forwards = replicas.len() > 1 && matches!(fleet.routing, Routing::Forwarding);
        if forwards {
            for replica in &mut replicas {
                replica.cache.start_events();
            }
        }
        let heard = replicas.iter().map(|_| Default::default()).collect();
        Self { replicas, forwards, heard, heard_at: None, sent: Vec::new(), arrivals: 0, now: Duration::ZERO }
    }

    pub fn serve(&mut self, traced: &TracedPrompt, tokens: Vec<Token>, totals: &mut Replayed) -> Served {
        self.now = self.now.max(traced.arrival);
        let entry = self.next_entry();
        let mut runner = entry;
        let mut supplied = 0;
        if self.forwards {
            if self.heard_at.is_none_or(|at| self.now - at >= NEWS_INTERVAL) {
                self.exchange_news(totals);
            }
            let lookup = self.replicas[entry].lookup_prefix(&tokens);
            runner = self.route(entry, &lookup);
            supplied = self.supplied_by_a_peer(runner, &lookup);
        }
        let held = self.replicas[runner].serve(self.now, tokens, traced.answer, supplied);
        totals.forwarded += usize::from(runner != entry);
        totals.most_requests = totals.most_requests.max(self.replicas[runner].requests);
        Served { held, reused: held.max(supplied) }
    }

    /// The replica that a Service sends the next request to: at random, and the same in every replay.
    fn next_entry(&mut self) -> usize {
        self.arrivals += 1;
        let hash = blake3::hash(&self.arrivals.to_le_bytes());
        let draw = u32::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
        draw as usize % self.replicas.len()
    }

    /// The replica that runs the request.
    fn route(&mut self, entry: usize, lookup: &PrefixLookup) -> usize {
        let heard = (0..).zip(&self.heard);
        let mut known: Vec<_> =
            heard.map(|(id, (directory, load))| Candidate { id, held: directory.held(lookup), load: *load }).collect();
        for sent in self.sent.iter().filter(|sent| sent.from == entry) {
            known[sent.to].load.add(sent.uncached_tokens);
        }
        known[entry].held = lookup.held;
        known[entry].load = self.replicas[entry].load(self.now);
        known.rotate_left(entry);
        let choice = choose(lookup, &known);
        let runner = (entry + choice) % known.len();
        self.sent.push(Sent { from: entry, to: runner, uncached_tokens: lookup.prompt_tokens - known[choice].held });
        runner
    }

    /// The leading tokens that the runner can copy from the peer that told of the most.
    fn supplied_by_a_peer(&self, runner: usize, lookup: &PrefixLookup) -> usize {
        let peers = self.heard.iter().enumerate().filter(|(index, _)| *index != runner);
        let best = peers.map(|(index, (directory, _))| (directory.held(lookup), index)).max();
        let Some((told, holder)) = best else { return 0 };
        // The holder may have lost blocks since it told of them.
        let last_held = lookup.names.iter().rposition(|name| self.replicas[holder].cache.block_named(name).is_some());
        let held = last_held.map_or(0, |last| (last + 1) * lookup.block_size);
        told.min(held)
    }

    fn exchange_news(&mut self, totals: &mut Replayed) {
        let listeners = self.replicas.len() as u64 - 1;
        for (replica, (directory, load)) in self.replicas.iter_mut().zip(&mut self.heard) {
            let news = News::of(&replica.cache.take_events(), replica.cache.pool_blocks());
            totals.names_told += listeners * (news.gained.len() + news.lost.len()) as u64;
            directory.apply(&news);
            *load = replica.load(self.now);
        }
        self.sent.clear();
        self.heard_at = Some(self.now);
    }
}
