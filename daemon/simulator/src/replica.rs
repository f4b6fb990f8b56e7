//! One simulated replica: the daemon's cache with a single tenant, and a queue that drains at a fixed rate.

use std::time::Duration;

use kvlodge_backend::{States, Token};
use kvlodge_cache::{Answer, Cache, CacheConfig, Chain, Content, Eviction, Policy, PrefixLookup, Tenant, Terms};
use kvlodge_routing::{Load, RecentRequests};

use crate::{Fleet, WHOLE};

pub(crate) struct Replica {
    pub cache: Cache,
    pub requests: usize,
    tokens_per_second: f64,
    /// In seconds.
    busy_until: f64,
    recent_requests: RecentRequests,
}

impl Replica {
    pub fn new(Fleet { blocks, snapshot_blocks, .. }: Fleet, eviction: Eviction, tokens_per_second: f64) -> Self {
        let config = CacheConfig {
            blocks,
            block_size: WHOLE,
            max_context: usize::MAX,
            pressure_window: Duration::from_secs(300),
            eviction,
            explains_misses: false,
        };
        let states = States { state_blocks: snapshot_blocks, window: None };
        let mut cache = Cache::new(config).with_states(states, blocks * WHOLE);
        let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: blocks, ttl: None };
        let policy = Policy { tenants: vec![(String::new(), terms)], ..Policy::default() };
        cache.set_policy(policy).expect("nothing is guaranteed or pinned");
        Self { cache, requests: 0, tokens_per_second, busy_until: 0.0, recent_requests: RecentRequests::default() }
    }

    pub fn load(&self, now: Duration) -> Load {
        let busy_seconds = (self.busy_until - now.as_secs_f64()).max(0.0);
        let queued_tokens = (busy_seconds * self.tokens_per_second) as usize;
        Load { queued_tokens, streams: 0, recent_requests: self.recent_requests.at(now) }
    }

    pub fn lookup_prefix(&mut self, tokens: &[Token]) -> PrefixLookup {
        let chain = self.open(tokens.to_vec());
        let lookup = self.cache.lookup_prefix(&chain);
        self.cache.close(chain);
        lookup
    }

    /// Takes how many tokens a peer supplies, and returns how many were held here.
    pub fn serve(&mut self, now: Duration, tokens: Vec<Token>, answer: Answer, supplied: usize) -> usize {
        let len = tokens.len();
        self.cache.advance(now);
        let mut chain = self.open(tokens);
        // A trace has no turns. The next one shares the whole blocks, as if the answer's turn began after them.
        chain.set_turn_starts(vec![len / WHOLE * WHOLE]);
        let found = self.cache.find(&chain, len);
        let held = found.tokens();
        let (mut lease, _) = self.cache.acquire(&chain, found).expect("the prompt fits the pool");
        self.cache.prepare_run(&chain, &mut lease, len);
        self.cache.commit(&chain, &mut lease, len);
        chain.set_answer(answer);
        self.cache.release(&chain, lease);
        self.cache.close(chain);

        let computed = (len - held.max(supplied)) as f64;
        self.busy_until = self.busy_until.max(now.as_secs_f64()) + computed / self.tokens_per_second;
        self.recent_requests.count(now);
        self.requests += 1;
        held
    }

    fn open(&mut self, tokens: Vec<Token>) -> Chain {
        let content = Content { tokens, ..Content::default() };
        self.cache.open(&Tenant::Listed(String::new()), None, content).expect("the tenant is listed")
    }
}
