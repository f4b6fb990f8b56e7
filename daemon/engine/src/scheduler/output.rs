//! What a step's results mean: scores, tokens, and sequences that end.

use kvlodge_backend::Token;

use super::job::{Job, Running, Sequence, Ticket};
use super::{Scheduler, Source};
use crate::sampler::{Draw, Sampler};
use crate::{Failure, Finish, Flow};

impl Scheduler {
    pub fn take_logits(&mut self, run: usize, position: usize, logits: &[f32]) {
        let Some(planned) = self.planned.get_mut(run).filter(|planned| planned.listening) else { return };
        let Source::Sequence(ticket) = planned.source else { return };
        let sequence = &mut self.running.get_mut(&ticket).expect("a planned sequence runs").sequence;
        let job = self.jobs.get_mut(&sequence.job).expect("a sequence has its job");

        if let Some(&next) = sequence.chain.tokens().get(position + 1) {
            job.listener.prompt_score(next, self.sampler.score(logits, next, job.prompt_logprobs.unwrap_or(0)));
            job.scored = position + 1;
            return;
        }
        if sequence.chain.tokens().len() < job.size {
            sequence.ending = generate(&mut self.sampler, job, sequence, logits).transpose();
        } else {
            sequence.ending = Some(Ok(Finish::Length));
        }
        planned.listening =
            sequence.ending.is_none() && planned.guesses.pop() == sequence.chain.tokens().last().copied();
        planned.confirmed += usize::from(planned.listening);
    }

    pub fn complete(&mut self) {
        let mut planned = std::mem::take(&mut self.planned);
        for run in planned.drain(..) {
            match run.source {
                Source::Pin => self.pins.commit(&mut self.cache, run.known_end),
                Source::Sequence(ticket) => self.complete_sequence(ticket, run.known_end + run.confirmed),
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
fn generate(
    sampler: &mut Sampler,
    job: &mut Job,
    sequence: &mut Sequence,
    logits: &[f32],
) -> Result<Option<Finish>, Failure> {
    let Sequence { chain, choice, constraint, .. } = sequence;
    let draw =
        Draw { sampling: &job.sampling, choice: *choice, tokens: chain.tokens(), prompt_len: chain.prompt_len() };
    let token: Token = sampler.sample(logits, &draw, constraint.as_mut())?;
    let is_complete = constraint.as_mut().map_or(Ok(false), |one| one.accept(token)).map_err(Failure::Constraint)?;
    chain.push(token);
    let flow = job.listener.token(*choice, token, job.logprobs.map(|top| sampler.score(logits, token, top)));
    if flow == Flow::Stop || is_complete || job.stop_tokens.contains(&token) {
        return Ok(Some(Finish::Stop));
    }
    Ok((chain.tokens().len() == job.size).then_some(Finish::Length))
}
