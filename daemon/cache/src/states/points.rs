//! Resume points: the positions at which attachments are kept so that a sequence can go on.
//!
//! A point is found by the last whole block before it and by the tokens that follow. Several blocks can begin with those
//! tokens, so the block that its attachment hangs on need not be the one that matches best.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::ops::{Index, IndexMut};

use kvlodge_backend::{BlockId, Digest};
use rustc_hash::FxHashMap;

use super::Place;
use super::odds::{Class, Odds};
use crate::chain::{common_len, digest_words};
use crate::pool::Pool;
use crate::tree::{ROOT, block_key};
use crate::{BlockEvent, Chain, Name};

/// Never given out twice.
pub(crate) type PointId = u64;

pub(crate) struct Point {
    pub position: usize,
    /// The last whole block before it, or the root.
    pub anchor: BlockId,
    /// The owner, and the tokens after the anchor.
    pub(super) key: Vec<u32>,
    /// Only if blocks are transferred.
    pub(super) label: Option<PointLabel>,
    /// A snapshot, or the windowed KV of each block in the window. The point goes with any of them.
    pub attachments: Vec<BlockId>,
    pub(super) class: Class,
}

pub(super) struct PointLabel {
    pub name: Name,
    pub adapter: Option<Digest>,
}

impl Point {
    pub fn last_attachment(&self) -> BlockId {
        *self.attachments.last().expect("a point has an attachment")
    }
}

#[derive(Default)]
pub(crate) struct Points {
    all: FxHashMap<PointId, Point>,
    by_anchor: FxHashMap<BlockId, BTreeMap<Vec<u32>, PointId>>,
    by_name: FxHashMap<Name, PointId>,
    last_id: PointId,
    pub(super) odds: Odds,
}

/// For a position in the block of this index, in a sequence with these leading blocks.
pub(super) fn anchor_of(blocks: &[BlockId], index: usize) -> BlockId {
    index.checked_sub(1).map_or(ROOT, |index| blocks[index])
}

