//! Threads that stay hot between the operations of a step, and sleep between bursts of steps.
//!
//! Each thread starts on its own stretch of an operation's tasks, which keeps its data in its own cache, and then takes
//! what is left of the others'. So a thread that is asleep, or has no core, holds up nothing that it has not begun.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::memory::Buffer;

/// The floats that each thread has to itself.
pub(crate) const SCRATCH: usize = 400_000;
/// A waiting thread spins this often, then offers its core to others for [`PATIENCE`], and then sleeps.
const SPINS: usize = 256;
const PATIENCE: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(100);

/// Takes a task's number and the thread's scratch memory.
type Task<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// Has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// Unclaimed tasks: the first in the low half, and the end in the high half.
#[derive(Default)]
struct Stretch(AtomicU64);

impl Stretch {
    fn bounds(bits: u64) -> (usize, usize) {
        (bits as u32 as usize, (bits >> 32) as usize)
    }

    fn is_empty(&self) -> bool {
        let (first, end) = Self::bounds(self.0.load(Relaxed));
        first == end
    }

    /// Its owner claims from the front, and others from the back.
    fn claim(&self, own: bool) -> Option<usize> {
        let shrink = |bits| {
            let (first, end) = Self::bounds(bits);
            (first < end).then(|| if own { bits + 1 } else { bits - (1 << 32) })
        };
        let (first, end) = Self::bounds(self.0.fetch_update(AcqRel, Relaxed, shrink).ok()?);
        Some(if own { first } else { end - 1 })
    }
}

#[derive(Default)]
struct Shared {
    stretches: Vec<Apart<Stretch>>,
    /// Points to a [`Task`] while any task is unfinished.
    task: AtomicPtr<()>,
    unfinished: Apart<AtomicUsize>,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Shared {
    fn work(&self, thread: usize, scratch: &mut [f32]) {
        let mut finished = 0;
        for owner in (thread..self.stretches.len()).chain(0..thread) {
            while let Some(index) = self.stretches[owner].0.claim(owner == thread) {
                // SAFETY: `run` set the pointer before it offered the claimed task, and waits until that is finished.
                let task = unsafe { *self.task.load(Relaxed).cast::<Task>() };
                if catch_unwind(AssertUnwindSafe(|| task(index, scratch))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        self.unfinished.0.fetch_sub(finished, Release);
    }
}

pub(crate) struct Threads {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer<f32>,
}

impl Threads {
    /// `count` includes the thread that calls [`Self::run`].
    pub fn new(count: usize) -> io::Result<Self> {
        let stretches = (0..count.max(1)).map(|_| Apart::default()).collect();
        let shared = Arc::new(Shared { stretches, ..Shared::default() });
        let mut threads = Self { shared, workers: Vec::new(), scratch: Buffer::new(SCRATCH)? };
        for thread in 1..count {
            let (shared, mut scratch) = (threads.shared.clone(), Buffer::new(SCRATCH)?);
            let serve = move || {
                while !shared.closed.load(Relaxed) {
                    wait(|| !shared.stretches[thread].0.is_empty() || shared.closed.load(Relaxed), thread::park);
                    shared.work(thread, &mut scratch);
                }
            };
            threads.workers.push(thread::Builder::new().name(format!("kernels-{thread}")).spawn(serve)?);
        }
        Ok(threads)
    }

    pub fn count(&self) -> usize {
        self.shared.stretches.len()
    }

    /// Runs each of the tasks `0..tasks` once, and returns when all are finished.
    pub fn run(&mut self, tasks: usize, task: Task) {
        let threads = self.count().min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(|index| task(index, &mut self.scratch));
        }
        assert!(u32::try_from(tasks).is_ok());
        let shared = &*self.shared;
        shared.task.store(std::ptr::from_ref(&task).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        for thread in (0..threads).rev() {
            let [first, end] = [thread, thread + 1].map(|bound| (bound * tasks).div_ceil(threads) as u64);
            shared.stretches[thread].0.0.store(end << 32 | first, Release);
        }
        self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());
        shared.work(0, &mut self.scratch);
        wait(|| shared.unfinished.0.load(Acquire) == 0, || thread::sleep(NAP));
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.closed.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

/// Returns once `ready` holds.
fn wait(ready: impl Fn() -> bool, sleep: impl Fn()) {
    for _ in 0..SPINS {
        if ready() {
            return;
        }
        std::hint::spin_loop();
    }
    let began = Instant::now();
    while !ready() {
        if began.elapsed() < PATIENCE { thread::yield_now() } else { sleep() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_also_with_more_threads_than_cores() {
        let mut threads = Threads::new(9).unwrap();
        for tasks in (0..40).cycle().take(2000) {
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            threads.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_threads_go_on() {
        let mut threads = Threads::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(6, &|task, _| assert_ne!(task, 4)))).is_err());
        let sum = AtomicUsize::new(0);
        threads.run(6, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 15);
    }
}
