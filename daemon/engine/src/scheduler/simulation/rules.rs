//! What a policy means, worked out here a second time and in the plainest way.

use std::collections::BTreeSet;
use std::ops::Range;

use kvlodge_backend::{Shape, States, Token};
use kvlodge_cache::{Policy, Tenant, Terms};

#[derive(Clone)]
pub struct Rules {
    pub shape: Shape,
    pub states: States,
    pub step_tokens: usize,
    pub max_context: usize,
    pub policy: Policy,
}

pub fn common_len<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Rules {
    pub fn terms(&self, tenant: &Tenant) -> Option<&Terms> {
        match tenant {
            Tenant::Listed(name) => self.policy.tenants.iter().find(|(one, _)| one == name).map(|(_, terms)| terms),
            Tenant::Unlisted(_) => self.policy.unlisted.as_ref(),
        }
    }

    pub fn guaranteed(&self, tenant: &Tenant) -> usize {
        self.terms(tenant).map_or(0, |terms| terms.guaranteed_blocks)
    }

    pub fn limit(&self, tenant: &Tenant) -> usize {
        self.terms(tenant).map_or(0, |terms| terms.limit_blocks)
    }

    pub fn pinned(&self) -> usize {
        let size = self.shape.block_size;
        let blocks = self.policy.shared_prefixes.iter().map(|prefix| &prefix.tokens).flat_map(|tokens| {
            (1..=tokens.len().div_ceil(size)).map(move |blocks| &tokens[..tokens.len().min(blocks * size)])
        });
        let windowed = self.prefixes().into_iter().flat_map(|tokens| {
            self.window_at(tokens.len()).map(move |index| &tokens[..tokens.len().min((index + 1) * size)])
        });
        blocks.collect::<BTreeSet<_>>().len()
            + self.states.state_blocks * self.prefixes().len()
            + self.windowed_blocks() * windowed.collect::<BTreeSet<_>>().len()
    }

    fn prefixes(&self) -> BTreeSet<&[Token]> {
        self.policy.shared_prefixes.iter().map(|prefix| &prefix.tokens[..]).collect()
    }

    pub fn is_plain(&self) -> bool {
        self.states == States::default()
    }

    pub fn windowed_blocks(&self) -> usize {
        self.states.window.map_or(0, |window| window.blocks)
    }

    /// The most blocks that one eviction frees.
    pub fn largest_leaf(&self) -> usize {
        self.states.state_blocks.max(self.windowed_blocks()).max(1)
    }

    /// The blocks of tokens that the window of the token at this position covers, before that token.
    pub fn window_at(&self, position: usize) -> Range<usize> {
        let tokens = self.states.window.map_or(2, |window| window.tokens.max(2));
        (position + 1).saturating_sub(tokens) / self.shape.block_size..position.div_ceil(self.shape.block_size)
    }

    /// For a request of this many tokens.
    pub fn blocks_for(&self, tokens: usize) -> usize {
        let size = self.shape.block_size;
        let blocks = tokens.div_ceil(size);
        let window_and_step =
            self.states.window.map_or(0, |window| (window.tokens + self.step_tokens).div_ceil(size) + 1);
        blocks + self.states.state_blocks + self.windowed_blocks() * blocks.min(window_and_step)
    }

    fn promised(&self) -> usize {
        let each_alone = self.prefixes().into_iter().map(|tokens| self.blocks_for(tokens.len()));
        let pinned = if self.is_plain() { self.pinned() } else { each_alone.sum() };
        pinned + self.policy.tenants.iter().map(|(_, terms)| terms.guaranteed_blocks).sum::<usize>()
    }

    pub fn is_valid(&self) -> bool {
        let fits = |prefix: &kvlodge_cache::SharedPrefix| prefix.tokens.len() <= self.max_context;
        self.promised() <= self.shape.blocks && self.policy.shared_prefixes.iter().all(fits)
    }

    pub fn largest(&self, tenant: &Tenant) -> Option<usize> {
        let terms = self.terms(tenant)?;
        let blocks = terms.limit_blocks.min(self.shape.blocks + terms.guaranteed_blocks - self.promised());
        let mut lengths = (1..=blocks).rev().map(|blocks| blocks * self.shape.block_size);
        Some(self.max_context.min(lengths.find(|tokens| self.blocks_for(*tokens) <= blocks).unwrap_or(0)))
    }

    /// How many leading tokens are those of a shared prefix that lists the tenant.
    pub fn shared_len(&self, tenant: &Tenant, tokens: &[Token]) -> usize {
        let lists = |names: &Vec<String>| names.iter().any(|name| Tenant::Listed(name.clone()) == *tenant);
        let visible = self.policy.shared_prefixes.iter().filter(|prefix| prefix.tenants.as_ref().is_none_or(lists));
        visible.map(|prefix| common_len(&prefix.tokens, tokens)).max().unwrap_or(0)
    }
}
