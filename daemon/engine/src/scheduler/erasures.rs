//! Calls to forget. A large one is spread over several steps, so that it holds up no other tenant's tokens.

use std::collections::VecDeque;
use std::task::Waker;

use futures::channel::oneshot;
use kvlodge_cache::{Erasure, Forgetting, TenantRecord, Timestamp};

use super::Scheduler;

pub(super) const ERASED_AT_ONCE: usize = 2048;

#[derive(Default)]
pub(crate) struct Erasures {
    /// In order, so that a record which comes twice is confirmed only after its first erasure.
    pending: VecDeque<Pending>,
    pub latest_done: Timestamp,
}

struct Pending {
    erasure: Erasure,
    latest: Timestamp,
    done: oneshot::Sender<()>,
}

impl Scheduler {
    /// Returns the forgettings that are new here, and what tells when their blocks are gone.
    pub fn forget(&mut self, record: &TenantRecord) -> (Vec<Forgetting>, oneshot::Receiver<()>) {
        let mut erasure = self.cache.forget(record);
        self.mark_forgotten(&erasure);
        self.cache.erase(&mut erasure, ERASED_AT_ONCE);

        let forgettings = erasure.forgettings.clone();
        let (done, erased) = oneshot::channel();
        self.erasures.pending.push_back(Pending { erasure, latest: record.latest(), done });
        self.confirm_erasures();
        (forgettings, erased)
    }

    fn mark_forgotten(&mut self, erasure: &Erasure) {
        let Some(account) = erasure.account else { return };
        for running in self.running.values_mut().filter(|running| running.account() == account) {
            erasure.apply_to(&mut running.sequence.chain);
            if running.sequence.chain.is_forgotten() && self.jobs[&running.sequence.job].is_handover() {
                running.restore = None;
            }
        }
        let Some(queue) = self.queues.get_mut(&account) else { return };
        for (job, chain) in queue.chains_mut() {
            // It may still have the salt of before an edit. The next plan fails it if it must.
            if self.policy_changed && !self.jobs[&job].is_admitted {
                _ = self.cache.renew(chain);
            }
            erasure.apply_to(chain);
        }
    }

    pub(super) fn erase_forgotten(&mut self, waker: &Waker) {
        let Some(first) = self.erasures.pending.front_mut() else { return };
        self.cache.erase(&mut first.erasure, ERASED_AT_ONCE);
        self.confirm_erasures();
        waker.wake_by_ref();
    }

    fn confirm_erasures(&mut self) {
        let Erasures { pending, latest_done } = &mut self.erasures;
        while let Some(Pending { latest, done, .. }) = pending.pop_front_if(|first| first.erasure.is_done()) {
            *latest_done = latest.max(*latest_done);
            _ = done.send(());
        }
    }
}
