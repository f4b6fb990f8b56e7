//! Blocks that a stopping replica hands over to this one. They come in as a request does, so budgets apply to them.

use std::sync::Arc;

use futures::channel::oneshot;
use kvlodge_backend::Token;
use kvlodge_cache::HandoverChain;

use super::Scheduler;
use crate::{Admission, Elsewhere, Failure, Finish, Flow, Listener, Rejection, Request, Sampling, Score, Supplier};

impl Scheduler {
    /// Dropping the receiver cancels the transfer.
    pub fn accept_handover(
        &mut self,
        mut handover: HandoverChain,
        supplier: Arc<dyn Supplier>,
    ) -> Result<oneshot::Receiver<()>, Rejection> {
        handover.content.tokens.truncate(self.largest_request(&handover.tenant)?.tokens);
        let size = self.size(&handover.tenant, handover.content.tokens.len(), Some(0))?;
        self.check_vocabulary(&handover.content.tokens)?;
        let (done, outcome) = oneshot::channel();
        let request = Request {
            tenant: handover.tenant.clone(),
            cache_salt: None,
            prompt: Vec::new(),
            adapter: None,
            media: Vec::new(),
            max_tokens: Some(0),
            sampling: Sampling::default(),
            stop_tokens: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            choices: vec![None],
            listener: Box::new(HandoverListener(Some(done))),
        };
        let chain = self.cache.open_handover(handover)?;
        let job = self.enqueue(request, chain, size)?;
        (job.only_restores, job.elsewhere) = (true, Elsewhere { held_tokens: 0, supplier: Some(supplier) });
        Ok(outcome)
    }
}

struct HandoverListener(Option<oneshot::Sender<()>>);

impl Listener for HandoverListener {
    fn admitted(&mut self, _: Admission) {}

    fn prompt_score(&mut self, _: Token, _: Score) {}

    fn token(&mut self, _: usize, _: Token, _: Option<Score>) -> Flow {
        Flow::Stop
    }

    fn choice_finished(&mut self, _: usize, _: Finish) {}

    fn finished(&mut self, outcome: Result<(), Failure>) {
        if let (Some(done), Ok(())) = (self.0.take(), outcome) {
            _ = done.send(());
        }
    }

    fn is_gone(&self) -> bool {
        self.0.as_ref().is_none_or(oneshot::Sender::is_canceled)
    }
}
