//! Who gets blocks in this step: admission, growth and preemption, in order of age.
//!
//! The oldest sequence gets what it needs, by preempting if it must, and is never preempted. So it finishes, and in
//! time every other becomes the oldest. A sequence that may not preempt keeps its blocks and sits the step out.

use std::collections::BTreeMap;

use kvlodge_backend::States;
use kvlodge_cache::{AccountId, BlockCopy, Match, MissReason, Shortage};

use super::job::{Key, Running, Sequence, Ticket};
use super::order::Remaining;
use super::queue::Queue;
use super::{Scheduler, Source};
use crate::Admission;

/// A sequence that wants blocks, or with no account a shared prefix.
#[derive(Clone, Copy)]
struct Claim {
    ticket: Ticket,
    account: Option<AccountId>,
    /// The first sequence that was served in this step.
    oldest: Option<Ticket>,
}

impl Claim {
    fn is_oldest(self) -> bool {
        self.oldest == Some(self.ticket)
    }
}

/// What a tenant's running sequences mean for its waiting ones.
#[derive(Default)]
pub(super) struct Load {
    /// Those that have more than their latest token to compute.
    pub prefilling: Vec<Ticket>,
    pub oldest: Option<Ticket>,
    /// Whether one was admitted with a size that the limit no longer allows.
    pub outgrown: bool,
    /// Whether a long sequence has found no room in this step.
    pub lacks_room: bool,
}

impl Scheduler {
    pub(super) fn assign_blocks(&mut self, copies: &mut Vec<BlockCopy>) {
        self.start_pins(copies);
        self.grow_pin();
        self.queues.retain(|_, queue| !queue.is_empty());
        let mut loads: BTreeMap<AccountId, Load> = self.queues.keys().map(|id| (*id, Load::default())).collect();
        for (ticket, running) in &self.running {
            if let Some(load) = loads.get_mut(&running.account()) {
                self.add_load(load, *ticket);
            }
        }
        self.rematch_stalest(&loads);
        let mut turns: BTreeMap<Ticket, AccountId> = self.running.iter().map(|(t, one)| (*t, one.account())).collect();
        for (account, load) in &loads {
            turns.extend(self.next_waiting(*account, load).map(|ticket| (ticket, *account)));
        }

        let mut oldest = None;
        while let Some((ticket, account)) = turns.pop_first() {
            let claim = Claim { ticket, account: Some(account), oldest: oldest.or(Some(ticket)) };
            oldest = claim.oldest;
            if self.running.contains_key(&ticket) {
                self.grow(claim);
                continue;
            }
            let mut lets_next_try = false;
            if let Some(load) = loads.get_mut(&account) {
                lets_next_try = self.admit(claim, account, load, copies);
                let is_passed = !lets_next_try && self.may_be_passed(account, ticket);
                load.lacks_room |= is_passed;
                if lets_next_try || is_passed {
                    turns.extend(self.next_waiting(account, load).map(|ticket| (ticket, account)));
                }
            }
            if claim.is_oldest() && !lets_next_try && !self.running.contains_key(&ticket) {
                oldest = None;
            }
        }
    }

    fn add_load(&self, load: &mut Load, ticket: Ticket) {
        let running = &self.running[&ticket];
        load.oldest = Some(load.oldest.map_or(ticket, |oldest| oldest.min(ticket)));
        if running.uncomputed() > 1 && !self.jobs[&running.sequence.job].is_handover() {
            load.prefilling.push(ticket);
        }
        load.outgrown |= self.cache.exceeds_limit(running.account(), self.jobs[&running.sequence.job].size);
    }

    /// Pinning more must not leave an admitted request without room to finish, so it waits for those.
    fn start_pins(&mut self, copies: &mut Vec<BlockCopy>) {
        let room = self.cache.unpinned_tokens();
        if !self.pins.can_start() || self.jobs.values().any(|job| job.is_admitted && job.size > room) {
            return;
        }
        let claim = self.pins_claim();
        while self.pins.can_start() {
            let started = self.pins.start_next(&mut self.cache, copies);
            let Err(shortage) = started else { continue };
            let made_room = self.relieve_pins(claim, shortage);
            if !made_room {
                return;
            }
        }
    }

    fn grow_pin(&mut self) {
        let claim = self.pins_claim();
        loop {
            let grown = self.pins.grow(&mut self.cache);
            let Err(shortage) = grown else { return };
            let made_room = self.relieve_pins(claim, shortage);
            if !made_room {
                return;
            }
        }
    }

    fn pins_claim(&self) -> Claim {
        Claim { ticket: 0, account: None, oldest: self.running.keys().next().copied() }
    }

    /// A prefix that computes a former one's blocks again may find no room beside them.
    fn relieve_pins(&mut self, claim: Claim, shortage: Shortage) -> bool {
        if self.relieve(claim, shortage) {
            return true;
        }
        self.states != States::default() && self.pins.drop_bridges(&mut self.cache)
    }

