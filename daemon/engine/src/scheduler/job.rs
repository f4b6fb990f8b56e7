//! A request inside the scheduler: one job, with one sequence for each choice.

use std::sync::Arc;
use std::time::Duration;

use kvlodge_backend::{Adapter, Constraint, Media, Token};
use kvlodge_cache::{AccountId, Chain, Lease, Tenant};
use parking_lot::Mutex;

use super::restore::Restore;
use crate::{Admission, Elsewhere, Failure, Finish, Listener, Sampling};

pub(super) type JobId = u64;
pub(crate) type SharedConstraint = Arc<Mutex<Box<dyn Constraint>>>;

/// A sequence's age: the lowest is the oldest. It is drawn on reaching the front of the tenant's queue, not on
/// arrival, so that a backlog earns its tenant no seniority.
pub(crate) type Ticket = u64;

pub(super) struct Job {
    pub tenant: Tenant,
    pub account: AccountId,
    pub adapter: Option<Arc<Adapter>>,
    pub adapter_from: usize,
    pub media: Vec<Media>,
    pub max_tokens: Option<usize>,
    /// The most tokens that a sequence may reach. Fixed on admission.
    pub size: usize,
    pub sampling: Sampling,
    pub stop_tokens: Vec<Token>,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    /// How many positions have given the score of the prompt token after them.
    pub scored: usize,
    /// Choices after the first start once the prompt is computed, and reuse it.
    pub later_choices: Vec<Option<Box<dyn Constraint>>>,
    pub open_choices: usize,
    pub listener: Box<dyn Listener>,
    pub submitted: Duration,
    pub is_admitted: bool,
    /// Held back while blocks may still be supplied.
    pub unannounced: Option<Admission>,
    pub elsewhere: Elsewhere,
    /// The job is a handover, and ends when no more blocks are supplied.
    pub only_restores: bool,
}

pub(super) struct Sequence {
    pub job: JobId,
    pub choice: usize,
    pub chain: Chain,
    pub constraint: Option<SharedConstraint>,
    pub ticket: Option<Ticket>,
    /// A run that is computing this one's beginning, and how far that goes.
    pub awaits: Option<(super::Source, usize)>,
    /// Set during a step, and acted on at its end.
    pub ending: Option<Result<Finish, Failure>>,
}

impl Sequence {
    pub fn new(job: JobId, choice: usize, chain: Chain, constraint: Option<Box<dyn Constraint>>) -> Self {
        let constraint = constraint.map(|constraint| Arc::new(Mutex::new(constraint)));
        Self { job, choice, chain, constraint, ticket: None, awaits: None, ending: None }
    }
}

pub(super) struct Running {
    pub sequence: Sequence,
    pub lease: Lease,
    /// The sequence computes nothing until this is over.
    pub restore: Option<Restore>,
}

impl Running {
    pub fn account(&self) -> AccountId {
        self.sequence.chain.account()
    }

    pub fn uncomputed(&self) -> usize {
        self.sequence.chain.tokens().len() - self.lease.computed()
    }
}

impl Job {
    /// The first position whose logits are needed, which is the first that cannot be reused.
    pub fn first_logit(&self, chain: &Chain) -> usize {
        let is_scoring = self.prompt_logprobs.is_some() && self.scored + 1 < chain.prompt_len();
        if is_scoring { self.scored } else { chain.tokens().len() - usize::from(!self.only_restores) }
    }
}
