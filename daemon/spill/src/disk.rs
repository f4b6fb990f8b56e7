//! The work that waits for the disk. It runs on threads of its own, and never under the index's lock.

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
    pub fn do_chores(&self, chores: &Receiver<Chore>) {
        let (mut is_failing, mut swept) = (false, Instant::now());
        loop {
            let chore = chores.recv_timeout(SWEEP_INTERVAL);
            // A sweep looks at every tenant, which is too much for each write.
            if !matches!(chore, Ok(Chore::Write(_))) || swept.elapsed() >= SWEEP_INTERVAL {
                self.index.lock().expire(wall_millis());
                swept = Instant::now();
            }
            self.remove_doomed();
            match chore {
                Ok(Chore::Write(write)) => {
                    let outcome = self.write(*write);
                    self.queued_writes.fetch_sub(1, Relaxed);
                    self.counts.lock().failed += u64::from(outcome.is_err());
                    if let (false, Err(error)) = (std::mem::replace(&mut is_failing, outcome.is_err()), outcome) {
                        tracing::warn!("blocks are not spilled until the disk takes writes again: {error}");
                    }
                }
                Ok(Chore::Tidy(done)) => _ = done.send(()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn write(&self, Write { header, owner, mut slots, epoch }: Write) -> std::io::Result<()> {
        let current = || Some(self.index.lock()).filter(|index| index.epoch == epoch);
        if !current().is_some_and(|mut index| index.make_room(&header)) {
            return Ok(());
        }
        self.remove_doomed();
        header.seal(&owner, &mut slots).ok_or_else(|| std::io::Error::other("a block could not be encrypted"))?;
        self.folder.write(&header, &slots)?;
        // The policy can have changed during the write.
        if current().is_some_and(|mut index| index.make_room(&header).then(|| index.insert(header)).is_some()) {
            self.counts.lock().written += 1;
        } else {
            self.folder.remove(Name(header.name));
        }
        Ok(())
    }

    fn remove_doomed(&self) {
        let doomed = std::mem::take(&mut self.index.lock().doomed);
        doomed.into_iter().for_each(|name| self.folder.remove(name));
    }

    pub fn fetch(&self, Fetch { owner, names, mut supply }: Fetch) {
        for name in names {
            if supply.is_closed() || !self.index.lock().holds(&name, wall_millis()) {
                return;
            }
            let started = Instant::now();
            let Some(slots) =
                self.folder.read(name).and_then(|file| record::open(file, &self.numerics, &owner, &name.0))
            else {
                // A file that has made way for another since the check above is not damaged.
                let was_held = self.index.lock().remove(name);
                self.counts.lock().damaged += u64::from(was_held);
                return;
            };
            self.read_micros
                .store((self.read_micros.load(Relaxed) * 7 + started.elapsed().as_micros() as u64) / 8, Relaxed);
            self.counts.lock().read += 1;
            _ = futures::executor::block_on(supply.send(slots));
        }
    }
}
