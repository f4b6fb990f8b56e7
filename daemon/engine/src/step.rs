//! The engine's thread: plan under the lock, compute outside it.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use kvlodge_backend::{Backend, BackendError, BlockId};
use kvlodge_cache::Name;

use crate::choices::{Choices, Locked};
use crate::fatal::{Mutex, MutexGuard};
use crate::scheduler::{Batch, Scheduler};
use crate::{Rejection, Tier};

/// How often an idle engine frees expired blocks, and a waiting one looks at its deadlines.
const IDLE_TICK: Duration = Duration::from_millis(250);
/// Not zero, since handed-over blocks were last used before this replica started.
const CLOCK_START: Duration = Duration::from_secs(365 * 24 * 3600);
/// A step with fewer tokens in a run is bound by reading memory, and says nothing of how fast a prompt is computed.
const TIMED_TOKENS: usize = 32;
/// What one tenant's masks may add to a step.
const MASK_TIME: Duration = Duration::from_millis(50);
/// Blocks that are read for the disk at once.
const SPILLED_TOGETHER: usize = 32;

/// Blocks that are asked for, and where their slots go.
pub(crate) type Read<Block> = (Vec<Block>, oneshot::Sender<Vec<Vec<u8>>>);

pub(crate) struct State {
    pub scheduler: Scheduler,
    pub reads: Vec<Read<Name>>,
    pub started: Instant,
    pub last_progress: Instant,
}

impl Locked for Mutex<State> {
    fn with<T>(&self, use_it: impl FnOnce(&mut Scheduler) -> T) -> T {
        use_it(&mut self.lock().scheduler)
    }
}

pub(crate) fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    let mut state = state.lock();
    let now = CLOCK_START + state.started.elapsed();
    state.scheduler.advance(now);
    state
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn run(state: &Weak<Mutex<State>>, mut backend: Box<dyn Backend>, failure: &OnceLock<BackendError>) {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut batch = Batch::default();
    while let Some(state) = state.upgrade() {
        if let Err(error) = step(&state, backend.as_mut(), &mut batch, &waker) {
            tracing::error!(%error, "the back end failed");
            let mut state = lock(&state);
            _ = failure.set(error);
            state.reads.clear();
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
    let mut planning = lock(state);
    let State { scheduler, reads, .. } = &mut *planning;
    let held = |names: Vec<Name>| names.iter().map_while(|name| scheduler.cache.block_named(name)).collect();
    let reads: Vec<Read<BlockId>> = reads.drain(..).map(|(names, reply)| (held(names), reply)).collect();
    scheduler.plan(batch, waker);
    let tier = scheduler.tier.clone();
    drop(planning);

    // Blocks that the plan has given away still hold their slots, until the first write below.
    for (blocks, reply) in reads {
        _ = reply.send(backend.export_all(&blocks)?);
    }
    if let Some(tier) = tier {
        spill(backend, &*tier, batch)?;
    }
    backend.copy_all(&batch.copies.iter().map(|copy| (copy.from, copy.to, copy.slots)).collect::<Vec<_>>())?;
    for (block, slots) in batch.imports.drain(..) {
        backend.import(block, &slots)?;
    }
    let started = Instant::now();
    if batch.runs.is_empty() {
        backend.probe()?;
    } else {
        backend.choose(&batch.runs, &mut Choices::new(state, MASK_TIME))?;
    }

    let mut state = lock(state);
    let tokens: usize = batch.runs.iter().map(|run| run.tokens.len()).sum();
    if batch.runs.iter().any(|run| run.tokens.len() >= TIMED_TOKENS) {
        let pace = &mut state.scheduler.token_pace;
        *pace = (*pace + started.elapsed().div_f64(tokens as f64)) / 2;
    }
    state.scheduler.complete();
    if !batch.runs.is_empty() || batch.awaits_input || !state.scheduler.has_work() {
        state.last_progress = Instant::now();
    }
    Ok(())
}

fn spill(backend: &dyn Backend, tier: &dyn Tier, batch: &mut Batch) -> Result<(), BackendError> {
    let mut unstored = batch.exports.len();
    // Parents come first, since without them their children are of no use.
    let mut leaving = batch.exports.drain(..).rev().peekable();
    while leaving.peek().is_some() && tier.has_room() {
        let (blocks, metas): (Vec<_>, Vec<_>) = leaving.by_ref().take(SPILLED_TOGETHER).unzip();
        let read = metas.into_iter().zip(backend.export_all(&blocks)?);
        for (meta, slots) in read.take_while(|_| tier.has_room()) {
            tier.store(meta, slots);
            unstored -= 1;
        }
    }
    if unstored > 0 {
        tier.count_skipped(unstored);
    }
    Ok(())
}
