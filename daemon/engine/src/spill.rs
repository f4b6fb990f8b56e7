//! Reading the blocks that go to the disk. It never waits: what the disk has no room for is lost, and counted.

use kvlodge_backend::{BackendError, BlockId};
use kvlodge_cache::Export;

use crate::Tier;

/// Blocks that are read at once.
pub(crate) const SPILLED_TOGETHER: usize = 32;

/// `exports` are in the order of their eviction, and are all taken.
pub(crate) fn spill(
    tier: &dyn Tier,
    exports: &mut Vec<Export>,
    read: impl Fn(&[BlockId]) -> Result<Vec<Vec<u8>>, BackendError>,
) -> Result<(), BackendError> {
    // A write ahead can have failed, or made way for another block.
    exports.retain(|export| !(export.was_written_ahead && tier.has(&export.meta.name)));
    // These would only make way for the rest.
    let excess = exports.len().saturating_sub(tier.queue_limit());
    tier.count_skipped(excess);
    let mut exports = exports.drain(..).skip(excess).map(|export| (export.block, export.meta)).peekable();
    while exports.peek().is_some() {
        let (blocks, metas): (Vec<_>, Vec<_>) = exports.by_ref().take(SPILLED_TOGETHER).unzip();
        for (meta, slots) in metas.into_iter().zip(read(&blocks)?) {
            tier.store(meta, slots);
        }
    }
    Ok(())
}
