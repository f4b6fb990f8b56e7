//! The blocks, and how one is found by its parent, owner and content.
//!
//! A block's children are ordered by owner and content itself, not a hash of it. So a match cannot be a collision, and
//! the block that shares the most leading tokens with a request is next to it in the order.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::time::Duration;

use kvlodge_backend::{BlockId, Digest};

use crate::chain::{Content, common_len, count_tokens, digest_words};
use crate::ledger::{AccountId, Rank};
use crate::marks::Mark;
use crate::reuse::Wait;
use crate::siblings::Siblings;
use crate::states::Attachment;
use crate::transfer::{Label, NameIndex};
use crate::{Alias, Provenance, Timestamp};

/// The parent of every first block.
pub(crate) const ROOT: BlockId = BlockId::MAX;
/// In a key, the owner's digest comes before the block's words.
pub(crate) const HEADER: usize = 8;

pub(crate) fn block_key(owner: &Digest, content: &Content, span: Range<usize>) -> Vec<u32> {
    let mut key = Vec::with_capacity(HEADER + span.len());
    key.extend_from_slice(&digest_words(owner));
    content.encode(span, &mut key);
    key
}

pub(crate) struct Node {
    pub account: AccountId,
    pub parent: BlockId,
    /// `None` while the block is empty, and once it is stale.
    key: Option<Arc<[u32]>>,
    /// Only a tenant's whole, matchable block has one, and only if blocks are transferred.
    pub label: Option<Box<Label>>,
    /// Computed slots.
    pub len: usize,
    pub leases: usize,
    /// Stale ones and attachments too.
    pub children: usize,
    pub attachments: Vec<BlockId>,
    /// Set if it is one itself, and no block of tokens.
    pub attachment: Option<Box<Attachment>>,
    matchable_children: Siblings,
    pub stale: bool,
    /// Up to date only in a leaf. See [`Pool::current_rank`](crate::pool::Pool::current_rank).
    pub rank: Rank,
    /// `None` if its rank does not change with time.
    pub wait: Option<Wait>,
    pub last_used: Duration,
    pub owner_alias: Alias,
    /// Of the newest request that had all its tokens. A parent's is no earlier than its children's.
    pub arrived: Timestamp,
    pub mark: Mark,
    /// The history entries to tell when this block leaves.
    pub checkpoints: Vec<u64>,
}

impl Node {
    pub fn words(&self) -> &[u32] {
        self.key.as_ref().map_or(&[], |key| &key[HEADER..])
    }

    pub fn owner(&self) -> Option<Digest> {
        self.key.as_ref().map(|key| bytemuck::pod_read_unaligned(bytemuck::cast_slice(&key[..HEADER])))
    }

    pub fn is_evictable(&self) -> bool {
        self.leases == 0 && self.children == 0
    }
}

pub(crate) struct Tree {
    /// Grows on demand, up to the capacity.
    nodes: Vec<Option<Node>>,
    vacant: Vec<BlockId>,
    capacity: usize,
    first_blocks: Siblings,
    /// Where each owner's blocks begin: at the root, or after a shared prefix's.
    tops: BTreeSet<(AccountId, Alias, BlockId)>,
    pub by_name: NameIndex,
}

impl Tree {
    pub fn new(capacity: usize) -> Self {
        Self {
            nodes: Vec::new(),
            vacant: Vec::new(),
            capacity,
            first_blocks: Siblings::Empty,
            tops: BTreeSet::new(),
            by_name: NameIndex::default(),
        }
    }

    pub fn free(&self) -> usize {
        self.capacity - self.nodes.len() + self.vacant.len()
    }

