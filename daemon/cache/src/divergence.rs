//! Where a prompt leaves what its owner holds.

use crate::chain::{common_len, count_tokens};
use crate::tree::{HEADER, ROOT, block_key};
use crate::{Cache, Chain, Match};

impl Cache {
    /// The first token of the prompt that is not held, if a block of the same owner has another token in its place.
    pub fn divergence(&self, chain: &Chain, found: &Match) -> Option<usize> {
        // A match stops short of the last token, and of those that are scored.
        let further = self.descend(chain, &chain.owner, &found.whole, chain.prompt_len);
        let held = further.tokens();
        if held == chain.prompt_len || held < found.tokens() {
            return None;
        }
        let parent = *further.whole.last().or(found.whole.last()).unwrap_or(&ROOT);
        let start = held - held % self.block_size;
        let key = block_key(&chain.owner, &chain.content, start..held + 1);
        let goes_on_differently = |other: &[u32]| {
            let Some(common) = other.get(HEADER..common_len(&key, other)) else { return false };
            start + count_tokens(common) == held && start + count_tokens(&other[HEADER..]) > held
        };
        let mut neighbours = self.pool.tree.below(parent).around(&key, ROOT).into_iter().flatten();
        neighbours.any(|(other, _)| goes_on_differently(other)).then_some(held)
    }
}
