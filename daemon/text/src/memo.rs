//! Remembers the tokens of recent pieces of text, for each owner apart, in bounded memory.

use std::collections::HashMap;
use std::sync::Arc;

use kvlodge_backend::{Digest, Token};
use parking_lot::Mutex;

use crate::Scope;

/// Two generations are held: about four million tokens.
const GENERATION_BYTES: usize = 8 << 20;
const ENTRY_BYTES: usize = 128;

#[derive(Default)]
pub struct Memo(Mutex<Generations>);

/// What is not used again before the young generation fills is forgotten.
#[derive(Default)]
struct Generations {
    young: HashMap<Digest, Arc<[Token]>>,
    old: HashMap<Digest, Arc<[Token]>>,
    young_bytes: usize,
}

/// One owner's view of the memo.
pub struct OwnMemo<'a> {
    memo: &'a Memo,
    owner: Digest,
}

/// What was done with an input.
#[derive(Clone, Copy)]
pub enum Work {
    FirstText,
    LaterText,
    ImageCheck,
}

impl Memo {
    pub fn of(&self, scope: Scope) -> OwnMemo<'_> {
        let mut owner = blake3::Hasher::new();
        for part in scope.owner {
            owner.update(&part.len().to_le_bytes()).update(part);
        }
        OwnMemo { memo: self, owner: owner.finalize().into() }
    }
}

impl OwnMemo<'_> {
    pub fn get_or<E>(
        &self,
        work: Work,
        input: &[u8],
        compute: impl FnOnce() -> Result<Vec<Token>, E>,
    ) -> Result<Arc<[Token]>, E> {
        let key: Digest = blake3::Hasher::new_keyed(&self.owner).update(&[work as u8]).update(input).finalize().into();
        let old = {
            let mut held = self.memo.0.lock();
            if let Some(tokens) = held.young.get(&key) {
                return Ok(tokens.clone());
            }
            held.old.remove(&key)
        };
        let tokens = old.map_or_else(|| compute().map(Arc::from), Ok)?;
        let mut held = self.memo.0.lock();
        if held.young_bytes > GENERATION_BYTES {
            held.old = std::mem::take(&mut held.young);
            held.young_bytes = 0;
        }
        held.young_bytes += ENTRY_BYTES + size_of_val(&*tokens);
        held.young.insert(key, tokens.clone());
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_computed(memo: &Memo, owner: &[&[u8]], input: usize) -> bool {
        let mut computed = false;
        let compute = || {
            computed = true;
            Ok::<_, ()>(vec![0; 1000])
        };
        memo.of(Scope { owner, context: 0 }).get_or(Work::LaterText, &input.to_le_bytes(), compute).unwrap();
        computed
    }

    #[test]
    fn only_the_same_owner_is_spared_the_work() {
        let memo = Memo::default();
        assert!(is_computed(&memo, &[b"acme", b"x"], 0));
        assert!(!is_computed(&memo, &[b"acme", b"x"], 0));
        assert!(is_computed(&memo, &[b"acme", b"y"], 0));
        assert!(is_computed(&memo, &[b"acmex", b""], 0));
    }

    #[test]
    fn a_flood_leaves_only_what_stays_in_use() {
        let memo = Memo::default();
        for input in 0..10_000 {
            is_computed(&memo, &[], input);
            assert!(!is_computed(&memo, &[], 0));
        }
        assert!(is_computed(&memo, &[], 1));
    }
}
