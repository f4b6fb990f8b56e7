//! Shared prefixes. Each is a lease that is never given back while the policy names it.

use std::collections::BTreeSet;

use kvlodge_backend::Token;
use kvlodge_cache::{BlockCopy, Cache, Chain, Lease, Match, Shortage};

pub(super) struct Pin {
    pub chain: Chain,
    pub lease: Lease,
}

/// They are computed one at a time, so that a beginning which two have in common is held once.
#[derive(Default)]
pub(super) struct Pins {
    wanted: BTreeSet<Vec<Token>>,
    /// Only the last can be unfinished.
    held: Vec<Pin>,
    /// The whole blocks that an edited prefix has in common with its new text, until that has its own lease. Tenants'
    /// blocks that follow them would otherwise go with them.
    bridges: Vec<Pin>,
}

impl Pins {
    pub fn want(&mut self, prefixes: BTreeSet<Vec<Token>>) {
        self.wanted = prefixes;
    }

    pub fn drop_unwanted(&mut self, cache: &mut Cache, block_size: usize) {
        let mut unwanted = std::mem::take(&mut self.bridges);
        unwanted.extend(self.held.extract_if(.., |pin| !self.wanted.contains(pin.chain.tokens())));
        for old in &unwanted {
            let tokens = &old.chain.tokens()[..old.lease.computed()];
            let kept_blocks = |new: &Vec<Token>| {
                tokens.chunks_exact(block_size).zip(new.chunks(block_size)).take_while(|(old, new)| old == new).count()
            };
            let kept = self.unstarted().map(kept_blocks).max().unwrap_or(0) * block_size;
            let chain = cache.open_shared(tokens[..kept].to_vec());
            let lease = cache.hold_prefix(&chain);
            self.bridges.push(Pin { chain, lease });
        }
        unwanted.into_iter().for_each(|pin| pin.release(cache));
    }

    pub fn computing(&self) -> Option<&Pin> {
        self.held.last().filter(|pin| pin.lease.computed() < pin.chain.tokens().len())
    }

    pub fn computing_mut(&mut self) -> Option<&mut Pin> {
        self.held.last_mut().filter(|pin| pin.lease.computed() < pin.chain.tokens().len())
    }

    pub fn commit(&mut self, cache: &mut Cache, computed: usize) {
        if let Some(pin) = self.held.last_mut() {
            cache.commit(&pin.chain, &mut pin.lease, computed);
        }
        if self.are_all_computed() {
            self.drop_bridges(cache);
        }
    }

    /// Returns whether there were any.
    pub fn drop_bridges(&mut self, cache: &mut Cache) -> bool {
        let had_any = !self.bridges.is_empty();
        self.bridges.drain(..).for_each(|bridge| bridge.release(cache));
        had_any
    }

    pub fn can_start(&self) -> bool {
        self.computing().is_none() && self.held.len() < self.wanted.len()
    }

    pub fn are_all_computed(&self) -> bool {
        self.computing().is_none() && self.held.len() == self.wanted.len()
    }

    /// The prefixes that have no blocks yet.
    fn unstarted(&self) -> impl Iterator<Item = &Vec<Token>> {
        self.wanted.iter().filter(|tokens| self.held.iter().all(|pin| pin.chain.tokens() != *tokens))
    }

    /// Reserves what the window of the prefix in hand needs next.
    pub fn grow(&mut self, cache: &mut Cache) -> Result<(), Shortage> {
        self.computing_mut().map_or(Ok(()), |pin| cache.grow(&pin.chain, &mut pin.lease, 0))
    }

    pub fn start_next(&mut self, cache: &mut Cache, copies: &mut Vec<BlockCopy>) -> Result<(), Shortage> {
        let Some(tokens) = self.unstarted().next() else { return Ok(()) };
        let chain = cache.open_shared(tokens.clone());
        let found = cache.find(&chain, chain.prompt_len());
        let held = found.held();
        let (pin, copy) = Pin::start(cache, chain, found)?;
        copies.extend(copy);
        // With no snapshot or window after the common blocks, it leases them only once it has computed them again.
        let has_common_blocks = pin.lease.computed() >= held;
        self.held.push(pin);
        if self.held.len() == self.wanted.len() && has_common_blocks {
            self.drop_bridges(cache);
        }
        Ok(())
    }
}

impl Pin {
    fn start(cache: &mut Cache, chain: Chain, found: Match) -> Result<(Self, Vec<BlockCopy>), Shortage> {
        match cache.acquire(&chain, found) {
            Ok((lease, copy)) => Ok((Self { chain, lease }, copy)),
            Err(shortage) => {
                cache.close(chain);
                Err(shortage)
            }
        }
    }

    fn release(self, cache: &mut Cache) {
        cache.release(&self.chain, self.lease);
        cache.close(self.chain);
    }
}
