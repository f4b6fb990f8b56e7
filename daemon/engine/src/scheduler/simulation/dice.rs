//! Random policies and requests, made to collide: few tokens, few salts, and prompts that continue earlier ones.

use std::num::NonZeroU32;
use std::time::Duration;

use kvlodge_backend::{Digest, Token};
use kvlodge_cache::{Policy, SharedPrefix, Tenant, Terms};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::client::Ask;
use super::device::{Device, SMALL_CPU};
use super::model::VOCABULARY;
use super::rules::Rules;
use crate::{Sampling, Scheduling};

pub struct Dice {
    rng: StdRng,
    tenants: usize,
    /// Earlier prompts with their answers.
    pub past: Vec<Ask>,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        Self { tenants: *[1, 2, 3, 4, 12].choose(&mut rng).unwrap(), rng, past: Vec::new() }
    }

    pub fn up_to(&mut self, most: usize) -> usize {
        self.rng.random_range(0..=most)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.up_to(odds - 1) == 0
    }

    fn tokens(&mut self, least: usize, most: usize) -> Vec<Token> {
        (0..least + self.up_to(most - least)).map(|_| self.up_to(VOCABULARY - 1) as Token).collect()
    }

    fn name(&mut self) -> String {
        format!("t{}", self.up_to(self.tenants - 1))
    }

    /// Tenants often have equal salts, which must not join them. None is zeros: as an adapter's, the history's
    /// fingerprints would take that for the token 0.
    fn digest(&mut self) -> Digest {
        [2 + self.up_to(3) as u8; 32]
    }

    fn terms(&mut self, pool: usize) -> Terms {
        let limit_blocks = if self.one_in(2) { pool } else { 1 + self.up_to(pool - 1) };
        let guaranteed_blocks = if self.one_in(3) { 0 } else { self.up_to(pool * 3 / 2 / self.tenants) };
        let ttl = self.one_in(3).then(|| Duration::from_secs(1 + self.up_to(60) as u64));
        Terms { salt: self.digest(), guaranteed_blocks: guaranteed_blocks.min(limit_blocks), limit_blocks, ttl }
    }

    /// Its steps are so short, and its attention so dear, that time bounds even these small requests.
    pub fn device(&mut self) -> Device {
        let least = 1000.0 * self.up_to(3) as f64;
        Device { least, overhead: least / 2.0, attended: 10.0 * self.up_to(2) as f64, ..SMALL_CPU }
    }

    fn weight(&mut self) -> NonZeroU32 {
        NonZeroU32::MIN.saturating_add(self.up_to(4) as u32)
    }

    pub fn scheduling(&mut self) -> Scheduling {
        Scheduling {
            inter_token_target: self.one_in(2).then(|| Duration::from_millis(self.up_to(12) as u64)),
            weights: (0..self.up_to(self.tenants)).map(|_| (self.name(), self.weight())).collect(),
            unlisted_weight: self.one_in(2).then(|| self.weight()),
        }
    }

    /// The policy with one change, which may make it invalid.
    pub fn edit(&mut self, rules: &Rules) -> Policy {
        let (mut policy, name) = (rules.policy.clone(), self.name());
        let terms = self.terms(rules.shape.blocks);
        let listed = policy.tenants.iter().position(|(one, _)| *one == name);
        match (self.up_to(8), listed) {
            (0..=4, None) => policy.tenants.push((name, terms)),
            (0, Some(index)) => drop(policy.tenants.remove(index)),
            (1, Some(index)) => policy.tenants[index].1.salt = terms.salt,
            (2..=4, Some(index)) => policy.tenants[index].1 = Terms { salt: policy.tenants[index].1.salt, ..terms },
            (5, _) => policy.unlisted = (!self.one_in(4)).then_some(Terms { guaranteed_blocks: 0, ..terms }),
            (6, _) => policy.adapters = (0..self.up_to(3)).map(|_| self.digest()).collect(),
            (7, _) if !policy.shared_prefixes.is_empty() && self.one_in(2) => {
                let tokens = &mut policy.shared_prefixes[0].tokens;
                tokens.truncate(self.up_to(tokens.len()));
                tokens.extend(self.tokens(1, rules.shape.block_size));
            }
            _ if policy.shared_prefixes.len() > self.up_to(2) => drop(policy.shared_prefixes.remove(0)),
            _ => {
                let mut tokens = self.beginning(rules).map_or(Vec::new(), |ask| ask.prompt);
                tokens.truncate(2 * rules.shape.block_size);
                tokens.extend(self.tokens(1, rules.shape.block_size + 1));
                let tenants = self.one_in(2).then(|| vec![name, self.name()]);
                policy.shared_prefixes.push(SharedPrefix { tokens, tenants });
            }
        }
        policy
    }

    /// An earlier conversation, whole or cut short, or a shared prefix.
    fn beginning(&mut self, rules: &Rules) -> Option<Ask> {
        let mut ask = if self.one_in(4) {
            let tokens = rules.policy.shared_prefixes.choose(&mut self.rng)?.tokens.clone();
            Ask::plain(&self.name(), tokens, 0)
        } else {
            self.past[self.past.len().saturating_sub(8)..].choose(&mut self.rng)?.clone()
        };
        if self.one_in(2) {
            ask.prompt.truncate(self.up_to(ask.prompt.len()));
        }
        Some(ask)
    }

    pub fn ask(&mut self, rules: &Rules) -> Ask {
        let begun = self.beginning(rules).filter(|_| !self.one_in(5));
        let mut ask = begun.unwrap_or_else(|| Ask::plain(&self.name(), Vec::new(), 0));
        if self.one_in(4) {
            ask.tenant = if self.one_in(4) { Tenant::Unlisted(self.name()) } else { Tenant::Listed(self.name()) };
        }
        if self.one_in(8) {
            ask.cache_salt = [None, Some("".into()), Some("a".into())].choose(&mut self.rng).unwrap().clone();
        }
        if self.one_in(6) {
            let invocation = |digest: &Digest| (digest[0] % 2 == 1).then(|| vec![2, 1]);
            ask.adapter = rules.policy.adapters.choose(&mut self.rng).map(|digest| (*digest, invocation(digest)));
        }
        ask.adapter.take_if(|(digest, _)| !rules.policy.adapters.contains(digest));

        let largest = rules.largest(&ask.tenant).unwrap_or(0);
        let more = if self.one_in(8) { largest } else { 2 * rules.shape.block_size };
        ask.prompt.extend(self.tokens(0, more));
        ask.prompt.truncate(largest + usize::from(self.one_in(20)));
        if self.one_in(10) {
            let start = self.up_to(ask.prompt.len());
            let image = self.up_to(1);
            ask.image = Some((start..start + 2 + image, image as u8));
        }
        ask.image.take_if(|(span, _)| span.end > ask.prompt.len());

        ask.turn_starts.retain(|start| *start <= ask.prompt.len());
        if !rules.is_plain() && self.one_in(2) {
            ask.turn_starts.push(self.up_to(ask.prompt.len()));
            ask.turn_starts.sort_unstable();
            ask.turn_starts.dedup();
        }

        let room = largest.saturating_sub(ask.prompt.len());
        let most = if self.one_in(8) { room + 1 } else { room.min(6) };
        let temperature = if self.one_in(2) { 0.0 } else { 0.5 };
        Ask {
            max_tokens: (!self.one_in(10)).then(|| self.up_to(most)),
            sampling: sampling(temperature, self.rng.random()),
            stop_tokens: if self.one_in(6) { vec![0] } else { Vec::new() },
            scores_prompt: self.one_in(12),
            choices: if self.one_in(8) { 2 + self.up_to(2) } else { 1 },
            ..ask
        }
    }
}

/// A fifth of all seeds come with penalties and a bias.
fn sampling(temperature: f32, seed: u64) -> Sampling {
    let plain = Sampling { temperature, seed, ..Sampling::default() };
    if !seed.is_multiple_of(5) {
        return plain;
    }
    Sampling {
        frequency_penalty: 0.3,
        presence_penalty: 0.2,
        repetition_penalty: 1.1,
        logit_bias: vec![(1, 0.1)],
        ..plain
    }
}
