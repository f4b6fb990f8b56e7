//! Who computes in this step: the token budget is shared equally among tenants, then by age within each.

use std::collections::BTreeMap;
use std::task::{Poll, Waker};

use kvlodge_backend::{Embedded, Run};
use kvlodge_cache::AccountId;

use super::job::{Running, Ticket};
use super::{Batch, Planned, Scheduler, Source, Target};
use crate::{Failure, Finish, draft};

/// Steps are this many times smaller while tenants compete, so that "about a step" is a short wait.
const CONTENDED_DIVISOR: usize = 4;
/// Guesses fill a step up to this many rows. Beyond it a row is no longer nearly free.
const FREE_ROWS: usize = 8;

impl Scheduler {
    pub(super) fn assign_tokens(&mut self, batch: &mut Batch, waker: &Waker) {
        let mut wants: BTreeMap<AccountId, Vec<(Source, usize)>> = BTreeMap::new();
        if let Some(pin) = self.pins.computing() {
            wants.insert(pin.chain.account(), vec![(Source::Pin, pin.chain.tokens().len() - pin.lease.computed())]);
        }
        let mut embedded = BTreeMap::new();
        for ticket in self.running.keys().copied().collect::<Vec<_>>() {
            let Some(running) = self.running.get(&ticket).filter(|running| running.restore.is_none()) else { continue };
            let computable = self.computable(running, waker, &mut batch.awaits_input);
            match computable {
                Ok((0, _)) => {}
                Ok((tokens, images)) => {
                    wants.entry(running.account()).or_default().push((Source::Sequence(ticket), tokens));
                    if !images.is_empty() {
                        embedded.insert(ticket, images);
                    }
                }
                Err(failure) => self.end_job(running.sequence.job, Err(failure)),
            }
        }

        let budget = if wants.len() > 1 { self.step_tokens.div_ceil(CONTENDED_DIVISOR) } else { self.step_tokens };
        let grants = share(wants.into_values().collect(), budget, self.steps);
        let granted_rows = grants.iter().map(|(_, tokens)| tokens).sum();
        let mut spare_rows = FREE_ROWS.min(budget).saturating_sub(granted_rows);
        batch.planned.clear();
        batch.runs.resize_with(grants.len(), Run::default);
        for (source, tokens) in grants {
            let run = &mut batch.runs[batch.planned.len()];
            let planned = match source {
                Source::Pin => self.plan_pin(tokens, run),
                Source::Sequence(ticket) => {
                    run.embedded = embedded.remove(&ticket).unwrap_or_default();
                    self.plan_sequence(ticket, tokens, &mut spare_rows, run)
                }
            };
            batch.planned.extend(planned);
        }
        batch.runs.truncate(batch.planned.len());
    }

    /// How many tokens have both a block and their input, and the image rows that are ready among them.
    fn computable(
        &self,
        running: &Running,
        waker: &Waker,
        awaits_input: &mut bool,
    ) -> Result<(usize, Vec<Embedded>), Failure> {
        let start = running.lease.computed();
        let room = running.lease.blocks().len() * self.shape.block_size;
        let mut end = running.sequence.chain.tokens().len().min(room).min(start + self.step_tokens);
        let mut ready = Vec::new();
        for media in self.jobs[&running.sequence.job].media.iter().filter(|media| media.start + media.len > start) {
            if media.start >= end {
                break;
            }
            match media.embedder.poll(waker) {
                Poll::Ready(rows) => ready.push(Embedded { start: media.start, rows: rows.map_err(Failure::Media)? }),
                Poll::Pending => {
                    end = media.start.max(start);
                    *awaits_input = true;
                }
            }
        }
        Ok((end - start, ready))
    }

    fn plan_pin(&self, tokens: usize, run: &mut Run) -> Option<Planned> {
        let pin = self.pins.computing()?;
        let start = pin.lease.computed();
        let tokens = pin.chain.tokens()[start..start + tokens].to_vec();
        let blocks = pin.lease.blocks().to_vec();
        *run = Run { tokens, start, blocks, ..Run::default() };
        Some(Planned::new(Source::Pin, start + run.tokens.len()))
    }

    fn plan_sequence(&self, ticket: Ticket, tokens: usize, spare_rows: &mut usize, run: &mut Run) -> Option<Planned> {
        let Running { sequence, lease, .. } = self.running.get(&ticket)?;
        let job = &self.jobs[&sequence.job];
        let known = sequence.chain.tokens();
        let start = lease.computed();
        let end = start + tokens;
        let is_decoding = end == known.len() && end > sequence.chain.prompt_len();
        // Guesses stay within the blocks at hand, so that a wrong one never evicts anything.
        let room = (lease.blocks().len() * self.shape.block_size).min(job.size - 1).saturating_sub(end);
        let guesses = draft::guess(known, if is_decoding { room.min(*spare_rows) } else { 0 });
        *spare_rows -= guesses.len();

        run.start = start;
        run.tokens.clear();
        run.tokens.extend(known[start..end].iter().chain(guesses));
        run.blocks.clear();
        run.blocks.extend_from_slice(lease.blocks());
        run.adapter = job.adapter.clone();
        run.adapter_from = job.adapter_from;
        run.embedded.retain(|image| image.start < end);
        let first_logit = job.first_logit(&sequence.chain).max(start);
        run.logit_rows = end.saturating_sub(first_logit) + guesses.len();
        let target = Target { job: sequence.job, choice: sequence.choice, account: job.account, size: job.size };
        Some(Planned { target: Some(target), guesses: guesses.to_vec(), ..Planned::new(Source::Sequence(ticket), end) })
    }
}

impl Planned {
    fn new(source: Source, known_end: usize) -> Self {
        Self {
            source,
            target: None,
            known_end,
            guesses: Vec::new(),
            computed: known_end,
            scored: 0,
            generated: Vec::new(),
            ending: None,
        }
    }

    /// Ends the sequence with so many of its positions computed.
    pub fn end(&mut self, computed: usize, ending: Result<Finish, Failure>) {
        self.computed = computed;
        self.ending = Some(ending);
        self.target = None;
    }
}

/// Gives each tenant an equal part of the budget, and passes on what one does not need.
fn share(mut tenants: Vec<Vec<(Source, usize)>>, mut budget: usize, step: usize) -> Vec<(Source, usize)> {
    if tenants.len() > budget {
        let first = step.wrapping_mul(budget) % tenants.len();
        tenants.rotate_left(first);
        tenants.truncate(budget);
    }
    tenants.sort_by_cached_key(|wants| wants.iter().map(|(_, tokens)| tokens).sum::<usize>());
    let mut grants = Vec::new();
    for (others, mut wants) in (0..tenants.len()).rev().zip(tenants) {
        let mut part = budget / (others + 1);
        // Streams come before prompts, so that they stay smooth.
        wants.sort_by_key(|(_, tokens)| *tokens > 1);
        for (source, tokens) in wants {
            let granted = tokens.min(part);
            if granted > 0 {
                grants.push((source, granted));
            }
            part -= granted;
            budget -= granted;
        }
    }
    grants
}
