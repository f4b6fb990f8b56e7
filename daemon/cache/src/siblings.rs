//! The matchable blocks that follow one block, in the order of their keys.

use std::collections::BTreeSet;
use std::sync::Arc;

use kvlodge_backend::BlockId;

type Entry = (Arc<[u32]>, BlockId);

/// Most blocks are followed by one at most, which then takes no allocation and no search.
#[derive(Default)]
pub(crate) enum Siblings {
    #[default]
    Empty,
    One(Entry),
    Many(BTreeSet<Entry>),
}

impl Siblings {
    pub fn insert(&mut self, entry: Entry) {
        match self {
            Self::Empty => *self = Self::One(entry),
            Self::One(first) => *self = Self::Many([first.clone(), entry].into()),
            Self::Many(entries) => _ = entries.insert(entry),
        }
    }

    /// The entry must be among them.
    pub fn remove(&mut self, entry: &Entry) {
        match self {
            Self::Many(entries) if entries.len() > 1 => _ = entries.remove(entry),
            _ => *self = Self::Empty,
        }
    }

    /// The last entry before the key, and the first that is not before it.
    pub fn around(&self, key: &[u32], except: BlockId) -> [Option<&Entry>; 2] {
        let counts = |(_, id): &&Entry| *id != except;
        match self {
            Self::Empty => [None, None],
            Self::One(only) if *only.0 < *key => [Some(only).filter(counts), None],
            Self::One(only) => [None, Some(only).filter(counts)],
            Self::Many(entries) => {
                let probe = (Arc::from(key), 0);
                [entries.range(..&probe).rfind(counts), entries.range(&probe..).find(counts)]
            }
        }
    }

    pub fn add_blocks_to(&self, blocks: &mut Vec<BlockId>) {
        match self {
            Self::Empty => {}
            Self::One((_, id)) => blocks.push(*id),
            Self::Many(entries) => blocks.extend(entries.iter().map(|(_, id)| *id)),
        }
    }
}