    /// Of a tenant that has waiting sequences.
    pub(super) fn queue(&mut self, account: AccountId) -> &mut Queue {
        self.queues.get_mut(&account).expect("a sequence waits in it")
    }

    /// The run in progress that will spare this sequence the most work, if that is a block or more.
    fn worth_awaiting(&self, sequence: &Sequence, load: &Load, held: usize, at_most: usize) -> Option<(Source, usize)> {
        let pin = self.pins.computing().map(|pin| (Source::Pin, &pin.chain, &pin.lease));
        let own = load.prefilling.iter().filter_map(|ticket| {
            self.running.get(ticket).map(|running| (Source::Sequence(*ticket), &running.sequence.chain, &running.lease))
        });
        let offers = pin.into_iter().chain(own).filter_map(|(source, chain, lease)| {
            let until = self.cache.reusable_from(&sequence.chain, chain).min(at_most);
            let least_gain = if source == Source::Pin { 1 } else { self.shape.block_size.min(at_most.div_ceil(2)) };
            let is_still_to_come = until > lease.computed();
            let gains_enough = until >= held + least_gain.max(1);
            (is_still_to_come && gains_enough).then_some((source, until))
        });
        offers.max_by_key(|(_, until)| *until)
    }

    fn grow(&mut self, claim: Claim) {
        while let Some(Running { sequence, lease, .. }) = self.running.get_mut(&claim.ticket) {
            let grown = self.cache.grow(&sequence.chain, lease, sequence.chain.tokens().len());
            let Err(shortage) = grown else { return };
            let made_room = self.relieve(claim, shortage);
            if !made_room {
                return;
            }
        }
    }

    /// Returns whether the tenant's next sequence may have a turn: this one now runs, or awaits another.
    fn admit(&mut self, claim: Claim, account: AccountId, load: &mut Load, copies: &mut Vec<BlockCopy>) -> bool {
        loop {
            let Some(sequence) = self.queues[&account].with_ticket(claim.ticket) else { return false };
            let key = sequence.key();
            let job = &self.jobs[&sequence.job];
            if let Some(needed) = sequence.unmet_need
                && let Err(shortage) = self.cache.check_room(&sequence.chain, needed)
                && !may_preempt(claim, shortage, load, || self.cache.has_room_alone(account, needed))
            {
                self.note_shortage(account, key, shortage, Some(needed));
                return false;
            }
            let at_most = job.first_logit(&sequence.chain);
            let found = self.cache.find(&sequence.chain, at_most);
            if let Some((source, until)) = self.worth_awaiting(sequence, load, found.tokens(), at_most) {
                let remaining = Remaining { tokens: sequence.chain.tokens().len() - until, step: self.steps };
                self.queue(account).update(key, |sequence| {
                    sequence.awaits = Some((source, until));
                    sequence.remaining = remaining;
                });
                if let Source::Sequence(ticket) = source
                    && let Some(awaited) = self.running.get_mut(&ticket)
                {
                    self.cache.expect_branch(&awaited.sequence.chain, &mut awaited.lease, until);
                }
                return true;
            }
            let Err(shortage) = self.cache.check_fit(&sequence.chain, &found) else {
                copies.extend(self.start(claim.ticket, account, key, found));
                self.add_load(load, claim.ticket);
                return true;
            };
            // The need falls if a prompt that is being computed turns out to hold more of this one.
            let is_lasting = load.prefilling.is_empty() && self.pins.are_all_computed();
            let need = is_lasting.then(|| self.cache.least_need(&sequence.chain, at_most));
            let preempts = may_preempt(claim, shortage, load, || self.cache.fits_alone(&sequence.chain, &found));
            self.note_shortage(account, key, shortage, need);
            if !preempts {
                return false;
            }
            let made_room = self.relieve(claim, shortage);
            if !made_room {
                return false;
            }
        }
    }

    fn note_shortage(&mut self, account: AccountId, key: Key, shortage: Shortage, unmet_need: Option<usize>) {
        let queue = self.queues.get_mut(&account).expect("a sequence waits in it");
        queue.at_limit = shortage == Shortage::Limit && self.cache.is_limited(account);
        queue.set_need(key, unmet_need);
    }

