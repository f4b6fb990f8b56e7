//! A second tier that keeps every block and checks nothing, so that a wrong name shows as a wrong context.

use std::collections::BTreeMap;
use std::task::Poll;

use futures::StreamExt;
use kvlodge_cache::{BlockMeta, Name, Policy};
use parking_lot::Mutex;

use crate::{Offer, Supplier, Tier, Wanted};

#[derive(Default)]
pub struct Disk {
    blocks: Mutex<BTreeMap<Name, Vec<u8>>>,
    is_reliable: bool,
}

impl Disk {
    pub fn reliable() -> Self {
        Self { is_reliable: true, ..Self::default() }
    }
}

impl Supplier for Disk {
    /// Takes a step or more, and unless it is reliable, some blocks fail to arrive.
    fn offer(&self, wanted: &Wanted) -> Option<Offer> {
        let blocks = self.blocks.lock();
        let held = wanted.names.iter().map_while(|name| Some((name.0[0], blocks.get(name)?.clone())));
        let polls = held.flat_map(|(luck, slots)| {
            let arrival = Poll::Ready((self.is_reliable || luck % 8 > 0).then_some(slots));
            (luck % 3 == 0).then_some(Poll::Pending).into_iter().chain([arrival])
        });
        let polls: Vec<_> = polls.collect();
        let blocks = polls.iter().filter(|poll| poll.is_ready()).count();
        let mut polls = [Poll::Pending].into_iter().chain(polls);
        let supply = futures::stream::poll_fn(move |_| polls.next().unwrap_or(Poll::Ready(None))).boxed();
        (blocks > 0).then_some(Offer { blocks, supply })
    }
}

impl Tier for Disk {
    fn set_policy(&self, _: &Policy) {}

    fn has_room(&self) -> bool {
        true
    }

    fn store(&self, block: BlockMeta, slots: Vec<u8>) {
        let earlier = self.blocks.lock().insert(block.name, slots.clone());
        assert!(earlier.is_none_or(|earlier| earlier == slots), "Spill: one name has two contents");
    }
}
