//! What a step's rows are asked for, and what their results mean: scores, tokens, and sequences that end.

use kvlodge_backend::{Pick, Picked};
use kvlodge_cache::AccountId;

use super::job::{Job, Running, Sequence, SharedConstraint, Ticket};
use super::{Scheduler, Source};
use crate::draw::{Place, draw};
use crate::{Failure, Finish, Flow};

/// What a pick still lacks. A mask can take long, so it is not made here.
pub(crate) struct Masking {
    pub constraint: SharedConstraint,
    pub account: AccountId,
    pub vocabulary: usize,
}

impl Scheduler {
    /// A row after a guess is asked for as if the guess were right, so it does not matter whether its result is in.
    pub fn pick(&mut self, run: usize, position: usize) -> Option<(Pick, Option<Masking>)> {
        let planned = self.planned.get(run).filter(|planned| planned.listening)?;
        let Source::Sequence(ticket) = planned.source else { return None };
        let sequence = &mut self.running.get_mut(&ticket).expect("a planned sequence runs").sequence;
        let (job, known, prompt_len) =
            (&self.jobs[&sequence.job], sequence.chain.tokens(), sequence.chain.prompt_len());
        if position + 1 < prompt_len {
            return Some((
                Pick { given: Some(known[position + 1]), top: job.prompt_logprobs, ..Pick::default() },
                None,
            ));
        }
        if position + 1 >= job.size {
            sequence.ending = Some(Ok(Finish::Length));
            return None;
        }
        // A constraint knows only what may follow the tokens that it has accepted.
        if sequence.constraint.is_some() && position + 1 > known.len() {
            return None;
        }
        let tokens = [&known[..planned.known_end], &planned.guesses[..position + 1 - planned.known_end]];
        let draw = draw(&job.sampling, &Place { choice: sequence.choice, tokens, prompt_len });
        let masking = |constraint| Masking { constraint, account: job.account, vocabulary: self.shape.vocabulary };
        Some((Pick { given: None, top: job.logprobs, draw }, sequence.constraint.clone().map(masking)))
    }

    /// Leaves a row to be computed again in the next step.
    pub fn put_off(&mut self, run: usize, position: usize) {
        self.planned[run].computed = position;
    }

    pub fn take(&mut self, run: usize, position: usize, picked: Result<Picked, Failure>) {
        let Some(planned) = self.planned.get_mut(run).filter(|planned| planned.listening) else { return };
        let Source::Sequence(ticket) = planned.source else { return };
        let sequence = &mut self.running.get_mut(&ticket).expect("a planned sequence runs").sequence;
        let job = self.jobs.get_mut(&sequence.job).expect("a sequence has its job");
        if position + 1 < sequence.chain.prompt_len() {
            if let Ok(Picked { token, score: Some(score) }) = picked {
                job.listener.prompt_score(token, score);
            }
            job.scored = position + 1;
            return;
        }
        sequence.ending = picked.and_then(|picked| generate(job, sequence, picked)).transpose();
        let guess = planned.guesses.get(position + 1 - planned.known_end);
        planned.listening = sequence.ending.is_none() && guess == sequence.chain.tokens().last();
        planned.computed = position + 1;
    }

    pub fn complete(&mut self) {
        let mut planned = std::mem::take(&mut self.planned);
        for run in planned.drain(..) {
            match run.source {
                Source::Pin => self.pins.commit(&mut self.cache, run.computed),
                Source::Sequence(ticket) => self.complete_sequence(ticket, run.computed),
            }
        }
        self.planned = planned;
    }

    fn complete_sequence(&mut self, ticket: Ticket, computed: usize) {
        let Some(Running { sequence, lease, .. }) = self.running.get_mut(&ticket) else { return };
        self.cache.commit(&sequence.chain, lease, computed);
        let (id, ending) = (sequence.job, sequence.ending.take());
        if computed >= sequence.chain.prompt_len() {
            self.start_later_choices(ticket);
        }
        match ending {
            None => {}
            Some(Err(failure)) => self.end_job(id, Err(failure)),
            Some(Ok(finish)) => {
                let Running { sequence, lease, .. } = self.running.remove(&ticket).expect("it was just read");
                self.cache.release(&sequence.chain, lease);
                self.cache.close(sequence.chain);
                let job = self.jobs.get_mut(&id).expect("a sequence has its job");
                job.listener.choice_finished(sequence.choice, finish);
                job.open_choices -= 1;
                if job.open_choices == 0 {
                    self.end_job(id, Ok(()));
                }
            }
        }
    }

    fn start_later_choices(&mut self, first: Ticket) {
        let id = self.running[&first].sequence.job;
        let later = std::mem::take(&mut self.jobs.get_mut(&id).expect("a sequence has its job").later_choices);
        for (choice, constraint) in (1..).zip(later) {
            let chain = self.cache.fork(&self.running[&first].sequence.chain);
            let ticket = Some(self.next_serial());
            self.requeue(Sequence { ticket, ..Sequence::new(id, choice, chain, constraint) });
        }
    }
}

/// Adds one token to the sequence, and says whether that ends it.
fn generate(job: &mut Job, sequence: &mut Sequence, picked: Picked) -> Result<Option<Finish>, Failure> {
    let (Sequence { chain, choice, constraint, .. }, Picked { token, score }) = (sequence, picked);
    let accepted = constraint.as_ref().map_or(Ok(false), |constraint| constraint.lock().accept(token));
    let is_complete = accepted.map_err(Failure::Constraint)?;
    chain.push(token);
    let flow = job.listener.token(*choice, token, score);
    if flow == Flow::Stop || is_complete || job.stop_tokens.contains(&token) {
        return Ok(Some(Finish::Stop));
    }
    Ok((chain.tokens().len() == job.size).then_some(Finish::Length))
}
