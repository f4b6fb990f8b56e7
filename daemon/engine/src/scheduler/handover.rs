//! Blocks that a stopping replica hands over to this one. They wait in their tenant's queue, so budgets apply to them.

use std::sync::Arc;

use futures::channel::oneshot;
use kvlodge_cache::HandoverChain;

use super::Scheduler;
use super::job::{Job, JobId, Kind};
use crate::{Rejection, Supplier};

impl Scheduler {
    /// Dropping the receiver cancels the transfer.
    pub fn accept_handover(
        &mut self,
        mut handover: HandoverChain,
        supplier: Arc<dyn Supplier>,
    ) -> Result<oneshot::Receiver<()>, Rejection> {
        let tenant = handover.tenant.clone();
        handover.content.tokens.truncate(self.largest_request(&tenant)?.tokens);
        let size = self.size(&tenant, handover.content.tokens.len(), Some(0))?;
        self.check_vocabulary(&handover.content.tokens)?;
        let chain = self.cache.open_handover(handover)?;
        let (done, outcome) = oneshot::channel();
        let mut job = Job::new(Kind::Handover(done), tenant, chain.account(), size, self.now);
        job.elsewhere.supplier = Some(supplier);
        self.enqueue(job, chain)?;
        Ok(outcome)
    }

    pub(super) fn cancelled_handovers(&self) -> Vec<JobId> {
        let is_cancelled = |job: &Job| matches!(&job.kind, Kind::Handover(done) if done.is_canceled());
        self.jobs.iter().filter(|(_, job)| is_cancelled(job)).map(|(id, _)| *id).collect()
    }
}
