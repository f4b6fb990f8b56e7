//! Blocks that belong to a block of tokens, and come and go together.
//!
//! The first of them has a node, which names the attachment. Its parent is the block of tokens, and its length says how
//! many of those tokens it is for. While that is zero, it is a lease's own and hangs on nothing.

use std::time::Duration;

use kvlodge_backend::BlockId;

use super::points::PointId;
use crate::ledger::AccountId;
use crate::pool::Pool;
use crate::tree::{Node, ROOT};
use crate::{Cache, Tenant};

#[derive(Default)]
pub(crate) struct Attachment {
    /// All but the first. They have no nodes.
    pub further_blocks: Vec<BlockId>,
    /// The resume points that need it, oldest first.
    pub points: Vec<PointId>,
}

/// A state, a snapshot or a block's windowed KV as the cache sees it, for checks from outside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttachedHolding {
    pub blocks: Vec<BlockId>,
    /// The block of tokens that it belongs to, and how many of those it is for.
    pub holder: Option<(BlockId, usize)>,
    /// `None` for a shared prefix.
    pub payer: Option<Tenant>,
    pub leases: usize,
}

impl Node {
    /// In blocks of the pool.
    pub fn size(&self) -> usize {
        1 + self.attachment.as_ref().map_or(0, |attachment| attachment.further_blocks.len())
    }
}

impl Pool {
    /// Turns reserved blocks into an attachment with one lease.
    pub fn take_attachment(&mut self, account: AccountId, blocks: usize) -> BlockId {
        let taken: Vec<BlockId> = (0..blocks).map(|_| self.take(account)).collect();
        self.bundle(&taken)
    }

    /// Makes one attachment of blocks that have just been taken.
    pub fn bundle(&mut self, blocks: &[BlockId]) -> BlockId {
        let further_blocks = blocks[1..].to_vec();
        for block in &further_blocks {
            self.tree.drop_node(*block);
        }
        self.tree[blocks[0]].attachment = Some(Box::new(Attachment { further_blocks, points: Vec::new() }));
        blocks[0]
    }

    pub fn attachment_mut(&mut self, id: BlockId) -> &mut Attachment {
        self.tree[id].attachment.as_mut().expect("the node is an attachment")
    }

    pub fn blocks_of(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        let further_blocks = self.tree[id].attachment.iter().flat_map(|attachment| &attachment.further_blocks);
        std::iter::once(id).chain(further_blocks.copied())
    }

    /// Makes a leased attachment the one for the first `tokens` tokens of a leased block.
    pub fn hang(&mut self, id: BlockId, holder: BlockId, tokens: usize) {
        if self.tree[id].len == 0 {
            self.link(id, holder);
        }
        self.tree[id].len = tokens;
        self.tree[id].stale = self.tree[holder].stale;
    }

    /// Moves an attachment to another block that has the same tokens, as far as it is for them.
    pub fn rehang(&mut self, id: BlockId, to: BlockId) {
        let from = self.tree[id].parent;
        self.set_queued(to, false);
        self.tree[from].attachments.retain(|other| *other != id);
        self.tree[from].children -= 1;
        self.link(id, to);
        self.set_queued(from, true);
    }

    fn link(&mut self, id: BlockId, holder: BlockId) {
        self.tree[id].parent = holder;
        self.tree[holder].children += 1;
        self.tree[holder].attachments.push(id);
    }

    pub fn move_attachments(&mut self, from: BlockId, to: BlockId) {
        for id in self.tree[from].attachments.clone() {
            self.rehang(id, to);
        }
    }

    /// Ends one lease of an attachment. Of those that no resume point needs, the one let go first is evicted first.
    pub fn let_go_attachment(&mut self, id: BlockId, used: Duration) {
        self.tree[id].rank = self.reuse.rank_now(false).1;
        self.let_go(id, used);
    }

    /// Counts an attachment as used, and ranks it again.
    pub fn refresh(&mut self, id: BlockId, used: Duration) {
        self.change(id, |tree| tree[id].last_used = tree[id].last_used.max(used));
    }

    /// The block's windowed KV that is for the most of its tokens.
    pub fn windowed_of(&self, holder: BlockId) -> Option<BlockId> {
        self.tree[holder].attachments.iter().copied().max_by_key(|id| self.tree[*id].len)
    }
}

impl Cache {
    pub fn attached_holdings(&self) -> impl Iterator<Item = AttachedHolding> {
        self.pool.tree.iter().filter(|(_, node)| node.attachment.is_some()).map(|(id, node)| AttachedHolding {
            blocks: self.pool.blocks_of(id).collect(),
            holder: (node.parent != ROOT).then_some((node.parent, node.len)),
            payer: self.pool.ledger[node.account].tenant.clone(),
            leases: node.leases,
        })
    }
}
