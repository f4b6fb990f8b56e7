//! The engine's thread, and the handle that other threads use.

use std::time::Duration;

use kvlodge_backend::{Backend, Digest};
use kvlodge_cache::{CacheReport, Policy, PolicyError, Tenant};

use crate::{Rejection, Request};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub max_context: usize,
    /// The most tokens in one step, over all runs.
    pub step_tokens: usize,
    pub pressure_window: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub cache: CacheReport,
    pub waiting: usize,
    pub running: usize,
    pub preemptions: u64,
    pub waiting_adapters: Vec<Digest>,
    pub running_adapters: Vec<Digest>,
}

/// No method waits for a step. The thread ends with the last clone.
#[derive(Clone)]
pub struct Engine {}

impl Engine {
    pub fn start(_backend: Box<dyn Backend>, _config: Config) -> std::io::Result<Self> {
        todo!()
    }

    /// On an error the policy before it stays in force.
    pub fn set_policy(&self, _policy: Policy) -> Result<(), PolicyError> {
        todo!()
    }

    /// In tokens, prompt and answer together.
    pub fn largest_request(&self, _tenant: &Tenant) -> Result<usize, Rejection> {
        todo!()
    }

    /// A rejected request's listener is dropped without a call.
    pub fn submit(&self, _request: Request) -> Result<(), Rejection> {
        todo!()
    }

    pub fn snapshot(&self) -> Snapshot {
        todo!()
    }

    /// False once the back end has failed, and while the engine has work and makes no progress.
    pub fn is_healthy(&self) -> bool {
        todo!()
    }
}
