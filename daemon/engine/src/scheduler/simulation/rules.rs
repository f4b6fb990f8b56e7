//! What a policy means, worked out here a second time and in the plainest way.

use std::collections::BTreeSet;

use kvlodge_backend::{Shape, Token};
use kvlodge_cache::{Policy, Tenant, Terms};

#[derive(Clone)]
pub struct Rules {
    pub shape: Shape,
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
        blocks.collect::<BTreeSet<_>>().len()
    }

    fn promised(&self) -> usize {
        self.pinned() + self.policy.tenants.iter().map(|(_, terms)| terms.guaranteed_blocks).sum::<usize>()
    }

    pub fn is_valid(&self) -> bool {
        let fits = |prefix: &kvlodge_cache::SharedPrefix| prefix.tokens.len() <= self.max_context;
        self.promised() <= self.shape.blocks && self.policy.shared_prefixes.iter().all(fits)
    }

    pub fn largest(&self, tenant: &Tenant) -> Option<usize> {
        let terms = self.terms(tenant)?;
        let blocks = terms.limit_blocks.min(self.shape.blocks + terms.guaranteed_blocks - self.promised());
        Some(self.max_context.min(blocks * self.shape.block_size))
    }

    /// How many leading tokens are those of a shared prefix that lists the tenant.
    pub fn shared_len(&self, tenant: &Tenant, tokens: &[Token]) -> usize {
        let lists = |names: &Vec<String>| names.iter().any(|name| Tenant::Listed(name.clone()) == *tenant);
        let visible = self.policy.shared_prefixes.iter().filter(|prefix| prefix.tenants.as_ref().is_none_or(lists));
        visible.map(|prefix| common_len(&prefix.tokens, tokens)).max().unwrap_or(0)
    }
}
