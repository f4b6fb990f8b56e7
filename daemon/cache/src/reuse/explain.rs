//! Why a match stopped where it did.

use std::ops::Range;

use super::ReuseTracker;
use super::fingerprint::{Fingerprints, PHRASE};
use super::history::History;
use crate::{Chain, Departure, MissReason};

/// Phrases are stored at every fourth position and looked up at every one, so text is found however far it moved.
const PHRASE_STRIDE: usize = 4;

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
        let mut seen = 0;
        let mut seen_until = cached;
        for end in (cached + PHRASE..=len).filter(|end| history.has_hint(prints.phrase(*end))) {
            seen += PHRASE.min(end - seen_until);
            seen_until = end;
        }
        if 2 * seen >= len - cached { MissReason::PrefixChanged } else { MissReason::New }
    }
}
