//! Simulated replicas behind a Service, which know of each other only what they last heard.

use std::time::Duration;

use kvlodge_backend::Token;

use super::replica::Replica;
use super::{Fleet, Replayed, Routing};
use crate::{Candidate, Directory, Eviction, Load, choose};

/// Several times as long as real replicas take to hear of a change.
const NEWS_INTERVAL: Duration = Duration::from_millis(100);
/// How busy the fleet would be if it reused nothing.
const UTILISATION: f64 = 0.5;

pub(super) struct Replicas {
    replicas: Vec<Replica>,
    forwards: bool,
    /// What all have heard of each replica.
    heard: Vec<(Directory, Load)>,
    heard_at: Option<Duration>,
    /// Since then: the sender, the receiver and the tokens to compute.
    sent: Vec<(usize, usize, usize)>,
    arrivals: u64,
    now: Duration,
}

impl Replicas {
    /// `work` is the tokens of all prompts, which arrive over `span`.
    pub fn new(fleet: Fleet, work: usize, span: Duration, eviction: impl Fn() -> Eviction) -> Self {
        let rate = (work as f64 / span.as_secs_f64().max(1.0) / fleet.replicas as f64 / UTILISATION).max(1e-9);
        // No pool can hold more than the trace has.
        let mut replicas: Vec<_> =
            (0..fleet.replicas).map(|_| Replica::new(fleet.blocks.min(work), eviction(), rate)).collect();
        let forwards = replicas.len() > 1 && matches!(fleet.routing, Routing::Forwarding);
        replicas.iter_mut().filter(|_| forwards).for_each(|replica| replica.cache.start_news());
        let heard = replicas.iter().map(|_| Default::default()).collect();
        Self { replicas, forwards, heard, heard_at: None, sent: Vec::new(), arrivals: 0, now: Duration::ZERO }
    }

    /// Returns the tokens that were held where the request ran, and those that it reused.
    pub fn serve(&mut self, arrival: Duration, tokens: Vec<Token>, totals: &mut Replayed) -> [usize; 2] {
        (self.now, self.arrivals) = (self.now.max(arrival), self.arrivals + 1);
        let draw = blake3::hash(&self.arrivals.to_le_bytes());
        let entry =
            u32::from_le_bytes(std::array::from_fn(|index| draw.as_bytes()[index])) as usize % self.replicas.len();
        let (runner, supplied) = if self.forwards { self.route(entry, &tokens, totals) } else { (entry, 0) };
        let held = self.replicas[runner].serve(self.now, tokens, supplied);
        totals.forwarded += usize::from(runner != entry);
        totals.most_requests = totals.most_requests.max(self.replicas[runner].requests);
        [held, held.max(supplied)]
    }

    /// The replica that runs the request, and the tokens that it can copy from a peer.
    fn route(&mut self, entry: usize, tokens: &[Token], totals: &mut Replayed) -> (usize, usize) {
        if self.heard_at.is_none_or(|at| self.now - at >= NEWS_INTERVAL) {
            self.exchange_news(totals);
        }
        let outlook = self.replicas[entry].outlook(tokens);
        let heard = (0..).zip(&self.heard);
        let mut known: Vec<_> = heard
            .map(|(id, (directory, load))| Candidate { id, held: directory.held(&outlook), load: *load })
            .collect();
        self.sent.iter().filter(|(from, ..)| *from == entry).for_each(|(_, to, tokens)| known[*to].load.add(*tokens));
        (known[entry].held, known[entry].load) = (outlook.held, self.replicas[entry].load(self.now));
        known.rotate_left(entry);
        let choice = choose(&outlook, &known);
        let runner = (entry + choice) % known.len();
        self.sent.push((entry, runner, tokens.len() - known[choice].held));

        // The holder may have lost blocks since it told of them.
        let holders = self.heard.iter().enumerate().filter(|(index, _)| *index != runner);
        let Some((told, holder)) = holders.map(|(index, (directory, _))| (directory.held(&outlook), index)).max()
        else {
            return (runner, 0);
        };
        let blocks = outlook.names.iter().rposition(|name| self.replicas[holder].cache.block_named(name).is_some());
        (runner, told.min(blocks.map_or(0, |last| (last + 1) * outlook.block_size)))
    }

    fn exchange_news(&mut self, totals: &mut Replayed) {
        let listeners = self.replicas.len() as u64 - 1;
        for (replica, (directory, load)) in self.replicas.iter_mut().zip(&mut self.heard) {
            let news = replica.cache.take_news();
            totals.names_told += listeners * (news.gained.len() + news.lost.len()) as u64;
            directory.apply(&news);
            *load = replica.load(self.now);
        }
        self.sent.clear();
        self.heard_at = Some(self.now);
    }
}
