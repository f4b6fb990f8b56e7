//! What marks do within a tenant, and that they do nothing between tenants.

use std::time::Duration;

use kvlodge_cache::{Cache, CacheConfig, Content, Eviction, Hints, Policy, Retention, Tenant, Terms};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const POOL: usize = 60;
const BLOCK: usize = 4;
const HOUR: u64 = 3600;

struct Replica {
    cache: Cache,
    now: Duration,
}

fn document(number: u32, blocks: usize) -> Vec<u32> {
    vec![number; blocks * BLOCK]
}

impl Replica {
    fn new(eviction: Eviction, ttl: Option<Duration>) -> Self {
        let mut cache = Cache::new(CacheConfig {
            blocks: POOL,
            block_size: BLOCK,
            max_context: 4096,
            pressure_window: Duration::from_secs(300),
            eviction,
            explains_misses: false,
        });
        let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: POOL, ttl };
        let tenants = ["a", "b", "c"].map(|name| (name.to_owned(), terms.clone())).into();
        cache.set_policy(Policy { tenants, ..Policy::default() }).unwrap();
        Self { cache, now: Duration::ZERO }
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.cache.advance(self.now);
    }

    fn open(&mut self, tenant: &str, tokens: &[u32]) -> kvlodge_cache::Chain {
        let prompt = Content { tokens: tokens.to_vec(), ..Content::default() };
        self.cache.open(&Tenant::Listed(tenant.into()), None, prompt).unwrap()
    }

    /// Takes a second, and marks the prompt for `seconds` unless that is zero.
    fn ask(&mut self, tenant: &str, tokens: &[u32], seconds: u64) {
        self.wait(1);
        let mut chain = self.open(tenant, tokens);
        let retention = (seconds > 0).then(|| Retention { tokens: usize::MAX, duration: Duration::from_secs(seconds) });
        chain.set_hints(&Hints { retentions: Vec::from_iter(retention), key: None });
        let (mut lease, _) = self.cache.acquire(&chain, self.cache.find(&chain, tokens.len() - 1)).unwrap();
        self.cache.commit(&chain, &mut lease, tokens.len());
        self.cache.release(&chain, lease);
        self.cache.close(chain);
    }

    fn held(&mut self, tenant: &str, tokens: &[u32]) -> usize {
        let chain = self.open(tenant, tokens);
        let held = self.cache.find(&chain, tokens.len()).tokens();
        self.cache.close(chain);
        held
    }

    fn blocks_by_tenant(&self) -> Vec<usize> {
        self.cache.report().tenants.iter().map(|tenant| tenant.retained).collect()
    }
}

/// After each of the same requests, the blocks of each tenant, and in the end the tokens left of each prompt.
/// Tenants `a` and `b` mark a third of theirs for `seconds`.
fn replay(seed: u64, eviction: Eviction, seconds: u64) -> (Vec<Vec<usize>>, Vec<usize>) {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut replica = Replica::new(eviction, None);
    let mut prompts = Vec::new();
    let mut blocks = Vec::new();
    for number in 0..60 {
        let tenant = ["a", "b", "c"][rng.random_range(0..3)];
        let tokens = vec![number; rng.random_range(2 * BLOCK..12 * BLOCK)];
        let is_marked = tenant != "c" && rng.random_ratio(1, 3);
        replica.ask(tenant, &tokens, if is_marked { seconds } else { 0 });
        blocks.push(replica.blocks_by_tenant());
        prompts.push((tenant, tokens));
    }
    (blocks, prompts.iter().map(|(tenant, tokens)| replica.held(tenant, tokens)).collect())
}

#[test]
fn which_tenant_loses_a_block_does_not_depend_on_marks() {
    let mut kept_other_prompts = 0;
    for seed in 0..100 {
        let [marking, plain] = [[HOUR, 10][seed as usize % 2], 0].map(|seconds| replay(seed, Eviction::Lru, seconds));
        assert_eq!(marking.0, plain.0, "seed {seed}");
        kept_other_prompts += usize::from(marking.1 != plain.1);
    }
    assert!(kept_other_prompts > 30, "{kept_other_prompts}");
}

/// Learned ranks change places as they age, which blocks of one chain cannot. So here the two agree only on average.
#[test]
fn nor_do_marks_take_from_another_tenant_under_the_learned_order() {
    let [lasting, brief, plain] = [HOUR, 15, 0].map(|seconds| {
        let holdings = (0..20).flat_map(|seed| replay(seed, Eviction::Learned, seconds).0);
        holdings.map(|blocks| blocks[2]).sum::<usize>()
    });
    println!("{lasting} {brief} {plain}");
    assert!(100 * lasting.min(brief) >= 98 * plain, "{lasting} and {brief} against {plain}");
}

#[test]
fn small_marked_branches_do_not_shelter_their_trunk_from_other_tenants() {
    let [marking, plain] = [HOUR, 0].map(|seconds| {
        let mut replica = Replica::new(Eviction::Lru, None);
        for branch in [2, 3] {
            replica.ask("a", &[document(1, 18), document(branch, 1)].concat(), seconds);
        }
        replica.ask("b", &document(4, 20), 0);
        replica.ask("a", &document(5, 20), 0);
        replica.ask("c", &document(6, 25), 0);
        (replica.blocks_by_tenant(), replica.held("a", &document(1, 18)) / BLOCK)
    });
    assert_eq!((marking, plain), ((vec![20, 15, 25], 18), (vec![20, 15, 25], 0)));
}

/// What is left of the first `tokens` of a document once its tenant has filled the pool.
fn survivors(replica: &mut Replica, tokens: usize) -> usize {
    replica.ask("a", &document(2, 30), 0);
    replica.ask("a", &document(3, 30), 0);
    replica.held("a", &vec![1; tokens])
}

#[test]
fn a_mark_lasts_its_time_or_the_ttl_also_in_blocks_that_stay_in_use() {
    for (seconds, ttl, kept) in [(HOUR, None, 40), (100, None, 0), (HOUR, Some(100), 0), (HOUR, Some(130), 40)] {
        let mut replica = Replica::new(Eviction::Lru, ttl.map(Duration::from_secs));
        replica.ask("a", &document(1, 10), seconds);
        for _ in 0..2 {
            replica.wait(55);
            replica.ask("a", &document(1, 10), 0);
        }
        assert_eq!(survivors(&mut replica, 40), kept, "{seconds} s under a ttl of {ttl:?}");
    }
}

#[test]
fn a_partial_block_keeps_its_mark_when_an_unmarked_request_repeats_or_extends_it() {
    for tokens in [10, 11, 30] {
        let mut replica = Replica::new(Eviction::Lru, None);
        replica.ask("a", &[1; 10], HOUR);
        replica.ask("a", &vec![1; tokens], 0);
        assert_eq!(survivors(&mut replica, 10), 10, "{tokens}");
    }
}
