//! The policy as the cache enforces it: sizes in blocks, salts as digests, prefixes as tokens.

use std::time::Duration;

use kvlodge_backend::{Digest, Token};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tenant {
    Listed(String),
    /// Named by a trusted gateway, and not in the policy's list.
    Unlisted(String),
}

impl Tenant {
    /// A byte for its kind, and its name, for hashing.
    pub fn spelled(&self) -> (u8, &[u8]) {
        match self {
            Self::Listed(name) => (b'L', name.as_bytes()),
            Self::Unlisted(name) => (b'U', name.as_bytes()),
        }
    }
}

#[derive(Clone, Default)]
pub struct Policy {
    pub tenants: Vec<(String, Terms)>,
    /// Applies to each unlisted tenant on its own. Its guarantee is ignored.
    pub unlisted: Option<Terms>,
    pub shared_prefixes: Vec<SharedPrefix>,
    /// The adapters that are loaded. Blocks made with any other are forgotten.
    pub adapters: Vec<Digest>,
}

#[derive(Clone)]
pub struct Terms {
    /// A change forgets the tenant's blocks.
    pub salt: Digest,
    pub guaranteed_blocks: usize,
    pub limit_blocks: usize,
    pub ttl: Option<Duration>,
}

impl Terms {
    /// Tells salts apart without revealing one.
    pub fn salt_mark(&self) -> Digest {
        blake3::keyed_hash(&self.salt, b"kvlodge salt mark").into()
    }
}

#[derive(Clone)]
pub struct SharedPrefix {
    pub tokens: Vec<Token>,
    /// `None` is every tenant, unlisted ones too.
    pub tenants: Option<Vec<String>>,
}

impl SharedPrefix {
    pub fn admits(&self, tenant: &Tenant) -> bool {
        let Some(names) = &self.tenants else { return true };
        matches!(tenant, Tenant::Listed(name) if names.contains(name))
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("guarantees of {guaranteed} blocks and {pinned} pinned blocks exceed the pool of {pool} blocks")]
    Overcommitted { guaranteed: usize, pinned: usize, pool: usize },
    #[error("shared prefix {index} has {tokens} tokens, more than the context of {context}")]
    PrefixTooLong { index: usize, tokens: usize, context: usize },
}
