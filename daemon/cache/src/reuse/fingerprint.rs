//! Short hashes of a chain, for its tenant's history. They are seeded by the owner, and never decide a match.

use kvlodge_backend::Digest;

use crate::Chain;

/// Tokens in a phrase: enough that ordinary texts share few.
pub(super) const PHRASE: usize = 8;

fn first_word(digest: &Digest) -> u64 {
    bytemuck::cast::<_, [u64; 4]>(*digest)[0]
}

fn mix(state: u64, value: u64) -> u64 {
    let product = u128::from(state ^ value) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

pub(super) struct Fingerprints {
    seed: u64,
    adapter: Option<(usize, u64)>,
    /// Each token, changed by the image that it stands for.
    symbols: Vec<u64>,
    /// Of the first 0, 1, 2... symbols.
    prefixes: Vec<u64>,
}

impl Fingerprints {
    pub fn new(chain: &Chain, len: usize) -> Self {
        let mut symbols: Vec<u64> = chain.tokens()[..len].iter().map(|token| u64::from(*token)).collect();
        for (span, identity) in &chain.content.images {
            for symbol in symbols.iter_mut().take(span.end).skip(span.start) {
                *symbol ^= first_word(identity);
            }
        }
        let seed = first_word(&chain.owner);
        let mut state = seed;
        let mut prefixes = Vec::with_capacity(len + 1);
        prefixes.push(state);
        for symbol in &symbols {
            state = mix(state, *symbol);
            prefixes.push(state);
        }
        let adapter = chain.content.adapter.map(|(from, digest)| (from, mix(first_word(&digest), from as u64)));
        Self { seed, adapter, symbols, prefixes }
    }

    /// Of the first `len` positions.
    pub fn prefix(&self, len: usize) -> u64 {
        let active = self.adapter.filter(|(from, _)| *from < len);
        active.map_or(self.prefixes[len], |(_, adapter)| mix(self.prefixes[len], adapter))
    }

    /// What [`Self::prefix`] would be on the base model.
    pub fn prefix_without_adapter(&self, len: usize) -> u64 {
        self.prefixes[len]
    }

    /// Of the [`PHRASE`] tokens before `end`, wherever they stand.
    pub fn phrase(&self, end: usize) -> u64 {
        self.symbols[end - PHRASE..end].iter().fold(!self.seed, |state, symbol| mix(state, *symbol))
    }

    /// Of a request's key.
    pub fn key(&self, key: &Digest) -> u64 {
        mix(self.seed.rotate_left(32), first_word(key))
    }

    /// Of the text before an image, less its last token, which can depend on the image's shape.
    pub fn lead_in(&self, image_start: usize) -> u64 {
        mix(self.prefix(image_start.saturating_sub(1)), u64::MAX)
    }
}
