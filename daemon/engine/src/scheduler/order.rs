//! Which of a tenant's waiting sequences is admitted next.
//!
//! Little remaining work goes first, as far as the cache tells. But the oldest request does not wait for younger
//! prompts, so each is admitted in the end.

use std::collections::BTreeMap;

use kvlodge_cache::AccountId;

use super::Scheduler;
use super::allocation::Load;
use super::job::{Job, JobId, Sequence, Ticket};

/// How many waiting prompts are matched again in a step, since that takes time in proportion to what is held of them.
const REMATCHES: usize = 4;

/// What a waiting sequence has to compute.
#[derive(Clone, Copy, Default)]
pub(super) struct Remaining {
    pub tokens: usize,
    /// The step in which the cache was asked.
    pub step: usize,
}

impl Scheduler {
    pub(super) fn remaining(&self, job: &Job, sequence: &Sequence) -> Remaining {
        let chain = &sequence.chain;
        let here = self.cache.find(chain, job.first_logit(chain)).tokens();
        let may_copy = job.elsewhere.supplier.is_some() && !job.scores_prompt;
        let held = if may_copy { here.max(job.elsewhere.held_tokens) } else { here };
        let tokens = chain.tokens().len().saturating_sub(held);
        Remaining { tokens, step: self.steps }
    }

    fn rematch(&mut self, account: AccountId, index: usize) {
        let sequence = &self.queues[&account].sequences[index];
        let remaining = self.remaining(&self.jobs[&sequence.job], sequence);
        self.queues.get_mut(&account).expect("it was just read").sequences[index].remaining = remaining;
    }

    /// A request that waits behind prompts can become a hit meanwhile.
    pub(super) fn rematch_stalest(&mut self, loads: &BTreeMap<AccountId, Load>) {
        let mut stale = Vec::new();
        for (account, _) in loads.iter().filter(|(_, load)| self.longest_admissible(load).is_some()) {
            let waiting = self.queues[account].sequences.iter().enumerate();
            let unattached = waiting.filter(|(_, sequence)| !self.is_awaiting(sequence));
            stale.extend(unattached.map(|(index, sequence)| (sequence.remaining.step, *account, index)));
        }
        if stale.len() > REMATCHES {
            stale.select_nth_unstable(REMATCHES);
            stale.truncate(REMATCHES);
        }
        for (_, account, index) in stale {
            self.rematch(account, index);
        }
    }

    /// The ticket of the tenant's sequence that may try for blocks now.
    pub(super) fn next_waiting(&mut self, account: AccountId, load: &Load) -> Option<Ticket> {
        let longest = self.longest_admissible(load);
        let mut index = self.first_in_order(account, load, longest)?;
        // It passes prompts only on the strength of what is held now.
        while longest.is_some() && self.queues[&account].sequences[index].remaining.step < self.steps {
            self.rematch(account, index);
            index = self.first_in_order(account, load, longest)?;
        }
        let fresh = self.next_serial();
        let sequence = &mut self.queues.get_mut(&account)?.sequences[index];
        sequence.ticket = sequence.ticket.or(Some(fresh));
        sequence.ticket
    }

    /// With more left than this, a sequence would have a full step of shorter prompts before it, and would only hold
    /// blocks that others could use.
    fn longest_admissible(&self, load: &Load) -> Option<usize> {
        let prefilling = load.prefilling.iter().filter_map(|ticket| self.running.get(ticket));
        let mut lengths: Vec<usize> = prefilling.map(|running| running.uncomputed()).collect();
        lengths.sort_unstable();
        let mut ahead = 0;
        for length in lengths {
            ahead += length;
            if ahead >= self.step_tokens {
                return Some(length - 1);
            }
        }
        None
    }

    fn first_in_order(&self, account: AccountId, load: &Load, longest: Option<usize>) -> Option<usize> {
        let waiting = self.queues[&account].sequences.iter().enumerate();
        let candidates: Vec<_> = waiting
            .map(|(index, sequence)| (index, sequence, self.jobs[&sequence.job].is_admitted))
            .filter(|(_, sequence, is_admitted)| (*is_admitted || !load.outgrown) && !self.is_awaiting(sequence))
            .collect();
        let oldest = candidates.iter().map(|(_, sequence, _)| sequence.job).min()?;
        let senior = Some(oldest).filter(|oldest| self.prefilling_jobs(load).all(|job| job > *oldest));

        let may_try = |sequence: &Sequence| {
            let has_turn = Some(sequence.job) == senior || longest.is_none_or(|most| sequence.remaining.tokens <= most);
            has_turn && (!load.lacks_room || self.is_short(sequence))
        };
        let first = candidates.into_iter().filter(|(_, sequence, _)| may_try(sequence));
        let first = first.min_by_key(|(_, sequence, is_admitted)| {
            let rank = match sequence.ticket {
                Some(ticket) if *is_admitted => Rank::Resumed(ticket),
                _ if Some(sequence.job) == senior => Rank::Senior,
                Some(ticket) => Rank::Tried(ticket),
                None => Rank::New { remaining: sequence.remaining.tokens },
            };
            (rank, sequence.job)
        });
        first.map(|(index, ..)| index)
    }

    fn prefilling_jobs(&self, load: &Load) -> impl Iterator<Item = JobId> {
        load.prefilling.iter().filter_map(|ticket| self.running.get(ticket)).map(|running| running.sequence.job)
    }

    fn is_short(&self, sequence: &Sequence) -> bool {
        sequence.remaining.tokens <= self.step_tokens
    }

    /// Short requests may pass a long one that waits for room. Its ticket is older, so it can preempt them in the end.
    pub(super) fn may_be_passed(&self, account: AccountId, ticket: Ticket) -> bool {
        let mut waiting = self.queues[&account].sequences.iter();
        let blocked = waiting.find(|sequence| sequence.ticket == Some(ticket));
        blocked.is_some_and(|sequence| !self.jobs[&sequence.job].is_admitted && !self.is_short(sequence))
    }
}

/// The lowest goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// It was preempted, or is a later choice of a request that runs.
    Resumed(Ticket),
    /// The oldest request, with no older prompt being computed.
    Senior,
    /// It has waited for room, or for another's work.
    Tried(Ticket),
    New {
        remaining: usize,
    },
}
