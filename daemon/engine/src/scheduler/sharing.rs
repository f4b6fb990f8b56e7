//! How long a step may take, and how tenants divide that time.
//!
//! The default lengths are multiples of the shortest step, so one rule suits every model and device. Rows are granted
//! one at a time, each to the tenant that has had the least time for its weight (start-time fair queueing).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::num::NonZeroU32;
use std::time::Duration;

use kvlodge_cache::{AccountId, Tenant};

use super::Source;
use super::cost::CostModel;
use super::demand::{Debts, Demand, STREAMS_PER_PROMPTS, Want};

/// What other work may add to a stream's step by default, in shortest steps.
const SHARED_STEPS: f64 = 9.0;
/// The length of a step that delays no stream and no other tenant, in shortest steps. Its fixed cost is then under 5%.
const LONE_STEPS: f64 = 18.0;

/// The settings that divide compute. They can change at any time.
#[derive(Clone, Debug, Default)]
pub struct Scheduling {
    /// How long a step may take while it has streams, or more than one tenant.
    pub inter_token_target: Option<Duration>,
    /// By name. A tenant with none has a weight of 1.
    pub weights: BTreeMap<String, NonZeroU32>,
    pub unlisted_weight: Option<NonZeroU32>,
}

impl Scheduling {
    pub(super) fn weight(&self, tenant: &Tenant) -> f64 {
        let weight = match tenant {
            Tenant::Listed(name) => self.weights.get(name).copied(),
            Tenant::Unlisted(_) => self.unlisted_weight,
        };
        weight.map_or(1, NonZeroU32::get).into()
    }
}

/// One tenant's weight, and what its sequences could compute.
pub(super) struct Wants {
    pub weight: f64,
    pub sequences: Vec<Want>,
}

pub(super) struct Division {
    pub grants: Vec<(Source, usize)>,
    /// Whether some row had to wait for a later step.
    pub is_full: bool,
}

/// How much time rows may add to a step.
#[derive(Clone, Copy)]
struct Budget {
    most: f64,
    /// The most once a first token waits for the step's end.
    shared: f64,
}

pub(super) struct Sharing {
    pub scheduling: Scheduling,
    pub costs: CostModel,
    /// How much more time for its weight a tenant has had than the one that is next. It is at most a row's.
    leads: BTreeMap<AccountId, f64>,
    debts: BTreeMap<AccountId, Debts>,
    most_rows: usize,
    /// Whether the last step ended early for a first token's sake.
    was_cut: bool,
}

impl Sharing {
    pub fn new(most_rows: usize) -> Self {
        Self {
            scheduling: Scheduling::default(),
            costs: CostModel::new(most_rows),
            leads: BTreeMap::new(),
            debts: BTreeMap::new(),
            most_rows,
            was_cut: false,
        }
    }

    pub fn divide(&mut self, wants: BTreeMap<AccountId, Wants>) -> Division {
        let mut demands = Vec::new();
        for (account, Wants { weight, sequences }) in wants {
            let debts = self.debts.get(&account).copied().unwrap_or_default();
            demands.push((account, Demand::new(weight, sequences, debts)));
        }
        let mut had: Vec<f64> = demands.iter().map(|(id, _)| self.leads.get(id).copied().unwrap_or(0.0)).collect();
        let next = self.grant_rows(&mut demands, &mut had);

        self.debts = demands.iter().map(|(account, demand)| (*account, demand.debts())).collect();
        // A tenant that pauses keeps its lead, so that coming and going gains it nothing.
        self.leads.extend(demands.iter().map(|(account, _)| *account).zip(had.iter().copied()));
        let least = next.map_or(f64::INFINITY, |index| had[index]);
        self.leads.values_mut().for_each(|lead| *lead -= least);
        self.leads.retain(|_, lead| *lead > 0.0);
        Division { grants: demands.iter().flat_map(|(_, demand)| demand.grants()).collect(), is_full: next.is_some() }
    }

    /// Adds to what each tenant has `had` for its weight. Returns the one whose row did not fit.
    fn grant_rows(&mut self, demands: &mut [(AccountId, Demand)], had: &mut [f64]) -> Option<usize> {
        let budget = self.budget(demands);
        // The bits of positive floats sort as their values do.
        let turn = |index: usize, had: f64| Reverse((had.to_bits(), index));
        let mut turns: BinaryHeap<_> = had.iter().enumerate().map(|(index, had)| turn(index, *had)).collect();
        let mut rows = 0;
        let mut spent = 0.0;
        let mut first_token_at = None;
        // Or a run of hits would keep every step short, and slow all prompts whatever their weights.
        let may_cut = !self.was_cut;
        self.was_cut = false;
        while let Some(Reverse((_, index))) = turns.pop() {
            let demand = &mut demands[index].1;
            let Some(row) = demand.next_row(&self.costs) else { continue };
            let is_long = row.prompt_left.is_some_and(|left| spent + left > budget.shared);
            let limit = match first_token_at {
                // A first token waits little for a prompt that will not end in this step anyway.
                Some(at) if is_long && may_cut => budget.shared.min(at + self.costs.least_step()),
                Some(_) => budget.shared,
                None => budget.most,
            };
            let fits = rows < self.most_rows && spent + row.cost <= limit;
            if !fits && rows > 0 {
                self.was_cut = spent + row.cost > limit && limit < budget.shared;
                return Some(index);
            }
            demand.grant(row);
            rows += 1;
            spent += row.cost;
            if row.gives_first_token {
                first_token_at = Some(spent);
            }
            had[index] += row.cost / demand.weight;
            turns.push(turn(index, had[index]));
        }
        None
    }

    fn budget(&self, demands: &[(AccountId, Demand)]) -> Budget {
        let least_step = self.costs.least_step();
        // The lightest tenant's streams could all run, since turns would shorten no gap of its own.
        let streams = demands.iter().map(|(_, demand)| demand.streams_cost(&self.costs)).reduce(f64::min);
        let streams = streams.unwrap_or(0.0);
        let least = streams + least_step.max(streams / STREAMS_PER_PROMPTS);
        let wanted = match self.scheduling.inter_token_target {
            Some(target) => target.as_secs_f64() - self.costs.empty_step(),
            None => streams + SHARED_STEPS * least_step,
        };
        let shared = wanted.max(least);
        let lone_start = match demands {
            [(_, only)] => only.only_prompts_from(),
            _ => None,
        };
        let lone = lone_start.map_or(0.0, |start| LONE_STEPS * (least_step + self.costs.run(start)));
        Budget { most: shared.max(lone), shared }
    }
}
