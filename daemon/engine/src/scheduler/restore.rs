//! A sequence's first moments: it takes what a disk or a peer can supply, and computes the rest.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::StreamExt;
use kvlodge_backend::States;
use kvlodge_cache::{BlockCopy, Lease, Match, MissReason};

use super::import::Import;
use super::job::{Running, Sequence, Ticket};
use super::{Batch, Event, Scheduler};
use crate::{Offer, Supplier, Wanted};

/// Added to the time that a supply may take, for a round trip or a seek.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// A handover has nothing else to do, so it is given up only when no block has come for this long.
pub(super) const HANDOVER_PATIENCE: Duration = Duration::from_secs(10);
/// Copying in this many steps' worth of tokens takes far less than computing one step.
pub(super) const STEPS_OF_IMPORTS: usize = 8;

#[derive(Default)]
pub(super) struct Restore {
    /// The next to ask is last.
    suppliers: Vec<Arc<dyn Supplier>>,
    /// With the time at which waiting for it has cost half of what it could save.
    offer: Option<(Offer, Duration)>,
    /// In place of those, for a model with a state or a window.
    pub import: Option<Import>,
}

impl Scheduler {
    /// Leases the match, for which there is room, or a later resume point that `peer` or the disk has.
    pub(super) fn lease(
        &mut self,
        sequence: &Sequence,
        found: Match,
        peer: Option<Arc<dyn Supplier>>,
    ) -> (Lease, Vec<BlockCopy>, Restore) {
        let disk = self.tier.clone().map(|tier| tier as Arc<dyn Supplier>);
        let mut restore = Restore { suppliers: peer.into_iter().chain(disk).collect(), ..Restore::default() };
        if self.states != States::default() {
            let suppliers = std::mem::take(&mut restore.suppliers);
            let started = self.start_import(sequence, &found, &suppliers);
            if let Some((lease, import)) = started {
                return (lease, Vec::new(), Restore { import: Some(import), ..restore });
            }
        }
        let (lease, copies) = self.cache.reserve(&sequence.chain, found).expect("there is room");
        (lease, copies, restore)
    }

    pub(super) fn restore_blocks(&mut self, batch: &mut Batch, waker: &Waker) {
        let restoring = self.running.iter().filter(|(_, running)| running.restore.is_some()).map(|(ticket, _)| *ticket);
        for ticket in restoring.collect::<Vec<_>>() {
            let is_importing = self.running[&ticket].lease.is_importing();
            let progress = if is_importing {
                self.take_parts(ticket, batch, waker)
            } else {
                self.take_supplies(ticket, batch, waker)
            };
            if progress.is_pending() {
                batch.awaits_input = true;
                continue;
            }
            self.end_restore(ticket);
        }
    }

    fn take_supplies(&mut self, ticket: Ticket, batch: &mut Batch, waker: &Waker) -> Poll<()> {
        let mut room = STEPS_OF_IMPORTS * self.step_blocks();
        let Some(Running { sequence, lease, restore: Some(restore) }) = self.running.get_mut(&ticket) else {
            return Poll::Ready(());
        };
        let job = &self.jobs[&sequence.job];
        let chain = &sequence.chain;
        let size = self.shape.block_size;
        let end = job.first_logit(chain).min(chain.names().len().min(lease.capacity()) * size);
        let earliest_deadline = if job.is_handover() { self.now + HANDOVER_PATIENCE } else { Duration::ZERO };
        let middle = (lease.computed() + end) / 2;
        let pace = Duration::from_secs_f64(size as f64 * self.sharing.costs.row(middle, false));
        while lease.computed() < end {
            let depth = lease.computed() / size;
            let Some((offer, deadline)) = &mut restore.offer else {
                let Some(supplier) = restore.suppliers.pop() else { break };
                let wanted =
                    Wanted { owner: chain.owner(), names: &chain.names()[depth..end.div_ceil(size)], depth, pace };
                restore.offer = supplier.offer(&wanted).map(|offer| {
                    let half_saving = pace.mul_f64(offer.blocks as f64 / 2.0);
                    let deadline = self.now + PATIENCE + half_saving;
                    (offer, deadline.max(earliest_deadline))
                });
                continue;
            };
            if room == 0 {
                waker.wake_by_ref();
                return Poll::Pending;
            }
            let supplied = offer.supply.poll_next_unpin(&mut Context::from_waker(waker));
            match supplied {
                Poll::Ready(Some(slots)) => {
                    self.cache.take_blocks(chain, lease, (depth + 1) * size);
                    batch.imports.push((lease.blocks()[depth], slots));
                    self.cache.commit(chain, lease, end.min((depth + 1) * size));
                    // Each block that comes earns the supplier the time that it has saved.
                    *deadline = earliest_deadline.max(*deadline + pace);
                    room -= 1;
                }
                Poll::Pending if self.now < *deadline => return Poll::Pending,
                Poll::Pending | Poll::Ready(None) => restore.offer = None,
            }
        }
        Poll::Ready(())
    }

    /// Only now is it known how much of the prompt was reused.
    pub(super) fn end_restore(&mut self, ticket: Ticket) {
        let running = self.running.get_mut(&ticket).expect("the sequence runs");
        running.restore = None;
        // It will start again.
        if running.lease.is_importing() {
            return;
        }
        let id = running.sequence.job;
        let cached = running.lease.computed();
        let unannounced = self.jobs.get_mut(&id).and_then(|job| job.unannounced.take());
        let Some(mut admission) = unannounced else { return };
        if cached != admission.cached_tokens {
            admission.cached_tokens = cached;
            admission.diverges_at = admission.diverges_at.filter(|token| *token >= cached);
            admission.miss_reason = self.miss_reason(&self.running[&ticket].sequence, cached);
        }
        let job = &self.jobs[&id];
        if job.elsewhere.held_tokens > cached {
            admission.miss_reason = admission.miss_reason.min(MissReason::OtherReplica);
        }
        self.events.push((id, Event::Admitted(admission)));
    }
}
