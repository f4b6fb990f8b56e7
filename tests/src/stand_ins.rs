//! A back end and a request for engines that run no model.

use std::sync::mpsc::Sender;

use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape, Token};
use kvlodge_cache::Tenant;
use kvlodge_engine::{Admission, Failure, Finish, Flow, Listener, Request, Sampling, Score};

/// Its blocks hold nothing, and its logits favour a token that the position decides.
pub struct Blank {
    shape: Shape,
    logits: Vec<f32>,
    /// What a block is exported as.
    pub slots: Vec<u8>,
    /// What a step gives.
    pub step: fn() -> Result<(), BackendError>,
    pub probe: fn() -> Result<(), BackendError>,
}

impl Blank {
    pub fn new(shape: Shape) -> Box<Self> {
        Box::new(Self {
            shape,
            logits: vec![0.0; shape.vocabulary],
            slots: Vec::new(),
            step: || Ok(()),
            probe: || Ok(()),
        })
    }
}

impl Backend for Blank {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn probe(&mut self) -> Result<(), BackendError> {
        (self.probe)()
    }

    fn copy(&mut self, _: BlockId, _: BlockId, _: usize) -> Result<(), BackendError> {
        Ok(())
    }

    fn export(&self, _: BlockId) -> Result<Vec<u8>, BackendError> {
        Ok(self.slots.clone())
    }

    fn import(&mut self, _: BlockId, _: &[u8]) -> Result<(), BackendError> {
        Ok(())
    }

    fn forward(&mut self, runs: &[Run], logits: &mut LogitSink) -> Result<(), BackendError> {
        (self.step)()?;
        for (index, run) in runs.iter().enumerate() {
            let end = run.start + run.tokens.len();
            for position in end - run.logit_rows..end {
                let likeliest = position * 7919 % self.shape.vocabulary;
                self.logits[likeliest] = 1.0;
                logits(index, position, &self.logits);
                self.logits[likeliest] = 0.0;
            }
        }
        Ok(())
    }
}

/// Asks for one token, as an unlisted tenant.
pub fn engine_request(tenant: &str, prompt: Vec<Token>, outcome: Sender<Result<(), Failure>>) -> Request {
    Request {
        tenant: Tenant::Unlisted(tenant.into()),
        cache_salt: None,
        arrived: 0,
        prompt,
        adapter: None,
        media: Vec::new(),
        max_tokens: Some(1),
        sampling: Sampling::default(),
        stop_tokens: Vec::new(),
        logprobs: None,
        turn_starts: Vec::new(),
        hints: Default::default(),
        prompt_logprobs: None,
        choices: vec![None],
        listener: Box::new(Outcome(outcome)),
    }
}

/// Passes on how its request ended, and nothing else.
struct Outcome(Sender<Result<(), Failure>>);

impl Listener for Outcome {
    fn admitted(&mut self, _: Admission) {}

    fn prompt_score(&mut self, _: Token, _: Score) {}

    fn token(&mut self, _: usize, _: Token, _: Option<Score>) -> Flow {
        Flow::Continue
    }

    fn choice_finished(&mut self, _: usize, _: Finish) {}

    fn finished(&mut self, outcome: Result<(), Failure>) {
        _ = self.0.send(outcome);
    }

    fn is_gone(&self) -> bool {
        false
    }
}
