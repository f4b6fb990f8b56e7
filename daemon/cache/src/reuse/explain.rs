//! Why a match stopped where it did.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::ReuseTracker;
use super::fingerprint::{Fingerprints, PHRASE};
use super::history::History;
use crate::{Chain, Departure, MissReason};

/// Phrases are stored at every fourth position and looked up at every one, so text is found however far it moved.
const PHRASE_STRIDE: usize = 4;
/// In tokens, and well over what a template writes between two turns. In a short prompt, half of the rest will do.
const LONG_RUN: usize = 24;
const SHORTEST_RUN: usize = 16;

/// Notes what [`ReuseTracker::explain`] needs of one block.
pub(super) fn add_hints(history: &mut History, chain: &Chain, prints: &Fingerprints, span: Range<usize>) {
    let owner = chain.provenance.owner;
    let ends = span.start + 1..=span.end;
    for end in ends.clone().filter(|end| *end >= PHRASE && end % PHRASE_STRIDE == 0) {
        history.add_hint(owner, prints.phrase(end));
    }
    if let Some((from, _)) = chain.content.adapter {
        for end in [span.end, chain.prompt_len].into_iter().filter(|end| ends.contains(end) && from < *end) {
            history.add_hint(owner, prints.prefix_without_adapter(end));
        }
    }
    for (image, _) in chain.content.images.iter().filter(|(image, _)| span.contains(&image.start)) {
        history.add_hint(owner, prints.lead_in(image.start));
    }
}

impl ReuseTracker {
    pub fn explain(&self, chain: &Chain, cached: usize) -> MissReason {
        let Some(tenant) = self.tenants.get(&chain.account) else { return MissReason::New };
        let history = &tenant.history;
        let len = chain.prompt_len;
        let size = self.config.block_size;
        let prints = Fingerprints::new(chain, len);
        // History has an entry wherever a block, a prompt or an answer ended, so the first missed block decides.
        let ends = || cached + 1..=len.min((cached / size + 1) * size);

        if let Some(entry) = ends().find_map(|end| history.get(prints.prefix(end))) {
            return match entry.departure {
                Some(Departure::Expired) => MissReason::Expired,
                Some(Departure::Limit) => MissReason::Limit,
                Some(Departure::Evicted) | None => MissReason::Evicted,
                Some(Departure::Forgotten) => MissReason::New,
            };
        }
        let mut plain = ends().map(|end| prints.prefix_without_adapter(end));
        if plain.any(|prefix| history.get(prefix).is_some() || history.has_hint(prefix)) {
            return MissReason::Adapter;
        }
        let mut starts = chain.content.images.iter().map(|(image, _)| image.start);
        if starts.any(|start| (cached..=cached + 1).contains(&start) && history.has_hint(prints.lead_in(start))) {
            return MissReason::Media;
        }
        if has_moved_text(history, &prints, cached..len) { MissReason::PrefixChanged } else { MissReason::New }
    }
}

/// Whether the `missed` tokens have a long run that was seen before, and not in this prompt's own beginning. A
/// conversation that repeats itself has lost nothing.
fn has_moved_text(history: &History, prints: &Fingerprints, missed: Range<usize>) -> bool {
    let long = (missed.len() / 2).clamp(SHORTEST_RUN, LONG_RUN);
    let phrases = (missed.start + PHRASE..=missed.end).map(|end| (end, prints.phrase(end)));
    let mut seen: Vec<_> = phrases.filter(|(_, phrase)| history.has_hint(*phrase)).collect();
    if longest_run(&seen) < long {
        return false;
    }
    let own: FxHashSet<u64> = (PHRASE..=missed.start).map(|end| prints.phrase(end)).collect();
    seen.retain(|(_, phrase)| !own.contains(phrase));
    longest_run(&seen) >= long
}

/// The most tokens that phrases cover without a gap, given where each ends.
fn longest_run(phrases: &[(usize, u64)]) -> usize {
    let runs = phrases.chunk_by(|(end, _), (next, _)| next - end <= PHRASE);
    runs.map(|run| PHRASE + run[run.len() - 1].0 - run[0].0).max().unwrap_or(0)
}
