//! The one thread that runs the tower. It holds one tile's activations and a few pictures' tiles at a time.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use image::RgbImage;
use kvlodge_backend::Embedder;
use parking_lot::Mutex;

use crate::picture::Picture;
use crate::tiling::Preprocessing;
use crate::tower::Tower;

/// Pictures whose tiles are kept between jobs. Any other is cut again when its turn comes.
const KEPT_PICTURES: usize = 4;

type Rows = Result<Arc<[f32]>, String>;

pub struct Worker {
    /// Weak, so that a request that has ended costs nothing more.
    queue: Sender<Weak<Job>>,
}

struct Job {
    picture: Arc<Picture>,
    preprocessing: Preprocessing,
    tile: usize,
    state: Mutex<State>,
    queue: Sender<Weak<Job>>,
    this: Weak<Job>,
}

enum State {
    Unasked,
    Queued(Waker),
    Done(Rows),
}

impl Worker {
    pub fn start(tower: Box<dyn Tower>) -> std::io::Result<Self> {
        let (queue, jobs) = channel();
        let runner = Runner { tower, kept: VecDeque::new() };
        std::thread::Builder::new().name("vision".into()).spawn(move || runner.serve(jobs))?;
        Ok(Self { queue })
    }

    pub fn embedder(&self, picture: Arc<Picture>, preprocessing: Preprocessing, tile: usize) -> Arc<dyn Embedder> {
        let state = Mutex::new(State::Unasked);
        let queue = self.queue.clone();
        Arc::<Job>::new_cyclic(|this| Job { picture, preprocessing, tile, state, queue, this: this.clone() })
    }
}

impl Embedder for Job {
    fn poll(&self, waker: &Waker) -> Poll<Rows> {
        let mut state = self.state.lock();
        match &*state {
            State::Done(rows) => return Poll::Ready(rows.clone()),
            State::Unasked if self.queue.send(self.this.clone()).is_err() => {
                return Poll::Ready(Err("the vision tower has stopped".into()));
            }
            _ => *state = State::Queued(waker.clone()),
        }
        Poll::Pending
    }
}

struct Runner {
    tower: Box<dyn Tower>,
    /// Found by address, not by content, so that no request gains time from another's picture.
    kept: VecDeque<(Weak<Picture>, Vec<RgbImage>)>,
}

impl Runner {
    fn serve(mut self, jobs: Receiver<Weak<Job>>) {
        for job in jobs.iter().filter_map(|job| job.upgrade()) {
            // A decoder's panic on a strange file must fail that request, and leave no other waiting for ever.
            let rows = catch_unwind(AssertUnwindSafe(|| self.embed(&job)))
                .unwrap_or_else(|_| Err("its processing failed unexpectedly".into()));
            let before = std::mem::replace(&mut *job.state.lock(), State::Done(rows));
            if let State::Queued(waker) = before {
                waker.wake();
            }
        }
    }

    fn embed(&mut self, job: &Job) -> Rows {
        let picture = Arc::downgrade(&job.picture);
        let kept = self.kept.iter().position(|(other, _)| other.ptr_eq(&picture));
        let tiles = match kept.and_then(|index| self.kept.remove(index)) {
            Some((_, tiles)) => tiles,
            None => job.picture.with_pixels(|pixels| job.preprocessing.cut(pixels)).map_err(|e| e.to_string())?,
        };
        let planes = job.preprocessing.normalize(&tiles[job.tile]);
        if job.tile + 1 < tiles.len() {
            self.kept.push_front((picture, tiles));
        }
        self.kept.retain(|(picture, _)| picture.strong_count() > 0);
        self.kept.truncate(KEPT_PICTURES);
        self.tower.embed(planes).map(Arc::from).map_err(|cause| cause.to_string())
    }
}
