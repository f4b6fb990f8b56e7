//! The engine's thread, and the handle that other threads use.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use kvlodge_backend::{Backend, BackendError, Digest};
use kvlodge_cache::{CacheReport, Policy, PolicyError, Tenant};
use parking_lot::{Mutex, MutexGuard};

use crate::scheduler::{Batch, Scheduler};
use crate::{Rejection, Request};

/// How often an idle engine frees expired blocks.
const IDLE_TICK: Duration = Duration::from_millis(500);
/// Longer than one step of a large model on a small CPU.
const STALL: Duration = Duration::from_secs(180);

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
    /// Those of the waiting requests whose tenant is at its own limit, which a larger pool would not help.
    pub waiting_at_limit: usize,
    pub running: usize,
    pub preemptions: u64,
    pub waiting_adapters: Vec<Digest>,
    pub running_adapters: Vec<Digest>,
}

struct State {
    scheduler: Scheduler,
    started: Instant,
    last_progress: Instant,
    is_broken: bool,
}

/// The lock is free while the back end computes.
fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    let mut state = state.lock();
    let now = state.started.elapsed();
    state.scheduler.advance(now);
    state
}

/// No method waits for a step. The thread ends with the last clone.
#[derive(Clone)]
pub struct Engine {
    state: Arc<Mutex<State>>,
    thread: Thread,
}

impl Engine {
    pub fn start(backend: Box<dyn Backend>, config: Config) -> std::io::Result<Self> {
        let (scheduler, started) = (Scheduler::new(backend.shape(), config), Instant::now());
        let state = Arc::new(Mutex::new(State { scheduler, started, last_progress: started, is_broken: false }));
        let weak = Arc::downgrade(&state);
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            // A process whose engine is gone would look healthy and answer nothing.
            if catch_unwind(AssertUnwindSafe(|| run(&weak, backend))).is_err() {
                std::process::exit(101);
            }
        })?;
        Ok(Self { state, thread: thread.thread().clone() })
    }

    /// On an error the policy before it stays in force.
    pub fn set_policy(&self, policy: Policy) -> Result<(), PolicyError> {
        lock(&self.state).scheduler.set_policy(policy)?;
        self.thread.unpark();
        Ok(())
    }

    /// In tokens, prompt and answer together.
    pub fn largest_request(&self, tenant: &Tenant) -> Result<usize, Rejection> {
        self.state.lock().scheduler.largest_request(tenant)
    }

    /// A rejected request's listener is dropped without a call.
    pub fn submit(&self, request: Request) -> Result<(), Rejection> {
        let mut state = lock(&self.state);
        if state.is_broken {
            return Err(Rejection::Broken);
        }
        state.scheduler.submit(request)?;
        drop(state);
        self.thread.unpark();
        Ok(())
    }

    pub fn snapshot(&self) -> Snapshot {
        lock(&self.state).scheduler.snapshot()
    }

    /// False once the back end has failed, and while the engine has work and makes no progress.
    pub fn is_healthy(&self) -> bool {
        self.state.try_lock_for(STALL).is_some_and(|state| !state.is_broken && state.last_progress.elapsed() < STALL)
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn run(state: &Weak<Mutex<State>>, mut backend: Box<dyn Backend>) {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut batch = Batch::default();
    while let Some(state) = state.upgrade() {
        if let Err(error) = step(&state, backend.as_mut(), &mut batch, &waker) {
            tracing::error!(%error, "the back end failed");
            let mut state = lock(&state);
            state.is_broken = true;
            state.scheduler.fail_all(&Rejection::Broken.into());
            return;
        }
        drop(state);
        if batch.runs.is_empty() {
            thread::park_timeout(IDLE_TICK);
        }
    }
}

fn step(state: &Mutex<State>, backend: &mut dyn Backend, batch: &mut Batch, waker: &Waker) -> Result<(), BackendError> {
    lock(state).scheduler.plan(batch, waker);
    for copy in &batch.copies {
        backend.copy(copy.from, copy.to, copy.slots)?;
    }
    if !batch.runs.is_empty() {
        backend.forward(&batch.runs, &mut |run, position, logits| {
            state.lock().scheduler.take_logits(run, position, logits);
        })?;
    }
    let mut state = lock(state);
    state.scheduler.complete();
    if !batch.runs.is_empty() || batch.awaits_media || !state.scheduler.has_work() {
        state.last_progress = Instant::now();
    }
    Ok(())
}
