//! The engine's thread: plan under the lock, compute outside it.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use kvlodge_backend::{Backend, BackendError, BlockId};
use kvlodge_cache::Name;

use crate::Rejection;
use crate::fatal::{Mutex, MutexGuard};
use crate::scheduler::{Batch, Scheduler};

/// How often an idle engine frees expired blocks, and a waiting one looks at its deadlines.
const IDLE_TICK: Duration = Duration::from_millis(250);
/// Not zero, since inherited blocks were last used before this replica started.
const CLOCK_START: Duration = Duration::from_secs(365 * 24 * 3600);
/// A smaller step is bound by reading the weights, and says nothing of how fast a prompt is computed.
const TIMED_TOKENS: usize = 32;

/// Blocks that are asked for, and where their slots go.
pub(crate) type Read<Block> = (Vec<Block>, oneshot::Sender<Vec<Vec<u8>>>);

pub(crate) struct State {
    pub scheduler: Scheduler,
    pub reads: Vec<Read<Name>>,
    pub started: Instant,
    pub last_progress: Instant,
    pub is_broken: bool,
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

pub(crate) fn run(state: &Weak<Mutex<State>>, mut backend: Box<dyn Backend>) {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut batch = Batch::default();
    while let Some(state) = state.upgrade() {
        if let Err(error) = step(&state, backend.as_mut(), &mut batch, &waker) {
            tracing::error!(%error, "the back end failed");
            let mut state = lock(&state);
            state.is_broken = true;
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
        _ = reply.send(blocks.into_iter().map(|block| backend.export(block)).collect::<Result<_, _>>()?);
    }
    // Parents come first, since without them their children are of no use.
    for (block, traveller) in batch.exports.drain(..).rev() {
        if let Some(tier) = tier.as_ref().filter(|tier| tier.has_room()) {
            tier.store(traveller, backend.export(block)?);
        }
    }
    for copy in &batch.copies {
        backend.copy(copy.from, copy.to, copy.slots)?;
    }
    for (block, slots) in batch.imports.drain(..) {
        backend.import(block, &slots)?;
    }
    let started = Instant::now();
    if !batch.runs.is_empty() {
        backend.forward(&batch.runs, &mut |run, position, logits| {
            state.lock().scheduler.take_logits(run, position, logits);
        })?;
    }

    let mut state = lock(state);
    let tokens: usize = batch.runs.iter().map(|run| run.tokens.len()).sum();
    if tokens >= TIMED_TOKENS {
        let pace = &mut state.scheduler.token_pace;
        *pace = (*pace + started.elapsed().div_f64(tokens as f64)) / 2;
    }
    state.scheduler.complete();
    if !batch.runs.is_empty() || batch.awaits_input || !state.scheduler.has_work() {
        state.last_progress = Instant::now();
    }
    Ok(())
}
