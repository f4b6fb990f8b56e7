//! The end of a step: its tokens join their sequences, its blocks count as computed, and sequences end.

use kvlodge_cache::{Answer, Ending};

use super::job::{Running, Sequence, Ticket};
use super::{Batch, Event, Planned, Scheduler, Source};
use crate::Finish;

impl Scheduler {
    pub fn complete(&mut self, batch: &mut Batch) {
        for planned in batch.planned.drain(..) {
            match planned.source {
                Source::Pin => self.pins.commit(&mut self.cache, planned.computed),
                Source::Sequence(ticket) => self.complete_sequence(ticket, planned),
            }
        }
    }

    fn complete_sequence(&mut self, ticket: Ticket, planned: Planned) {
        let turn = self.next_serial();
        let Some(Running { sequence, lease, .. }) = self.running.get_mut(&ticket) else { return };
        // A row that was put off keeps its place.
        if planned.computed > lease.computed() {
            sequence.last_turn = turn;
        }
        for token in planned.generated {
            sequence.chain.push(token);
        }
        self.cache.commit(&sequence.chain, lease, planned.computed);
        let id = sequence.job;
        let job = self.jobs.get_mut(&id).expect("a sequence has its job");
        job.scored = job.scored.max(planned.scored);
        if planned.computed >= sequence.chain.prompt_len() {
            self.start_later_choices(ticket);
        }
        match planned.ending {
            None => {}
            Some(Err(failure)) => self.end_job(id, Err(failure)),
            Some(Ok(finish)) => self.finish_choice(ticket, finish),
        }
    }

    fn finish_choice(&mut self, ticket: Ticket, finish: Finish) {
        let Running { mut sequence, lease, .. } = self.running.remove(&ticket).expect("the sequence runs");
        let ending = match finish {
            Finish::Stop => Ending::Stop,
            Finish::ToolCalls => Ending::ToolCalls,
            Finish::Length => Ending::Length,
        };
        let tokens = sequence.chain.tokens().len() - sequence.chain.prompt_len();
        sequence.chain.set_answer(Answer { ending: Some(ending), tokens });
        self.cache.release(&sequence.chain, lease);
        self.cache.close(sequence.chain);
        self.events.push((sequence.job, Event::ChoiceFinished { choice: sequence.choice, finish }));
        let job = self.jobs.get_mut(&sequence.job).expect("a sequence has its job");
        job.open_choices -= 1;
        if job.open_choices == 0 {
            self.end_job(sequence.job, Ok(()));
        }
    }

    fn start_later_choices(&mut self, first: Ticket) {
        let id = self.running[&first].sequence.job;
        let job = self.jobs.get_mut(&id).expect("a sequence has its job");
        let later_choices = std::mem::take(&mut job.later_choices);
        for choice in 1..=later_choices {
            let chain = self.cache.fork(&self.running[&first].sequence.chain);
            let ticket = Some(self.next_serial());
            self.requeue(Sequence { ticket, ..Sequence::new(id, choice, chain) });
        }
    }
}