    pub fn get(&self, id: BlockId) -> Option<&Node> {
        self.nodes.get(id as usize)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (BlockId, &Node)> {
        (0..).zip(&self.nodes).filter_map(|(id, node)| Some((id, node.as_ref()?)))
    }

    /// An empty block with one lease. The block that was removed last comes first, with its slots still intact.
    pub fn add(&mut self, account: AccountId) -> BlockId {
        assert!(self.free() > 0, "the pool is full");
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            self.nodes.len() as BlockId - 1
        });
        self.nodes[id as usize] = Some(Node {
            account,
            parent: ROOT,
            key: None,
            label: None,
            len: 0,
            leases: 1,
            children: 0,
            attachments: Vec::new(),
            attachment: None,
            matchable_children: Siblings::Empty,
            stale: false,
            rank: Rank::default(),
            wait: None,
            last_used: Duration::ZERO,
            owner_alias: Provenance::NONE.owner,
            arrived: Provenance::NONE.arrived,
            mark: Mark::default(),
            checkpoints: Vec::new(),
        });
        id
    }

    pub fn remove(&mut self, id: BlockId) -> Node {
        self.set_key(id, None);
        if let Some(top) = self.as_top(id) {
            self.tops.remove(&top);
        }
        self.vacant.push(id);
        let node = self.nodes[id as usize].take().expect("the block is held");
        if let Some(attachment) = &node.attachment {
            self.vacant.extend(&attachment.further_blocks);
        }
        if node.parent != ROOT {
            self[node.parent].children -= 1;
            self[node.parent].attachments.retain(|other| *other != id);
        }
        node
    }

    /// The block stays taken, as part of an attachment.
    pub fn drop_node(&mut self, id: BlockId) {
        self.nodes[id as usize] = None;
    }

    pub fn attach(&mut self, id: BlockId, parent: BlockId, provenance: &Provenance) {
        self[id].parent = parent;
        if parent != ROOT {
            self[parent].children += 1;
        }
        self[id].owner_alias = provenance.owner;
        self[id].arrived = provenance.arrived;
        self.tops.extend(self.as_top(id));
    }

    fn as_top(&self, id: BlockId) -> Option<(AccountId, Alias, BlockId)> {
        let node = &self[id];
        let is_top = node.parent == ROOT || self[node.parent].account != node.account;
        is_top.then_some((node.account, node.owner_alias, id))
    }

    /// For a whole block that a request reuses.
    pub fn note_use(&mut self, id: BlockId, provenance: &Provenance) {
        self[id].arrived = self[id].arrived.max(provenance.arrived);
    }

    /// The matchable blocks of one of an account's owners, or of all, parents first.
    pub fn blocks_of(&self, account: AccountId, owner: Option<Alias>) -> Vec<BlockId> {
        let first = (account, owner.unwrap_or([0; 16]), 0);
        let last = (account, owner.unwrap_or([u8::MAX; 16]), BlockId::MAX);
        self.tops.range(first..=last).flat_map(|(.., top)| self.subtree(*top)).collect()
    }

    /// The block must have been attached.
    pub fn set_key(&mut self, id: BlockId, key: Option<Arc<[u32]>>) {
        let parent = self[id].parent;
        let old = std::mem::replace(&mut self[id].key, key.clone());
        let siblings = if parent == ROOT { &mut self.first_blocks } else { &mut self[parent].matchable_children };
        if let Some(old) = old {
            siblings.remove(&(old, id));
        }
        if let Some(key) = key {
            siblings.insert((key, id));
        }
        let label = self[id].label.take();
        if let Some(label) = label {
            self.by_name.remove(label.name, id);
        }
    }

    pub fn set_label(&mut self, id: BlockId, label: Label) {
        self.by_name.insert(label.name, id);
        self[id].label = Some(Box::new(label));
    }

    pub fn below(&self, parent: BlockId) -> &Siblings {
        if parent == ROOT { &self.first_blocks } else { &self[parent].matchable_children }
    }

    /// The child with the key's owner that shares the most leading tokens with it, and how many.
    pub fn closest(&self, parent: BlockId, key: &[u32], except: BlockId) -> Option<(BlockId, usize)> {
        let neighbours = self.below(parent).around(key, except).into_iter().flatten();
        let (words, id) =
            neighbours.map(|(other, id)| (common_len(key, other), *id)).max_by_key(|(words, _)| *words)?;
        let tokens = count_tokens(key.get(HEADER..words)?);
        (tokens > 0).then_some((id, tokens))
    }

    /// Another block that holds all that this one does.
    pub fn covering(&self, id: BlockId) -> Option<BlockId> {
        let (other, tokens) = self.closest(self[id].parent, self[id].key.as_ref()?, id)?;
        (tokens == self[id].len).then_some(other)
    }

    /// A shorter block that holds nothing that this one does not.
    pub fn covered(&self, id: BlockId) -> Option<BlockId> {
        let key = self[id].key.as_ref()?;
        let [before, _] = self.below(self[id].parent).around(key, id);
        let (other_key, other) = before?;
        key.starts_with(other_key).then_some(*other)
    }

    /// A block and all matchable blocks and attachments below it, parents first.
    pub fn subtree(&self, top: BlockId) -> Vec<BlockId> {
        let mut found = vec![top];
        let mut visited = 0;
        while let Some(&parent) = found.get(visited) {
            self.below(parent).add_blocks_to(&mut found);
            found.extend(&self[parent].attachments);
            visited += 1;
        }
        found
    }
}

impl Index<BlockId> for Tree {
    type Output = Node;

    fn index(&self, id: BlockId) -> &Node {
        self.get(id).expect("the block is held")
    }
}

impl IndexMut<BlockId> for Tree {
    fn index_mut(&mut self, id: BlockId) -> &mut Node {
        self.nodes[id as usize].as_mut().expect("the block is held")
    }
}
