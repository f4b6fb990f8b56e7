//! The reuse curve, against what pools of its sizes really give the same traffic.

use std::time::Duration;

use kvlodge_cache::{Cache, CacheConfig, Chain, Content, Eviction, Policy, SharedPrefix, Tenant, Terms};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const POOL: usize = 400;
const BLOCK_SIZE: usize = 16;
const REQUESTS: u32 = 3000;

struct Replica {
    cache: Cache,
    prompt_tokens: usize,
    cached_tokens: usize,
}

impl Replica {
    fn new(blocks: usize, shared_prefix: &[u32]) -> Self {
        let mut cache = Cache::new(CacheConfig {
            blocks,
            block_size: BLOCK_SIZE,
            max_context: 4096,
            pressure_window: Duration::from_secs(300),
            eviction: Eviction::Learned,
            explains_misses: false,
        });
        let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: blocks, ttl: None };
        let shared_prefixes = vec![SharedPrefix { tokens: shared_prefix.to_vec(), tenants: None }];
        cache.set_policy(Policy { tenants: vec![("a".into(), terms)], shared_prefixes, ..Policy::default() }).unwrap();
        let pinned = cache.open_shared(shared_prefix.to_vec());
        let (mut lease, _) = cache.acquire(&pinned, cache.find(&pinned, 0)).unwrap();
        cache.commit(&pinned, &mut lease, shared_prefix.len());
        Self { cache, prompt_tokens: 0, cached_tokens: 0 }
    }

    fn open(&mut self, prompt: &[u32]) -> Chain {
        let content = Content { tokens: prompt.to_vec(), ..Content::default() };
        self.cache.open(&Tenant::Listed("a".into()), None, content).unwrap()
    }

    /// Returns the tokens that it reused.
    fn run(&mut self, chain: Chain) -> usize {
        let found = self.cache.find(&chain, chain.prompt_len() - 1);
        let cached = found.tokens();
        let (mut lease, _) = self.cache.acquire(&chain, found).unwrap();
        self.cache.commit(&chain, &mut lease, chain.prompt_len());
        self.cache.release(&chain, lease);
        self.cache.close(chain);
        cached
    }

    fn serve(mut self, prompts: &[Vec<u32>]) -> Self {
        for prompt in prompts {
            let chain = self.open(prompt);
            self.prompt_tokens += prompt.len();
            self.cached_tokens += self.run(chain);
        }
        self
    }

    fn reuse(&self) -> f64 {
        self.cached_tokens as f64 / self.prompt_tokens as f64
    }

    fn curve_at(&self, blocks: usize) -> f64 {
        self.cache.report().curve.iter().find(|point| point.blocks == blocks).unwrap().reuse
    }
}

/// Each prompt is the opening, a document and a question that never returns. Small numbers are the likeliest documents.
fn questions(opening: &[u32], documents: u32, document_tokens: usize, question_tokens: usize) -> Vec<Vec<u32>> {
    let mut rng = StdRng::seed_from_u64(1);
    let prompt = |request: u32| {
        let document = f64::from(documents + 1).powf(rng.random()) as u32;
        [opening, &vec![document; document_tokens], &vec![1_000_000 + request; question_tokens]].concat()
    };
    (0..REQUESTS).map(prompt).collect()
}

#[track_caller]
fn assert_curve_is_true(shared_prefix: &[u32], prompts: &[Vec<u32>]) {
    let replica = Replica::new(POOL, shared_prefix).serve(prompts);
    for (blocks, tolerance) in [(POOL, 1e-9), (POOL / 2, 0.05), (2 * POOL, 0.05), (8 * POOL, 0.05)] {
        let estimate = replica.curve_at(blocks);
        let truth = Replica::new(blocks, shared_prefix).serve(prompts).reuse();
        assert!((estimate - truth).abs() < tolerance, "for {blocks} blocks it gives {estimate:.3}, not {truth:.3}");
    }
}

#[test]
fn the_curve_counts_hits_on_a_shared_prefix() {
    let prefix = [0; 2 * BLOCK_SIZE];
    assert_curve_is_true(&prefix, &questions(&prefix, 200, 8 * BLOCK_SIZE, BLOCK_SIZE));
}

#[test]
fn the_curve_counts_matches_that_end_within_a_block() {
    assert_curve_is_true(&[], &questions(&[], 20, 2 * BLOCK_SIZE + 12, 30));
}

#[test]
fn the_curve_counts_what_eviction_gains_over_lru() {
    assert_curve_is_true(&[], &questions(&[], 200, 8 * BLOCK_SIZE, 16 * BLOCK_SIZE));
}

#[test]
fn a_resumed_request_and_a_further_choice_are_no_hits() {
    let mut replica = Replica::new(POOL, &[]);
    let chain = replica.open(&[7; 100]);
    let (mut lease, _) = replica.cache.acquire(&chain, replica.cache.find(&chain, 99)).unwrap();
    replica.cache.commit(&chain, &mut lease, 64);
    replica.cache.pause(&chain, lease);
    let choice = replica.cache.fork(&chain);
    assert_eq!([replica.run(chain), replica.run(choice)], [64, 99]);
    assert_eq!(replica.curve_at(POOL), 0.0);
}
