//! Blocks that a stopping replica leaves to this one. They come in as a request does, so budgets apply to them.

use std::sync::Arc;

use futures::channel::oneshot;
use kvlodge_backend::Token;
use kvlodge_cache::Bequest;

use super::Scheduler;
use crate::{Admission, Elsewhere, Failure, Finish, Flow, Listener, Rejection, Request, Sampling, Score, Supplier};

impl Scheduler {
    /// Dropping the receiver cancels the transfer.
    pub fn inherit(
        &mut self,
        mut bequest: Bequest,
        supplier: Arc<dyn Supplier>,
    ) -> Result<oneshot::Receiver<()>, Rejection> {
        bequest.content.tokens.truncate(self.largest_request(&bequest.tenant)?.tokens);
        let size = self.size(&bequest.tenant, bequest.content.tokens.len(), Some(0))?;
        self.check_vocabulary(&bequest.content.tokens)?;
        let (done, outcome) = oneshot::channel();
        let request = Request {
            tenant: bequest.tenant.clone(),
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
            listener: Box::new(Heir(Some(done))),
        };
        let chain = self.cache.open_inherited(bequest)?;
        let job = self.enqueue(request, chain, size)?;
        (job.only_restores, job.elsewhere) = (true, Elsewhere { held_tokens: 0, supplier: Some(supplier) });
        Ok(outcome)
    }
}

struct Heir(Option<oneshot::Sender<()>>);

impl Listener for Heir {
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
