use std::time::Duration;

use kvlodge_cache::{Cache, CacheConfig, CacheReport, Content, Eviction, Policy, Tenant, Terms};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const POOL: usize = 1000;
const PROMPT_BLOCKS: usize = 10;
const WINDOW: Duration = Duration::from_secs(300);

struct Replica {
    cache: Cache,
    now: Duration,
}

impl Replica {
    fn new(limit_blocks: usize) -> Self {
        let mut cache = Cache::new(CacheConfig {
            blocks: POOL,
            block_size: 4,
            max_context: 4096,
            pressure_window: WINDOW,
            eviction: Eviction::Learned,
            explains_misses: true,
        });
        let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks, ttl: None };
        let tenants = ["a", "b"].map(|name| (name.to_owned(), terms.clone())).into();
        cache.set_policy(Policy { tenants, ..Policy::default() }).unwrap();
        Self { cache, now: Duration::ZERO }
    }

    /// Ten requests a second, for two windows.
    fn serve(&mut self, mut next: impl FnMut(usize) -> (&'static str, usize)) -> CacheReport {
        for request in 0..6000 {
            let (tenant, document) = next(request);
            let prompt = Content { tokens: vec![document as u32; PROMPT_BLOCKS * 4], ..Content::default() };
            let chain = self.cache.open(&Tenant::Listed(tenant.into()), None, prompt).unwrap();
            let (mut lease, _) = self.cache.acquire(&chain, self.cache.find(&chain, chain.prompt_len() - 1)).unwrap();
            self.now += Duration::from_millis(100);
            self.cache.advance(self.now);
            self.cache.commit(&chain, &mut lease, chain.prompt_len());
            self.cache.release(&chain, lease);
            self.cache.close(chain);
        }
        self.cache.report()
    }
}

#[track_caller]
fn assert_near(pressure: f64, truth: f64) {
    assert!((pressure / truth - 1.0).abs() < 0.2, "the pressure is {pressure}, not {truth}");
}

#[test]
fn a_pool_full_of_prompts_that_never_return_has_no_pressure() {
    let report = Replica::new(POOL).serve(|request| ("a", request));
    assert_eq!(report.free, 0);
    assert!(report.pressure < 0.05, "{}", report.pressure);
}

#[test]
fn pressure_is_the_working_set_over_the_pool() {
    for truth in [0.5, 1.0, 2.0] {
        let (documents, mut rng) = ((truth * (POOL / PROMPT_BLOCKS) as f64) as usize, StdRng::seed_from_u64(1));
        assert_near(Replica::new(POOL).serve(|request| ("a", request % documents)).pressure, truth);
        assert_near(Replica::new(POOL).serve(|_| ("a", rng.random_range(0..documents))).pressure, truth);
        assert_near(Replica::new(POOL).serve(|n| (["a", "b"][n % 2], n % documents)).pressure, truth);
    }
}

#[test]
fn a_limit_caps_what_a_tenant_counts_for() {
    let report = Replica::new(POOL / 4).serve(|request| ("a", rand_document(request, 100)));
    assert_near(report.pressure, 0.25);
    assert_near(report.tenants[0].pressure, 4.0);
}

#[test]
fn the_curve_gives_the_reuse_of_other_pool_sizes() {
    let report = Replica::new(POOL).serve(|request| ("a", rand_document(request, 200)));
    for point in report.curve.iter().filter(|point| point.blocks > 0) {
        assert_near(point.reuse, (point.blocks as f64 / 2000.0).min(1.0));
    }
}

#[test]
fn pressure_falls_to_nothing_after_an_idle_window() {
    let mut replica = Replica::new(POOL);
    replica.serve(|request| ("a", request % 200));
    replica.cache.advance(replica.now + WINDOW);
    assert_eq!(replica.cache.report().pressure, 0.0);
}

fn rand_document(request: usize, documents: usize) -> usize {
    StdRng::seed_from_u64(request as u64).random_range(0..documents)
}
