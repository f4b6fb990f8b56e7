//! Shared prefixes. Each is a lease that is never given back while the policy names it.

use std::collections::BTreeSet;

use kvlodge_backend::Token;
use kvlodge_cache::{BlockCopy, Cache, Chain, Lease, Shortage};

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
            let started = Pin::start(cache, tokens[..kept].to_vec());
            if let Ok((bridge, _)) = started {
                self.bridges.push(bridge);
            }
        }
        unwanted.into_iter().for_each(|pin| pin.release(cache));
    }

    pub fn computing(&self) -> Option<&Pin> {
        self.held.last().filter(|pin| pin.lease.computed() < pin.chain.tokens().len())
    }

    pub fn commit(&mut self, cache: &mut Cache, computed: usize) {
        if let Some(pin) = self.held.last_mut() {
            cache.commit(&pin.chain, &mut pin.lease, computed);
        }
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

    pub fn start_next(&mut self, cache: &mut Cache, copies: &mut Vec<BlockCopy>) -> Result<(), Shortage> {
        let Some(tokens) = self.unstarted().next() else { return Ok(()) };
        let (pin, copy) = Pin::start(cache, tokens.clone())?;
        copies.extend(copy);
        self.held.push(pin);
        if self.held.len() == self.wanted.len() {
            self.bridges.drain(..).for_each(|bridge| bridge.release(cache));
        }
        Ok(())
    }
}

impl Pin {
    fn start(cache: &mut Cache, tokens: Vec<Token>) -> Result<(Self, Option<BlockCopy>), Shortage> {
        let chain = cache.open_shared(tokens);
        match cache.acquire(&chain, cache.find(&chain, chain.prompt_len())) {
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
