//! The blocks, and the index that finds one by its parent, owner and content.
//!
//! The index is ordered and compares content itself, not a hash of it. So a match cannot be a collision, and the
//! block that shares the most leading tokens with a request is next to it in the order.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use kvlodge_backend::{BlockId, Digest};

use crate::chain::{common_len, count_tokens, digest_words};
use crate::ledger::{AccountId, Rank};
use crate::travel::{Label, Register};

/// The parent of every first block.
pub(crate) const ROOT: BlockId = BlockId::MAX;
/// The parent's id and the owner's digest come before a block's words.
const HEADER: usize = 9;

pub(crate) fn start_key(parent: BlockId, owner: &Digest) -> Vec<u32> {
    let mut key = vec![parent];
    key.extend_from_slice(&digest_words(owner));
    key
}

pub(crate) struct Node {
    pub account: AccountId,
    pub parent: BlockId,
    /// `None` while the block is empty, and once it is stale.
    key: Option<Arc<[u32]>>,
    /// Only a tenant's whole, matchable block has one, and only if blocks travel.
    pub label: Option<Box<Label>>,
    /// Computed slots.
    pub len: usize,
    pub leases: usize,
    pub children: usize,
    pub stale: bool,
    pub rank: Rank,
    pub last_used: Duration,
    /// The history entries to tell when this block leaves.
    pub checkpoints: Vec<u64>,
}

impl Node {
    pub fn words(&self) -> &[u32] {
        self.key.as_ref().map_or(&[], |key| &key[HEADER..])
    }

    pub fn owner(&self) -> Option<Digest> {
        self.key.as_ref().map(|key| bytemuck::pod_read_unaligned(bytemuck::cast_slice(&key[1..HEADER])))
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
    index: BTreeSet<(Arc<[u32]>, BlockId)>,
    pub register: Register,
}

impl Tree {
    pub fn new(capacity: usize) -> Self {
        Self { nodes: Vec::new(), vacant: Vec::new(), capacity, index: BTreeSet::new(), register: Register::default() }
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
            stale: false,
            rank: Rank::default(),
            last_used: Duration::ZERO,
            checkpoints: Vec::new(),
        });
        id
    }

    pub fn remove(&mut self, id: BlockId) -> Node {
        self.set_key(id, None);
        self.vacant.push(id);
        let node = self.nodes[id as usize].take().expect("the block is held");
        if node.parent != ROOT {
            self[node.parent].children -= 1;
        }
        node
    }

    pub fn attach(&mut self, id: BlockId, parent: BlockId) {
        self[id].parent = parent;
        if parent != ROOT {
            self[parent].children += 1;
        }
    }

    pub fn set_key(&mut self, id: BlockId, key: Option<Arc<[u32]>>) {
        if let Some(old) = std::mem::replace(&mut self[id].key, key.clone()) {
            self.index.remove(&(old, id));
        }
        self.index.extend(key.map(|key| (key, id)));
        if let Some(label) = self[id].label.take() {
            self.register.remove(label.name, id);
        }
    }

    pub fn set_label(&mut self, id: BlockId, label: Label) {
        self.register.insert(label.name, id);
        self[id].label = Some(Box::new(label));
    }

    /// The block with the key's parent and owner that shares the most leading tokens with it, and how many.
    pub fn closest(&self, key: &[u32], except: BlockId) -> Option<(BlockId, usize)> {
        let probe = (Arc::from(key), 0);
        let after = self.index.range(&probe..).find(|(_, id)| *id != except);
        let before = self.index.range(..&probe).rfind(|(_, id)| *id != except);
        let shared_words = |(other, id): &(Arc<[u32]>, BlockId)| (common_len(key, other), *id);
        let (words, id) = before.into_iter().chain(after).map(shared_words).max_by_key(|(words, _)| *words)?;
        let tokens = count_tokens(key.get(HEADER..words)?);
        (tokens > 0).then_some((id, tokens))
    }

    /// Another block that holds all that this one does.
    pub fn covering(&self, id: BlockId) -> Option<BlockId> {
        let (other, tokens) = self.closest(self[id].key.as_ref()?, id)?;
        (tokens == self[id].len).then_some(other)
    }

    /// A shorter block that holds nothing that this one does not.
    pub fn covered(&self, id: BlockId) -> Option<BlockId> {
        let key = self[id].key.as_ref()?;
        let (other_key, other) = self.index.range(..(key.clone(), 0)).next_back()?;
        key.starts_with(other_key).then_some(*other)
    }

    /// A block and all matchable blocks below it, parents first.
    pub fn subtree(&self, top: BlockId) -> Vec<BlockId> {
        let mut found = vec![top];
        let mut visited = 0;
        while let Some(&parent) = found.get(visited) {
            let children = self.index.range((Arc::from([parent]), 0)..).take_while(|(key, _)| key[0] == parent);
            found.extend(children.map(|(_, id)| *id));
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
