//! What one tenant could compute in a step, and which of its rows comes next.
//!
//! Streams come first, in turn, and then the prompt with the least left. So that neither order starves anything, the
//! prompts are owed a quarter of the tenant's time, and the oldest prompt a third of the prompts' time.

use super::Source;
use super::cost::CostModel;

/// How many times as much the streams may get as the prompts.
pub(super) const STREAMS_PER_PROMPTS: f64 = 3.0;
/// How many times as much the other prompts may get as the oldest.
const OTHERS_PER_OLDEST: f64 = 2.0;

/// The rows that one sequence could compute now.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub source: Source,
    pub start: usize,
    /// How many tokens have both a block and their input.
    pub ready: usize,
    /// How many there are to compute before the next one is sampled.
    pub uncomputed: usize,
    pub first_logit: usize,
    pub awaits_first_token: bool,
    /// Lower for a stream that has waited longer for its turn, and for an older prompt.
    pub seniority: u64,
    pub granted: usize,
}

impl Want {
    fn is_met(&self) -> bool {
        self.granted == self.ready
    }

    fn next_cost(&self, costs: &CostModel) -> f64 {
        let position = self.start + self.granted;
        let run = if self.granted == 0 { costs.run(self.start) } else { 0.0 };
        run + costs.row(position, position >= self.first_logit)
    }
}

/// Time that is owed to work which others have passed. It is paid first in the next step.
#[derive(Clone, Copy, Default)]
struct Debt {
    owed: f64,
    /// Both in this step.
    paid: f64,
    passed_by: f64,
}

impl Debt {
    fn is_due(self) -> bool {
        self.paid < self.owed
    }

    fn note(&mut self, cost: f64, is_payment: bool) {
        if is_payment {
            self.paid += cost;
        } else {
            self.passed_by += cost;
        }
    }

    /// For the next step. The others may get `ratio` times as much.
    fn carried(self, ratio: f64) -> Self {
        Self { owed: (self.owed - self.paid + self.passed_by / ratio).max(0.0), ..Self::default() }
    }
}

/// What a tenant carries from one step to the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Debts {
    to_prompts: Debt,
    to_oldest: Debt,
}

/// A row that could be granted.
#[derive(Clone, Copy)]
pub(super) struct Row {
    index: usize,
    pub cost: f64,
    /// For a prompt's row: about how long the prompt still takes, with this row.
    pub prompt_left: Option<f64>,
    pub gives_first_token: bool,
}

pub(super) struct Demand {
    pub weight: f64,
    /// The streams in turn, and then the prompts by what they have left.
    wants: Vec<Want>,
    streams: usize,
    /// The first of each kind that is not met, and the oldest prompt.
    next_stream: usize,
    next_prompt: usize,
    oldest: Option<usize>,
    debts: Debts,
}

impl Demand {
    pub fn new(weight: f64, mut wants: Vec<Want>, debts: Debts) -> Self {
        wants.sort_by_key(|want| (want.uncomputed, want.seniority));
        let streams = wants.partition_point(|want| want.uncomputed == 1);
        let oldest = (streams..wants.len()).min_by_key(|index| wants[*index].seniority);
        Self { weight, wants, streams, next_stream: 0, next_prompt: streams, oldest, debts }
    }

    /// What all of its streams add to a step.
    pub fn streams_cost(&self, costs: &CostModel) -> f64 {
        self.wants[..self.streams].iter().map(|want| want.next_cost(costs)).sum()
    }

    /// Where its first prompt starts, if it has no streams.
    pub fn only_prompts_from(&self) -> Option<usize> {
        self.wants.first().filter(|_| self.streams == 0).map(|want| want.start)
    }

    pub fn next_row(&self, costs: &CostModel) -> Option<Row> {
        let stream = Some(self.next_stream).filter(|index| *index < self.streams);
        let shortest = Some(self.next_prompt).filter(|index| *index < self.wants.len());
        let prompt = self.unmet_oldest().filter(|_| self.debts.to_oldest.is_due()).or(shortest);
        let index = if self.debts.to_prompts.is_due() { prompt.or(stream) } else { stream.or(prompt) }?;

        let want = &self.wants[index];
        let is_prompt = index >= self.streams;
        let left = want.uncomputed - want.granted;
        let prompt_left = is_prompt.then(|| left as f64 * costs.row(want.start + want.granted, false));
        let gives_first_token = want.awaits_first_token && left == 1;
        Some(Row { index, cost: want.next_cost(costs), prompt_left, gives_first_token })
    }

    pub fn grant(&mut self, row: Row) {
        self.wants[row.index].granted += 1;
        let is_prompt = row.index >= self.streams;
        self.debts.to_prompts.note(row.cost, is_prompt);
        if is_prompt {
            self.debts.to_oldest.note(row.cost, Some(row.index) == self.oldest);
            self.next_prompt += self.wants[self.next_prompt..].iter().take_while(|want| want.is_met()).count();
        } else {
            self.next_stream += 1;
        }
    }

    fn unmet_oldest(&self) -> Option<usize> {
        self.oldest.filter(|index| !self.wants[*index].is_met())
    }

    /// Nothing is owed to work that got all it could use.
    pub fn debts(&self) -> Debts {
        let mut debts = Debts::default();
        if self.next_prompt < self.wants.len() {
            debts.to_prompts = self.debts.to_prompts.carried(STREAMS_PER_PROMPTS);
        }
        if self.unmet_oldest().is_some() {
            debts.to_oldest = self.debts.to_oldest.carried(OTHERS_PER_OLDEST);
        }
        debts
    }

    pub fn grants(&self) -> impl Iterator<Item = (Source, usize)> {
        self.wants.iter().filter(|want| want.granted > 0).map(|want| (want.source, want.granted))
    }
}
