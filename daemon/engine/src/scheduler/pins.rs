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
}

impl Pins {
    pub fn want(&mut self, prefixes: BTreeSet<Vec<Token>>) {
        self.wanted = prefixes;
    }

    pub fn drop_unwanted(&mut self, cache: &mut Cache) {
        for Pin { chain, lease } in self.held.extract_if(.., |pin| !self.wanted.contains(pin.chain.tokens())) {
            cache.release(&chain, lease);
            cache.close(chain);
        }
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

    /// The prefixes that have no blocks yet.
    pub fn unstarted(&self) -> impl Iterator<Item = &Vec<Token>> {
        let all_started = self.held.len() == self.wanted.len();
        let wanted = self.wanted.iter().take_while(move |_| !all_started);
        wanted.filter(|tokens| self.held.iter().all(|pin| pin.chain.tokens() != *tokens))
    }

    pub fn start_next(&mut self, cache: &mut Cache, copies: &mut Vec<BlockCopy>) -> Result<(), Shortage> {
        let Some(tokens) = self.unstarted().next() else { return Ok(()) };
        let chain = cache.open_shared(tokens.clone());
        match cache.acquire(&chain, cache.find(&chain, tokens.len())) {
            Ok((lease, copy)) => {
                copies.extend(copy);
                self.held.push(Pin { chain, lease });
                Ok(())
            }
            Err(shortage) => {
                cache.close(chain);
                Err(shortage)
            }
        }
    }
}
