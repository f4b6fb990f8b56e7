//! The thread that carries out calls to forget, so that neither the engine nor the writer waits for them.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use futures::channel::oneshot;
use kvlodge_cache::{Alias, Forgetting};
use parking_lot::MutexGuard;

use crate::disk::Disk;
use crate::folder::Folder;
use crate::forgettings;
use crate::unheld::Unheld;
use crate::writer::Chore;

/// Under the index's lock, which the engine takes too.
const ERASED_AT_ONCE: usize = 1024;

pub struct Erasure {
    pub tenant: Alias,
    pub forgettings: Vec<Forgetting>,
    pub done: oneshot::Sender<io::Result<()>>,
}

pub struct Eraser {
    disk: Arc<Disk>,
    volume: PathBuf,
    chores: Sender<Chore>,
    unheld: Unheld,
    saved: Option<Saved>,
}

/// What a subfolder's files say.
struct Saved {
    folder: Arc<Folder>,
    version: u64,
    tenants: HashSet<Alias>,
}

/// Takes the blocks out of the index, which dooms their files.
pub fn erase(disk: &Disk, forgettings: &[Forgetting]) {
    for forgetting in forgettings {
        let mut next = None;
        loop {
            let mut index = disk.index.lock();
            next = index.erase(forgetting, next, ERASED_AT_ONCE);
            MutexGuard::unlock_fair(index);
            if next.is_none() {
                break;
            }
        }
    }
}

impl Eraser {
    pub fn new(disk: Arc<Disk>, volume: &Path, chores: Sender<Chore>) -> Self {
        Self { disk, volume: volume.into(), chores, unheld: Unheld::default(), saved: None }
    }

    /// All that wait are done together, so that a flood of one tenant's delays another's by one round.
    pub fn do_erasures(mut self, erasures: &Receiver<Erasure>) {
        while let Ok(first) = erasures.recv() {
            let round: Vec<_> = [first].into_iter().chain(erasures.try_iter()).collect();
            let outcome = self.do_round(&round);
            if let Err(error) = &outcome {
                tracing::warn!("the spill could not forget: {error}");
            }
            for erasure in round {
                _ = erasure.done.send(outcome.as_ref().copied().map_err(|error| error.kind().into()));
            }
        }
    }

    /// Each part is done even if another fails.
    fn do_round(&mut self, round: &[Erasure]) -> io::Result<()> {
        let erase_all = || round.iter().for_each(|erasure| erase(&self.disk, &erasure.forgettings));
        erase_all();
        // A write that was under way is refused only if the record still names its owner.
        _ = self.wait_for_writer();
        erase_all();
        let own = self.wait_for_writer();
        let saved = self.save();

        let tenants: BTreeSet<_> = round.iter().map(|erasure| erasure.tenant).collect();
        let record = |tenant| self.disk.index.lock().forgettings.get(tenant).cloned();
        let records: Vec<_> = tenants.iter().filter_map(record).collect();
        let unheld = self.unheld.erase(&self.volume, &records);
        own.and(saved).and(unheld)
    }

    fn wait_for_writer(&self) -> io::Result<()> {
        let (done, outcome) = channel();
        _ = self.chores.send(Chore::Confirm(done));
        outcome.recv().map_err(io::Error::other)?
    }

    fn save(&mut self) -> io::Result<()> {
        let folder = self.disk.folder();
        // After a failure, and in a subfolder that was made again, every file is written.
        let mut saved = match self.saved.take().filter(|saved| Arc::ptr_eq(&saved.folder, &folder)) {
            Some(saved) => saved,
            None => Saved { tenants: forgettings::saved(folder.path())?, folder, version: 0 },
        };
        let index = self.disk.index.lock();
        let changed: Vec<_> = index.forgettings.changed_since(saved.version).cloned().collect();
        let dropped: Vec<_> = saved.tenants.extract_if(|tenant| index.forgettings.get(tenant).is_none()).collect();
        saved.version = index.forgettings.version();
        drop(index);

        for tenant in &dropped {
            forgettings::remove(saved.folder.path(), tenant)?;
        }
        forgettings::save(saved.folder.path(), &changed)?;
        saved.tenants.extend(changed.iter().map(|record| record.tenant));
        self.saved = Some(saved);
        Ok(())
    }
}
