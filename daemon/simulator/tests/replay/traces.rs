//! Seeded traces of the kinds of traffic that servers see.

use kvlodge_simulator::{Fleet, Order, Routing, TracedPrompt};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const BLOCK_TOKENS: u64 = 512;
const REQUESTS: usize = 3000;

pub fn single(blocks: usize, order: Order) -> Fleet {
    Fleet { replicas: 1, blocks, block_tokens: BLOCK_TOKENS, snapshot_blocks: 0, order, routing: Routing::Forwarding }
}

pub struct Maker {
    rng: StdRng,
    last_id: u64,
}

impl Maker {
    pub fn new(seed: u64) -> Self {
        Self { rng: StdRng::seed_from_u64(seed), last_id: 0 }
    }

    fn fresh(&mut self, most: u64) -> Vec<u64> {
        let first = self.last_id + 1;
        self.last_id += self.rng.random_range(1..=most);
        (first..=self.last_id).collect()
    }

    /// The blocks, and a partial one that never returns.
    fn asking(&mut self, blocks: &[u64]) -> TracedPrompt {
        TracedPrompt {
            tokens: blocks.len() as u64 * BLOCK_TOKENS + 100,
            block_ids: [blocks, &self.fresh(1)].concat(),
            ..TracedPrompt::default()
        }
    }

    fn documents(&mut self, count: usize) -> Vec<Vec<u64>> {
        (0..count).map(|_| self.fresh(20)).collect()
    }

    /// Small numbers are the likeliest, as in Zipf's law.
    fn popular(&mut self, count: usize) -> usize {
        ((count as f64 + 1.0).powf(self.rng.random()) as usize - 1).min(count - 1)
    }

    /// Each turn is followed by another with chance `goes_on`, on average `gap` requests later.
    pub fn conversations(&mut self, goes_on: f64, gap: f64) -> Vec<TracedPrompt> {
        let mut turns = Vec::new();
        let mut start = 0.0;
        while turns.len() < REQUESTS {
            let (mut at, mut blocks) = (start, self.fresh(12));
            loop {
                turns.push((at, self.asking(&blocks)));
                start += 1.0;
                if blocks.len() > 60 || !self.rng.random_bool(goes_on) {
                    break;
                }
                at -= gap * self.rng.random::<f64>().ln();
                blocks.extend(self.fresh(3));
            }
        }
        turns.sort_by(|a, b| a.0.total_cmp(&b.0));
        turns.into_iter().map(|(_, prompt)| prompt).collect()
    }

    /// Questions about documents, which are all replaced `eras` times.
    pub fn library(&mut self, documents: usize, eras: usize) -> Vec<TracedPrompt> {
        let mut trace = Vec::new();
        for _ in 0..eras {
            let shelf = self.documents(documents);
            for _ in 0..REQUESTS / eras {
                let document = &shelf[self.popular(documents)];
                trace.push(self.asking(document));
            }
        }
        trace
    }

    /// The more recently a document was used, the likelier it is to be used again: LRU's best case.
    pub fn recency(&mut self) -> Vec<TracedPrompt> {
        let mut stack = self.documents(1000);
        let next = |_| {
            let depth = self.popular(stack.len());
            stack[..=depth].rotate_right(1);
            self.asking(&stack[0])
        };
        (0..REQUESTS).map(next).collect()
    }

    /// The same documents in turn, again and again: LRU's worst case.
    pub fn rounds(&mut self, documents: usize) -> Vec<TracedPrompt> {
        self.documents(documents).iter().cycle().take(REQUESTS).map(|document| self.asking(document)).collect()
    }

    /// Each document is used exactly twice, so having been reused says that it is of no more use.
    pub fn pairs(&mut self, gap: usize) -> Vec<TracedPrompt> {
        let shelf = self.documents(REQUESTS / 2);
        let mut uses: Vec<_> =
            (0..shelf.len()).flat_map(|n| [(n, n), (n + self.rng.random_range(0..gap), n)]).collect();
        uses.sort_unstable();
        uses.into_iter().map(|(_, document)| self.asking(&shelf[document])).collect()
    }
}
