//! One account's conversations as a tree, in which those that begin alike share their items.
//!
//! So a turn costs only what it adds, whether the client names the last response or sends its whole history again. And
//! each response holds all of its conversation, whatever becomes of the earlier responses.

use std::collections::{HashMap, HashSet};

use crate::messages::{Json, Key, Link};

/// What a link takes beside its item's text, in memory or in a [`Batch`](crate::Batch).
const LINK_BYTES: usize = 256;

#[derive(Default)]
pub struct Conversations {
    nodes: HashMap<Key, Node>,
    bytes: usize,
}

struct Node {
    link: Link,
    /// The links that follow it, and the responses that end at it.
    users: usize,
}

impl Link {
    pub(crate) fn bytes(&self) -> usize {
        self.item.get().len() + LINK_BYTES
    }
}

impl Conversations {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `None` is the empty conversation, which is always there.
    pub fn contains(&self, last: Option<Key>) -> bool {
        last.is_none_or(|key| self.nodes.contains_key(&key))
    }

    /// It has no user yet, so [`Self::hold`] or [`Self::drop_unused`] must follow.
    pub fn add(&mut self, link: Link) {
        if self.nodes.contains_key(&link.key) || !self.contains(link.before) {
            return;
        }
        self.hold(link.before);
        self.bytes += link.bytes();
        self.nodes.insert(link.key, Node { link, users: 0 });
    }

    pub fn hold(&mut self, last: Option<Key>) {
        if let Some(node) = self.node(last) {
            node.users += 1;
        }
    }

    pub fn release(&mut self, last: Option<Key>) {
        let mut next = last;
        while let Some(node) = self.node(next) {
            node.users -= 1;
            if node.users > 0 {
                break;
            }
            let link = node.link.clone();
            self.nodes.remove(&link.key);
            self.bytes -= link.bytes();
            next = link.before;
        }
        if self.nodes.len() < self.nodes.capacity() / 4 {
            self.nodes.shrink_to_fit();
        }
    }

    pub fn drop_unused(&mut self, key: Key) {
        self.hold(Some(key));
        self.release(Some(key));
    }

    /// A conversation's items, the last one first.
    pub fn items_backwards(&self, last: Option<Key>) -> impl Iterator<Item = Json> {
        self.links_backwards(last).map(|link| link.item.clone())
    }

    /// Each comes after the one before it.
    pub fn links(&self) -> Vec<Link> {
        let mut links = Vec::new();
        let mut listed = HashSet::new();
        for &key in self.nodes.keys() {
            let new: Vec<_> = self.links_backwards(Some(key)).take_while(|link| !listed.contains(&link.key)).collect();
            listed.extend(new.iter().map(|link| link.key));
            links.extend(new.into_iter().rev().cloned());
        }
        links
    }

    fn links_backwards(&self, last: Option<Key>) -> impl Iterator<Item = &Link> {
        let link = |key: Option<Key>| Some(&self.nodes.get(&key?)?.link);
        std::iter::successors(link(last), move |later| link(later.before))
    }

    fn node(&mut self, key: Option<Key>) -> Option<&mut Node> {
        self.nodes.get_mut(&key?)
    }
}
