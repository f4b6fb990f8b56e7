//! An engine that notes the steps in which it answers.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape, Token};
use kvlodge_cache::{Policy, Tenant, Terms};
use kvlodge_engine::{
    Admission, Config, Elsewhere, Engine, Failure, Finish, Flow, Listener, Request, Sampling, Scheduling, Score,
};
use parking_lot::Mutex;

use crate::steps::Step;

const ANSWER_TOKENS: usize = 128;
const TENANT: &str = "bench";

/// What happened once every stream had its first token.
#[derive(Default)]
pub struct Record {
    pub steps: Vec<Step>,
    /// For each stream, the tokens that these steps gave it.
    pub tokens: Vec<usize>,
    has_started: Vec<bool>,
}

pub struct Recorder {
    engine: Engine,
    shared: Shared,
    end_tokens: Vec<Token>,
}

impl Recorder {
    pub fn new(backend: Box<dyn Backend>, end_tokens: &[Token]) -> Self {
        let terms = Terms { salt: [0; 32], guaranteed_blocks: 0, limit_blocks: backend.shape().blocks, ttl: None };
        let shared = Shared { backend: Arc::new(Mutex::new(backend)), record: Arc::default() };
        let config = Config { max_context: 2048, step_tokens: 2048, pressure_window: Duration::from_secs(300) };
        let engine = Engine::start(Box::new(shared.clone()), config).unwrap();
        engine.set_policy(Policy { tenants: [(TENANT.to_owned(), terms)].into(), ..Policy::default() }).unwrap();
        // So that the streams start together, and the steps do not depend on this machine's speed.
        engine.set_scheduling(Scheduling { inter_token_target: Some(Duration::MAX), ..Scheduling::default() });
        Self { engine, shared, end_tokens: end_tokens.to_vec() }
    }

    /// Answers the prompts together.
    pub fn answer(&self, prompts: &[Vec<Token>], temperature: f32) -> Record {
        let (streams, record) = (prompts.len(), &self.shared.record);
        *record.lock() = Record { steps: Vec::new(), tokens: vec![0; streams], has_started: vec![false; streams] };
        let (done, outcomes) = channel();
        for (stream, prompt) in prompts.iter().enumerate() {
            let request = Request {
                tenant: Tenant::Listed(TENANT.to_owned()),
                cache_salt: None,
                arrived: 0,
                prompt: prompt.clone(),
                adapter: None,
                media: Vec::new(),
                max_tokens: Some(ANSWER_TOKENS),
                sampling: Sampling { temperature, seed: prompt.len() as u64, ..Sampling::default() },
                stop_tokens: self.end_tokens.clone(),
                logprobs: None,
                turn_starts: Vec::new(),
                hints: Default::default(),
                prompt_logprobs: None,
                choices: vec![None],
                listener: Box::new(Counter { stream, record: record.clone(), done: done.clone() }),
            };
            self.engine.submit(request, Elsewhere::default()).unwrap();
        }
        outcomes.iter().take(streams).for_each(Result::unwrap);
        std::mem::take(&mut record.lock())
    }

    /// Ends the engine, since `use_it` may overwrite the blocks that it has cached.
    pub fn finish<T>(self, use_it: impl FnOnce(&mut dyn Backend) -> T) -> T {
        drop(self.engine);
        use_it(self.shared.backend.lock().as_mut())
    }
}

#[derive(Clone)]
struct Shared {
    backend: Arc<Mutex<Box<dyn Backend>>>,
    record: Arc<Mutex<Record>>,
}

impl Backend for Shared {
    fn shape(&self) -> Shape {
        self.backend.lock().shape()
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> Result<(), BackendError> {
        self.backend.lock().copy(from, to, slots)
    }

    fn export(&self, block: BlockId) -> Result<Vec<u8>, BackendError> {
        self.backend.lock().export(block)
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> Result<(), BackendError> {
        self.backend.lock().import(block, bytes)
    }

    fn forward(&mut self, runs: &[Run], logits: &mut LogitSink) -> Result<(), BackendError> {
        let mut record = self.record.lock();
        if !record.has_started.contains(&false) {
            record.steps.push(Step { streams: runs.len(), rows: runs.iter().map(|run| run.tokens.len()).sum() });
        }
        drop(record);
        self.backend.lock().forward(runs, logits)
    }
}

struct Counter {
    stream: usize,
    record: Arc<Mutex<Record>>,
    done: Sender<Result<(), Failure>>,
}

impl Listener for Counter {
    fn admitted(&mut self, _: Admission) {}

    fn prompt_score(&mut self, _: Token, _: Score) {}

    fn token(&mut self, _: usize, _: Token, _: Option<Score>) -> Flow {
        let mut record = self.record.lock();
        record.has_started[self.stream] = true;
        record.tokens[self.stream] += usize::from(!record.steps.is_empty());
        Flow::Continue
    }

    fn choice_finished(&mut self, _: usize, _: Finish) {}

    fn finished(&mut self, outcome: Result<(), Failure>) {
        self.done.send(outcome).unwrap();
    }

    fn is_gone(&self) -> bool {
        false
    }
}
