//! What the engine adds to a request, on a back end that computes nothing.

use std::sync::mpsc::channel;
use std::time::Duration;

use divan::Bencher;
use divan::counter::ItemsCount;
use kvlodge_backend::{Shape, Token};
use kvlodge_cache::{Policy, Tenant, Terms};
use kvlodge_engine::{Config, Elsewhere, Engine, Request, Sampling, Scheduling};
use kvlodge_tests::{Blank, engine_request};

const SHAPE: Shape = Shape { vocabulary: 49_152, blocks: 20_000, block_size: 16 };
const ANSWER_TOKENS: usize = 64;

fn main() {
    divan::main();
}

#[divan::bench(args = [800, 8000])]
fn warm_prompt(bencher: Bencher, tokens: usize) {
    let engine = engine(1);
    serve(&engine, 1, tokens, 1);
    bencher.counter(ItemsCount::new(tokens)).bench(|| serve(&engine, 1, tokens, 1));
}

/// Each stream belongs to a tenant of its own. Counts greedy tokens.
#[divan::bench(args = [1, 16, 256], sample_count = 10)]
fn streams(bencher: Bencher, streams: usize) {
    let engine = engine(streams);
    serve(&engine, streams, 800, 1);
    bencher.counter(ItemsCount::new(streams * ANSWER_TOKENS)).bench(|| serve(&engine, streams, 800, ANSWER_TOKENS));
}

fn engine(tenants: usize) -> Engine {
    let config = Config { max_context: 8192, step_tokens: 512, pressure_window: Duration::from_secs(300) };
    let engine = Engine::start(Blank::new(SHAPE), config).expect("a thread starts");
    let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: SHAPE.blocks, ttl: None };
    let tenants = (0..tenants).map(|tenant| (tenant.to_string(), terms.clone())).collect();
    engine.set_policy(Policy { tenants, ..Policy::default() }).expect("nothing is guaranteed");
    // With no model behind them, steps of the default length would hold few streams.
    engine.set_scheduling(Scheduling { inter_token_target: Some(Duration::from_secs(1)), ..Scheduling::default() });
    engine
}

fn serve(engine: &Engine, tenants: usize, prompt_tokens: usize, max_tokens: usize) {
    let (sender, outcomes) = channel();
    for tenant in 0..tenants {
        let request = Request {
            tenant: Tenant::Listed(tenant.to_string()),
            max_tokens: Some(max_tokens),
            sampling: Sampling { temperature: 0.0, ..Sampling::default() },
            ..engine_request("", (0..prompt_tokens as Token).collect(), sender.clone())
        };
        engine.submit(request, Elsewhere::default()).expect("the request fits");
    }
    outcomes.iter().take(tenants).for_each(|outcome| outcome.expect("the request finishes"));
}
