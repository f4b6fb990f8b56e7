//! The cost of a block in a full pool, where every block that is taken evicts another. Prompts never return.

use std::time::Duration;

use divan::Bencher;
use divan::counter::ItemsCount;
use kvlodge_cache::{Cache, CacheConfig, Content, Eviction, Policy, Tenant, Terms};

const BLOCK_SIZE: usize = 16;
const PROMPT_BLOCKS: usize = 50;

fn main() {
    divan::main();
}

#[divan::bench(args = [(100_000, 1), (1_000_000, 1), (100_000, 200), (100_000, 2000)], sample_count = 2000)]
fn blocks_and_tenants(bencher: Bencher, (blocks, tenants): (usize, usize)) {
    let mut cache = Cache::new(CacheConfig {
        blocks,
        block_size: BLOCK_SIZE,
        max_context: 8192,
        pressure_window: Duration::from_secs(300),
        eviction: Eviction::Learned,
        explains_misses: true,
    });
    let terms = Terms { salt: [0; 32], guaranteed_blocks: blocks / tenants / 2, limit_blocks: blocks, ttl: None };
    let listed = (0..tenants).map(|tenant| (tenant.to_string(), terms.clone())).collect();
    cache.set_policy(Policy { tenants: listed, ..Policy::default() }).expect("the guarantees fit");

    let mut served = 0u32;
    let mut serve = || {
        served += 1;
        let len = PROMPT_BLOCKS * BLOCK_SIZE;
        let tokens = (1..=len as u32).map(|position| served.wrapping_mul(position).wrapping_mul(2_654_435_761) >> 8);
        let prompt = Content { tokens: tokens.collect(), ..Content::default() };
        let tenant = Tenant::Listed((served as usize % tenants).to_string());
        let chain = cache.open(&tenant, None, prompt).expect("the tenant is listed");
        let (mut lease, _) = cache.acquire(&chain, cache.find(&chain, len - 1)).expect("the prompt fits");
        cache.commit(&chain, &mut lease, len);
        cache.release(&chain, lease);
        cache.close(chain);
    };
    (0..blocks / PROMPT_BLOCKS).for_each(|_| serve());
    bencher.counter(ItemsCount::new(PROMPT_BLOCKS)).bench_local(serve);
}
