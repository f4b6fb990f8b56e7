//! Which of a tenant's waiting sequences is admitted next.
//!
//! Little remaining work goes first, as far as the cache tells. But the oldest request does not wait for younger
//! prompts, so each is admitted in the end.

use std::collections::BTreeMap;

use kvlodge_cache::{AccountId, Chain};

use super::allocation::Load;
use super::job::{Job, JobId, Key, Sequence, Ticket};
use super::{Scheduler, Source};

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
        let held = self.extend_from_disk(chain, held, job.first_logit(chain));
        let tokens = chain.tokens().len().saturating_sub(held);
        Remaining { tokens, step: self.steps }
    }

    /// How many tokens are held once the disk has added the whole blocks that follow the first `held`.
    fn extend_from_disk(&self, chain: &Chain, held: usize, at_most: usize) -> usize {
        let Some(tier) = &self.tier else { return held };
        let size = self.shape.block_size;
        let depth = held / size;
        let wanted = chain.names().iter().take(at_most.div_ceil(size)).skip(depth);
        let stored = wanted.take_while(|name| tier.has(name)).count();
        held.max(at_most.min((depth + stored) * size))
    }

    fn rematch(&mut self, account: AccountId, key: Key) {
        let sequence = self.queues[&account].get(key);
        let remaining = self.remaining(&self.jobs[&sequence.job], sequence);
        self.queue(account).update(key, |sequence| sequence.remaining = remaining);
    }

    /// A request that waits behind prompts can become a hit meanwhile.
    pub(super) fn rematch_stalest(&mut self, loads: &BTreeMap<AccountId, Load>) {
        let mut stale = Vec::new();
        for (account, _) in loads.iter().filter(|(_, load)| self.longest_admissible(load).is_some()) {
            let stalest = self.queues[account].by_last_match().take(REMATCHES);
            stale.extend(stalest.map(|(step, key)| (step, *account, key)));
        }
        if stale.len() > REMATCHES {
            stale.select_nth_unstable(REMATCHES);
            stale.truncate(REMATCHES);
        }
        for (_, account, key) in stale {
            self.rematch(account, key);
        }
    }

    /// The ticket of the tenant's sequence that may try for blocks now.
    pub(super) fn next_waiting(&mut self, account: AccountId, load: &Load) -> Option<Ticket> {
        self.end_waits(account);
        let longest = self.longest_admissible(load);
        let mut first = self.first_in_order(account, load, longest)?;
        // It passes prompts only on the strength of what is held now.
        while longest.is_some() && first.remaining.step < self.steps {
            self.rematch(account, first.key());
            first = self.first_in_order(account, load, longest)?;
        }
        if first.ticket.is_some() {
            return first.ticket;
        }
        let key = first.key();
        let ticket = Some(self.next_serial());
        self.queue(account).update(key, |sequence| sequence.ticket = ticket);
        ticket
    }

    fn end_waits(&mut self, account: AccountId) {
        let computed = |source| match source {
            Source::Pin => self.pins.computing().map(|pin| pin.lease.computed()),
            Source::Sequence(ticket) => self.running.get(&ticket).map(|running| running.lease.computed()),
        };
        for key in self.queues[&account].ended_waits(computed) {
            self.queue(account).update(key, |sequence| sequence.awaits = None);
        }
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

    fn first_in_order(&self, account: AccountId, load: &Load, longest: Option<usize>) -> Option<&Sequence> {
        let queue = &self.queues[&account];
        let is_within_limit = |sequence: &&Sequence| !load.outgrown || self.jobs[&sequence.job].is_admitted;
        let may_get_room = |sequence: &&Sequence| !load.lacks_room || self.is_short(sequence);
        let has_turn = |sequence: &&Sequence| longest.is_none_or(|most| sequence.remaining.tokens <= most);
        let may_try = |sequence: &&Sequence| has_turn(sequence) && may_get_room(sequence);

        let oldest = if load.outgrown {
            // Those of admitted requests all have tickets.
            queue.by_ticket().filter(is_within_limit).map(|sequence| sequence.job).min()?
        } else {
            queue.by_age().next()?.job
        };
        let senior = Some(oldest).filter(|oldest| self.prefilling_jobs(load).all(|job| job > *oldest));
        let mut candidates: Vec<_> =
            senior.into_iter().flat_map(|job| queue.choices_of(job)).filter(may_get_room).collect();
        // If the shortest may not try, neither may any other.
        if let Some(shortest) = queue.shortest().filter(may_try) {
            candidates.push(shortest);
            candidates.extend(queue.by_ticket().filter(is_within_limit).find(may_try));
        }
        candidates.into_iter().filter(is_within_limit).min_by_key(|sequence| match sequence.ticket {
            Some(ticket) => Rank::Ticket(ticket),
            None if Some(sequence.job) == senior => Rank::Senior,
            None => Rank::Shortest,
        })
    }

    fn prefilling_jobs(&self, load: &Load) -> impl Iterator<Item = JobId> {
        load.prefilling.iter().filter_map(|ticket| self.running.get(ticket)).map(|running| running.sequence.job)
    }

    fn is_short(&self, sequence: &Sequence) -> bool {
        sequence.remaining.tokens <= self.step_tokens
    }

    /// Short requests may pass a long one that waits for room. Its ticket is older, so it can preempt them in the end.
    pub(super) fn may_be_passed(&self, account: AccountId, ticket: Ticket) -> bool {
        let blocked = self.queues[&account].with_ticket(ticket);
        blocked.is_some_and(|sequence| !self.jobs[&sequence.job].is_admitted && !self.is_short(sequence))
    }
}

/// The lowest goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// It has waited for room or for another's work, was preempted, or is a later choice. No younger ticket may hide an
    /// older one, or that would lose its right to preempt.
    Ticket(Ticket),
    /// The oldest request, with no older prompt being computed.
    Senior,
    Shortest,
}
