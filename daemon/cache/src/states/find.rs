//! Cuts what is held of a chain back to the last position at which it can resume.

use kvlodge_backend::BlockId;

use super::points::{PointId, anchor_of};
use crate::cache::SHARED_OWNER;
use crate::tree::block_key;
use crate::{Cache, Chain, Match};

impl Cache {
    pub(crate) fn find_resumable(&self, chain: &Chain, at_most: usize) -> Match {
        let paths = self.held_paths(chain, at_most);
        let held = paths.iter().map(|path| path.tokens).max().unwrap_or(0);
        let at_points = paths.iter().filter_map(|path| self.cut_to_point(chain, path));
        let at_windows = paths.iter().filter_map(|path| self.cut_to_window(path));
        let best = at_points.chain(at_windows).max_by_key(|found| found.tokens);
        Match { held, ..best.unwrap_or_default() }
    }

    /// The shared prefix, and each branch of the tenant's own. The longest need not be the one that resumes latest.
    pub(super) fn held_paths(&self, chain: &Chain, at_most: usize) -> Vec<Match> {
        let shared = self.find_shared(chain, at_most);
        let mut paths = Vec::new();
        for depth in 0..=shared.whole.len() {
            let mut branch = self.descend(chain, &chain.owner, &shared.whole[..depth], at_most);
            if branch.tokens > depth * self.block_size {
                branch.whole.splice(..0, shared.whole[..depth].iter().copied());
                paths.push(branch);
            }
        }
        paths.push(shared);
        paths
    }

    fn cut_to_point(&self, chain: &Chain, path: &Match) -> Option<Match> {
        let shared_end = self.shared_len(chain).min(path.tokens);
        let latest_in_block = |index: usize| {
            let anchor = anchor_of(&path.whole, index);
            let start = index * self.block_size;
            let owners = [(&chain.owner, path.tokens), (&SHARED_OWNER, shared_end)].into_iter();
            let owners = owners.filter(|(_, end)| start <= *end && self.pool.points.has_any_after(anchor));
            let keys =
                owners.map(|(owner, end)| block_key(owner, &chain.content, start..end.min(start + self.block_size)));
            let points = keys.flat_map(|key| self.pool.points.along(anchor, &key));
            points.filter(|id| self.pool.is_usable(*id)).max_by_key(|id| self.pool.points[*id].position)
        };
        let id: PointId = (0..=path.whole.len()).rev().find_map(latest_in_block)?;
        let point = &self.pool.points[id];
        Some(self.cut(path, point.position, self.pool.holder_of(id), point.attachments.clone()))
    }

    /// Windowed KV that is still held lets a sequence resume at any token, with no point there.
    fn cut_to_window(&self, path: &Match) -> Option<Match> {
        let Self { pool, block_size, .. } = self;
        if pool.sizes.windowed == 0 {
            return None;
        }
        let blocks: Vec<BlockId> = path.whole.iter().copied().chain(path.partial.map(|(block, _)| block)).collect();
        let mut latest = None;
        // From this block up to the one in hand, each has all its windowed KV.
        let mut unbroken_from = 0;
        for (index, block) in blocks.iter().enumerate() {
            let covered = pool.windowed_of(*block).map_or(0, |id| pool.tree[id].len);
            let position = path.tokens.min(index * block_size + covered);
            if covered > 0 && pool.sizes.window_at(position).start >= unbroken_from {
                latest = Some(position);
            }
            if covered < *block_size {
                unbroken_from = index + 1;
            }
        }
        let position = latest?;
        let window = &blocks[pool.sizes.window_at(position)];
        let attachments = window.iter().filter_map(|block| pool.windowed_of(*block)).collect();
        Some(self.cut(path, position, *window.last()?, attachments))
    }

    /// `holder` has the last tokens before `position`.
    fn cut(&self, path: &Match, position: usize, holder: BlockId, attachments: Vec<BlockId>) -> Match {
        let whole = path.whole[..position / self.block_size].to_vec();
        let partial = Some((holder, position % self.block_size)).filter(|(_, tokens)| *tokens > 0);
        Match { whole, partial, tokens: position, held: position, attachments }
    }

    /// The windowed KV of the match's whole blocks, which a lease shares. Its other attachment is copied.
    pub(crate) fn shared_attachments<'a>(&self, found: &'a Match) -> &'a [BlockId] {
        let is_last_copied = self.pool.sizes.state > 0 || found.partial.is_some();
        &found.attachments[..found.attachments.len().saturating_sub(usize::from(is_last_copied))]
    }
}
