//! The work that waits for the disk. It runs on threads of its own, and never under the index's lock.

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant, SystemTime};

use futures::SinkExt;
use futures::channel::mpsc;
use kvlodge_backend::Digest;
use kvlodge_cache::Name;
use parking_lot::Mutex;

use crate::Counts;
use crate::folder::Folder;
use crate::index::Index;
use crate::record::{self, Header};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub fn wall_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

pub struct Write {
    pub header: Header,
    pub owner: Digest,
    pub slots: Vec<u8>,
    pub epoch: u64,
}

pub enum Chore {
    Write(Box<Write>),
    /// Answers once all before it is done, and every doomed file is gone.
    Tidy(Sender<()>),
}

pub struct Fetch {
    pub owner: Digest,
    pub names: Vec<Name>,
    pub supply: mpsc::Sender<Vec<u8>>,
}

pub struct Disk {
    pub folder: Folder,
    pub numerics: Digest,
    pub index: Mutex<Index>,
    pub counts: Mutex<Counts>,
    pub queued_writes: AtomicUsize,
    /// What reading a block has lately taken.
    pub read_micros: AtomicU64,
}

impl Disk {
    pub fn new(folder: Folder, numerics: Digest, index: Index) -> Self {
        Self {
            folder,
            numerics,
            index: Mutex::new(index),
            counts: Mutex::default(),
            queued_writes: AtomicUsize::new(0),
            read_micros: AtomicU64::new(0),
        }
    }

    pub fn do_chores(&self, chores: &Receiver<Chore>) {
        let mut is_failing = false;
        let mut swept = Instant::now();
        loop {
            let chore = chores.recv_timeout(SWEEP_INTERVAL);
            // A sweep looks at every tenant, which is too much for each write.
            let is_write = matches!(chore, Ok(Chore::Write(_)));
            if !is_write || swept.elapsed() >= SWEEP_INTERVAL {
                self.index.lock().expire(wall_millis());
                swept = Instant::now();
            }
            self.remove_doomed();
            match chore {
                Ok(Chore::Write(write)) => {
                    let outcome = self.write(*write);
                    self.queued_writes.fetch_sub(1, Relaxed);
                    if let Err(error) = &outcome {
                        self.counts.lock().failed += 1;
                        if !is_failing {
                            tracing::warn!("blocks are not spilled until the disk takes writes again: {error}");
                        }
                    }
                    is_failing = outcome.is_err();
                }
                Ok(Chore::Tidy(done)) => _ = done.send(()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn write(&self, Write { header, owner, mut slots, epoch }: Write) -> io::Result<()> {
        let has_room = self.index.lock().make_room(&header, epoch);
        if !has_room {
            return Ok(());
        }
        self.remove_doomed();
        header.seal(&owner, &mut slots).ok_or_else(|| io::Error::other("a block could not be encrypted"))?;
        self.folder.write(&header, &slots)?;
        // The policy can have changed during the write.
        let is_kept = self.index.lock().admit(header, epoch);
        if is_kept {
            self.counts.lock().written += 1;
        } else {
            self.folder.remove(Name(header.name));
        }
        Ok(())
    }

    fn remove_doomed(&self) {
        let doomed = std::mem::take(&mut self.index.lock().doomed);
        for name in doomed {
            self.folder.remove(name);
        }
    }

    pub fn do_fetches(&self, fetches: &Mutex<Receiver<Fetch>>) {
        loop {
            let next = fetches.lock().recv();
            let Ok(fetch) = next else { return };
            self.fetch(fetch);
        }
    }

    fn fetch(&self, Fetch { owner, names, mut supply }: Fetch) {
        for name in names {
            let is_held = self.index.lock().holds(&name, wall_millis());
            if supply.is_closed() || !is_held {
                return;
            }
            let started = Instant::now();
            let file = self.folder.read(name);
            let slots = file.and_then(|file| record::open(file, &self.numerics, &owner, &name.0));
            let Some(slots) = slots else {
                self.drop_damaged(name);
                return;
            };
            self.count_read(started.elapsed());
            _ = futures::executor::block_on(supply.send(slots));
        }
    }

    fn drop_damaged(&self, name: Name) {
        // A file that has made way for another since it was asked for is not damaged.
        let was_held = self.index.lock().remove(name);
        if was_held {
            self.counts.lock().damaged += 1;
        }
    }

    fn count_read(&self, took: Duration) {
        let earlier = self.read_micros.load(Relaxed);
        let average = (earlier * 7 + took.as_micros() as u64) / 8;
        self.read_micros.store(average, Relaxed);
        self.counts.lock().read += 1;
    }
}