    /// Moves a sequence for which there is room from its place in the queue to the running ones.
    fn start(&mut self, ticket: Ticket, account: AccountId, key: Key, found: Match) -> Vec<BlockCopy> {
        let queue = self.queues.get_mut(&account).expect("the sequence waits in it");
        queue.forget_needs();
        let sequence = queue.remove(key);
        let is_new = !self.jobs[&sequence.job].is_admitted;
        if is_new {
            queue.unadmitted -= 1;
        }
        queue.at_limit = false;
        // Judged before this request's own evictions change the history.
        let miss_reason = is_new.then(|| self.miss_reason(&sequence, found.tokens()));
        // Under another adapter the state differs, and the prompt does not.
        let is_placed = miss_reason.is_some_and(|reason| reason != MissReason::Adapter);
        let diverges_at = if is_placed { self.cache.divergence(&sequence.chain, &found) } else { None };
        let cached_tokens = found.tokens();
        let (lease, copies, restore) =
            self.lease(&sequence, found, self.jobs[&sequence.job].elsewhere.supplier.clone());

        let job = self.jobs.get_mut(&sequence.job).expect("a sequence has its job");
        if let Some(miss_reason) = miss_reason {
            job.is_admitted = true;
            let prompt_tokens = sequence.chain.prompt_len();
            let queued = self.now - job.submitted;
            job.unannounced = Some(Admission { prompt_tokens, cached_tokens, miss_reason, diverges_at, queued });
        }
        self.running.insert(ticket, Running { sequence, lease, restore: Some(restore) });
        self.expect_waiting(ticket);
        copies
    }

    pub(super) fn miss_reason(&self, sequence: &Sequence, cached: usize) -> MissReason {
        let chain = &sequence.chain;
        let last = chain.prompt_len() - 1;
        let is_scored = self.jobs[&sequence.job].first_logit(chain) < last;
        if is_scored && self.cache.find(chain, last).held() > cached {
            MissReason::Scored
        } else {
            self.cache.explain(chain, cached)
        }
    }

    /// Preempts one sequence for the claim, if the policy allows any. Retained blocks have already been counted on.
    fn relieve(&mut self, claim: Claim, shortage: Shortage) -> bool {
        // After a policy edit, what stands in the oldest's way can be a former shared prefix that others still read,
        // or a guarantee that did not exist when it was admitted.
        let may_take_any = claim.is_oldest() && shortage != Shortage::Limit;
        let mut victim = self.usual_victim(claim, shortage);
        if victim.is_none() && may_take_any {
            victim = self.youngest(claim, |_, _| true);
        }
        if let Some(ticket) = victim {
            self.preempt(ticket);
            return true;
        }
        match claim.account {
            Some(taker) if may_take_any => self.cache.evict_guaranteed(taker),
            _ => false,
        }
    }

    fn usual_victim(&self, claim: Claim, shortage: Shortage) -> Option<Ticket> {
        let is_own_younger = |ticket, account| claim.account == Some(account) && ticket > claim.ticket;
        let is_borrower = |account| claim.account != Some(account) && self.cache.is_borrowing(account);
        match shortage {
            Shortage::Pool { within_guarantee: true } => self.youngest(claim, |_, account| is_borrower(account)),
            Shortage::Pool { .. } if claim.is_oldest() => {
                self.youngest(claim, |ticket, account| is_own_younger(ticket, account) || is_borrower(account))
            }
            Shortage::Pool { .. } | Shortage::Limit => self.youngest(claim, is_own_younger),
        }
    }

    /// Of the running sequences that qualify. The claimant and the oldest never do.
    fn youngest(&self, claim: Claim, qualifies: impl Fn(Ticket, AccountId) -> bool) -> Option<Ticket> {
        for (&ticket, running) in self.running.iter().rev() {
            let is_protected = ticket == claim.ticket || Some(ticket) == claim.oldest;
            if !is_protected && qualifies(ticket, running.account()) {
                return Some(ticket);
            }
        }
        None
    }

    pub(super) fn preempt(&mut self, ticket: Ticket) {
        let id = self.running[&ticket].sequence.job;
        // Its replica is stopping, and cannot wait for another turn.
        if self.jobs[&id].is_handover() {
            return self.end_job(id, Ok(()));
        }
        self.end_restore(ticket);
        let Running { sequence, lease, .. } = self.running.remove(&ticket).expect("the victim runs");
        self.cache.pause(&sequence.chain, lease);
        self.preemptions += 1;
        self.requeue(sequence);
    }

    /// For a sequence of an admitted request, which has its ticket. Its blocks were held a moment ago.
    pub(super) fn requeue(&mut self, mut sequence: Sequence) {
        sequence.remaining = Remaining::default();
        self.queues.entry(sequence.chain.account()).or_default().insert(sequence);
    }
}

/// For a sequence that is waiting. It displaces its own tenant's work only once that is all younger, and all that is in
/// its way. So it waits for no other tenant's older request whose blocks it does not need.
fn may_preempt(claim: Claim, shortage: Shortage, load: &Load, fits_alone: impl FnOnce() -> bool) -> bool {
    let was_passed = load.oldest.is_some_and(|oldest| oldest > claim.ticket);
    claim.is_oldest() || shortage == Shortage::Pool { within_guarantee: true } || (was_passed && fits_alone())
}