impl Points {
    pub fn get(&self, id: PointId) -> Option<&Point> {
        self.all.get(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = PointId> {
        self.all.keys().copied()
    }

    pub fn named(&self, name: Name) -> Option<PointId> {
        self.by_name.get(&name).copied()
    }

    pub fn has_any_after(&self, anchor: BlockId) -> bool {
        self.by_anchor.contains_key(&anchor)
    }

    /// Those whose key the given one begins with, the latest first.
    pub fn along(&self, anchor: BlockId, key: &[u32]) -> Vec<PointId> {
        let Some(points) = self.by_anchor.get(&anchor) else { return Vec::new() };
        let mut found = Vec::new();
        let mut rest = key;
        while let Some((other, id)) = points.range::<[u32], _>((Unbounded, Included(rest))).next_back() {
            let common = common_len(rest, other);
            if common == other.len() {
                found.push(*id);
            }
            rest = &rest[..common.min(other.len() - 1)];
        }
        found
    }

    /// All of an owner's after this anchor, whatever their tokens.
    pub fn after(&self, anchor: BlockId, owner: &Digest) -> impl Iterator<Item = PointId> {
        let header = digest_words(owner);
        let later = self.by_anchor.get(&anchor).into_iter().flat_map(move |points| points.range(header.to_vec()..));
        later.take_while(move |(key, _)| key.starts_with(&header)).map(|(_, id)| *id)
    }
}

impl Index<PointId> for Points {
    type Output = Point;

    fn index(&self, id: PointId) -> &Point {
        &self.all[&id]
    }
}

impl IndexMut<PointId> for Points {
    fn index_mut(&mut self, id: PointId) -> &mut Point {
        self.all.get_mut(&id).expect("the point is kept")
    }
}

impl Pool {
    /// The block with the point's last tokens.
    pub fn holder_of(&self, point: PointId) -> BlockId {
        self.tree[self.points[point].last_attachment()].parent
    }

    /// A point stays while a lease keeps its forgotten blocks.
    pub fn is_usable(&self, point: PointId) -> bool {
        !self.tree[self.holder_of(point)].stale
    }

    /// Whether a leased chain needs a new point at `position`. If there is one already, that is renewed instead.
    pub(super) fn lacks_point(&mut self, chain: &Chain, blocks: &[BlockId], position: usize, place: Place) -> bool {
        let holder = &self.tree[blocks[(position - 1) / self.sizes.block_size]];
        // A tenant's point on a shared prefix would never leave.
        if holder.stale || chain.is_forgotten || holder.account != chain.account {
            return false;
        }
        let (anchor, key) = self.address(chain, blocks, position);
        let Some(&id) = self.points.by_anchor.get(&anchor).and_then(|points| points.get(&key)) else { return true };
        if !self.is_usable(id) {
            self.remove_point(id);
            return true;
        }
        self.set_class(id, self.points[id].class.renewed(place));
        false
    }

    /// Only if it [lacks one](Self::lacks_point). The attachments are leased.
    pub(super) fn add_point(
        &mut self,
        chain: &Chain,
        blocks: &[BlockId],
        (position, place): (usize, Place),
        attachments: Vec<BlockId>,
    ) {
        let (anchor, key) = self.address(chain, blocks, position);
        self.points.last_id += 1;
        let id = self.points.last_id;
        for attachment in &attachments {
            self.attachment_mut(*attachment).points.push(id);
        }
        self.points.by_anchor.entry(anchor).or_default().insert(key.clone(), id);
        let label = chain.named_size.map(|size| PointLabel {
            name: Name::of_point(&chain.owner, &chain.content, &chain.names, size, position),
            adapter: chain.content.adapter.filter(|(from, _)| *from < position).map(|(_, digest)| digest),
        });
        if let Some(PointLabel { name, .. }) = label {
            self.points.by_name.insert(name, id);
            self.tree.by_name.publish(BlockEvent::Stored(name));
        }
        self.points.all.insert(id, Point { position, anchor, key, label, attachments, class: Class::new(place) });
    }

    fn address(&self, chain: &Chain, blocks: &[BlockId], position: usize) -> (BlockId, Vec<u32>) {
        let index = position / self.sizes.block_size;
        (anchor_of(blocks, index), block_key(&chain.owner, &chain.content, index * self.sizes.block_size..position))
    }

    /// Those of its attachments that are still held lose the worth that it gave them.
    pub fn remove_point(&mut self, id: PointId) {
        let point = self.points.all.remove(&id).expect("the point is kept");
        // As with blocks, two have one name if only one of them follows a shared prefix.
        if let Some(PointLabel { name, .. }) = point.label.filter(|label| self.points.named(label.name) == Some(id)) {
            self.points.by_name.remove(&name);
            self.tree.by_name.publish(BlockEvent::Removed(name));
        }
        let siblings = self.points.by_anchor.get_mut(&point.anchor).expect("the point is indexed");
        siblings.remove(&point.key);
        if siblings.is_empty() {
            self.points.by_anchor.remove(&point.anchor);
        }
        for attachment in point.attachments {
            if self.tree.get(attachment).is_some() {
                self.attachment_mut(attachment).points.retain(|other| *other != id);
                self.requeue(attachment);
            }
        }
    }

    pub(super) fn set_class(&mut self, id: PointId, class: Class) {
        if self.points[id].class == class {
            return;
        }
        self.points[id].class = class;
        for attachment in self.points[id].attachments.clone() {
            self.requeue(attachment);
        }
    }

    /// Makes a point use `new`, which is leased and has the same KV as `old` as far as the point needs it.
    pub(super) fn swap_attachment(&mut self, id: PointId, old: BlockId, new: BlockId) {
        for attachment in self.points[id].attachments.iter_mut().filter(|attachment| **attachment == old) {
            *attachment = new;
        }
        self.attachment_mut(old).points.retain(|other| *other != id);
        self.attachment_mut(new).points.push(id);
        self.requeue(old);
    }
}
