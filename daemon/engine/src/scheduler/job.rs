//! A request or a handover inside the scheduler: one job, with one sequence for each choice.

use std::sync::Arc;
use std::time::Duration;

use kvlodge_backend::{Adapter, Media};
use kvlodge_cache::{AccountId, Chain, Lease, Tenant};

use super::handover::Done;
use super::order::Remaining;
use super::restore::Restore;
use crate::{Admission, Elsewhere};

pub(crate) type JobId = u64;

/// A sequence's age: the lowest is the oldest. It is drawn when its tenant first puts it forward, not on
/// arrival, so that a backlog earns its tenant no seniority.
pub(crate) type Ticket = u64;

/// A sequence's job and choice.
pub(super) type Key = (JobId, usize);

pub(super) enum Kind {
    /// Its listener hears of it through the scheduler's events.
    Request,
    /// It computes nothing, and ends when no more blocks are supplied.
    Handover(Done),
}

pub(super) struct Job {
    pub kind: Kind,
    pub tenant: Tenant,
    pub account: AccountId,
    pub adapter: Option<Arc<Adapter>>,
    pub adapter_from: usize,
    pub media: Vec<Media>,
    pub max_tokens: Option<usize>,
    /// The most tokens that a sequence may reach. Fixed on admission.
    pub size: usize,
    pub scores_prompt: bool,
    /// How many positions have given the score of the prompt token after them.
    pub scored: usize,
    /// Choices after the first start once the prompt is computed, and reuse it.
    pub later_choices: usize,
    pub open_choices: usize,
    pub submitted: Duration,
    pub is_admitted: bool,
    /// Held back while blocks may still be supplied.
    pub unannounced: Option<Admission>,
    pub elsewhere: Elsewhere,
}

pub(super) struct Sequence {
    pub job: JobId,
    pub choice: usize,
    pub chain: Chain,
    pub ticket: Option<Ticket>,
    /// A run that is computing this one's beginning, and how far that goes.
    pub awaits: Option<(super::Source, usize)>,
    /// While it waits.
    pub remaining: Remaining,
    /// The fewest blocks that it needs, if it found no room. Until they fit it is not matched again, since that takes
    /// time in proportion to its prompt.
    pub unmet_need: Option<usize>,
    /// When it last advanced, as a serial number. Zero until it has.
    pub last_turn: u64,
    /// False once a resume point has failed to arrive.
    pub may_import: bool,
}

impl Sequence {
    pub fn new(job: JobId, choice: usize, chain: Chain) -> Self {
        let remaining = Remaining::default();
        Self {
            job,
            choice,
            chain,
            ticket: None,
            awaits: None,
            remaining,
            unmet_need: None,
            last_turn: 0,
            may_import: true,
        }
    }

    pub fn key(&self) -> Key {
        (self.job, self.choice)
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
    /// One sequence that generates nothing.
    pub fn new(kind: Kind, tenant: Tenant, account: AccountId, size: usize, submitted: Duration) -> Self {
        Self {
            kind,
            tenant,
            account,
            adapter: None,
            adapter_from: 0,
            media: Vec::new(),
            max_tokens: Some(0),
            size,
            scores_prompt: false,
            scored: 0,
            later_choices: 0,
            open_choices: 1,
            submitted,
            is_admitted: false,
            unannounced: None,
            elsewhere: Elsewhere::default(),
        }
    }

    pub fn is_handover(&self) -> bool {
        matches!(self.kind, Kind::Handover(_))
    }

    /// The first position whose logits are needed, which is the first that cannot be reused.
    pub fn first_logit(&self, chain: &Chain) -> usize {
        let is_scoring = self.scores_prompt && self.scored + 1 < chain.prompt_len();
        if is_scoring {
            self.scored
        } else if self.is_handover() {
            chain.tokens().len()
        } else {
            chain.tokens().len() - 1
        }
    }
}
