//! A sequence of a model with a state or a window starts from a resume point that a disk or a peer has.
//!
//! Only all of a point is of use. If some of it fails to come, the sequence starts again from what the pool has.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::StreamExt;
use kvlodge_cache::{Lease, Match};

use super::job::{Running, Sequence, Ticket};
use super::restore::{HANDOVER_PATIENCE, PATIENCE, Restore, STEPS_OF_IMPORTS};
use super::{Batch, Scheduler};
use crate::{Offer, Supplier, Wanted};

pub(super) struct Import {
    offer: Offer,
    /// The time that each block saves.
    pace: Duration,
    deadline: Duration,
    has_failed: bool,
}

impl Scheduler {
    /// Of equal points, the last supplier's is tried first.
    pub(super) fn start_import(
        &mut self,
        sequence: &Sequence,
        found: &Match,
        suppliers: &[Arc<dyn Supplier>],
    ) -> Option<(Lease, Import)> {
        if suppliers.is_empty() || !sequence.may_import {
            return None;
        }
        let (chain, job) = (&sequence.chain, &self.jobs[&sequence.job]);
        let search = self.cache.point_search(chain, found.tokens(), job.first_logit(chain))?;
        let points = suppliers.iter().filter_map(|supplier| Some((supplier.latest_point(&search)?, supplier)));
        let mut points: Vec<_> = points.filter(|(position, _)| search.positions.contains(position)).collect();
        points.sort_by_key(|(position, _)| *position);
        for (position, supplier) in points.into_iter().rev() {
            let Some(names) = self.cache.names_to_import(chain, position) else { continue };
            let row = self.sharing.costs.row((found.tokens() + position) / 2, false);
            let saving = Duration::from_secs_f64((position - found.tokens()) as f64 * row);
            let pace = saving.div_f64(names.len() as f64);
            let offer = supplier.offer(&Wanted { owner: chain.owner(), names: &names, depth: 0, pace });
            let Some(offer) = offer.filter(|offer| offer.blocks == names.len()) else { continue };
            let patience = if job.is_handover() { HANDOVER_PATIENCE } else { PATIENCE + saving / 2 };
            let import = Import { offer, pace, deadline: self.now + patience, has_failed: false };
            return Some((self.cache.reserve_import(chain, found, position), import));
        }
        None
    }

    pub(super) fn take_parts(&mut self, ticket: Ticket, batch: &mut Batch, waker: &Waker) -> Poll<()> {
        let room = STEPS_OF_IMPORTS * self.step_blocks();
        let Some(Running { sequence, lease, restore: Some(Restore { import: Some(import), .. }) }) =
            self.running.get_mut(&ticket)
        else {
            return Poll::Ready(());
        };
        let is_handover = self.jobs[&sequence.job].is_handover();
        for _ in 0..room {
            let slots = match import.offer.supply.poll_next_unpin(&mut Context::from_waker(waker)) {
                Poll::Pending if self.now < import.deadline => return Poll::Pending,
                Poll::Pending => None,
                Poll::Ready(slots) => slots,
            };
            let block = if slots.is_some() { self.cache.import_next(&sequence.chain, lease) } else { None };
            let Some(part) = block.zip(slots) else {
                import.has_failed = true;
                break;
            };
            batch.imports.push(part);
            if !lease.is_importing() {
                return Poll::Ready(());
            }
            import.deadline = if is_handover { self.now + HANDOVER_PATIENCE } else { import.deadline + import.pace };
        }
        if import.has_failed && is_handover {
            return Poll::Ready(());
        }
        waker.wake_by_ref();
        Poll::Pending
    }

    /// Puts the sequences whose points failed to come in the last step back in their queues. They keep their age.
    pub(super) fn abandon_imports(&mut self) {
        let has_failed = |restore: &Restore| restore.import.as_ref().is_some_and(|import| import.has_failed);
        let failed: Vec<_> =
            self.running.extract_if(.., |_, running| running.restore.as_ref().is_some_and(has_failed)).collect();
        for (_, Running { sequence, lease, .. }) in failed {
            self.cache.pause(&sequence.chain, lease);
            self.requeue(Sequence { may_import: false, ..sequence });
        }
    }
}
