//! Models that cannot resume at just any held token: those with a recurrent state, and those with sliding windows.
//!
//! A snapshot, or the windowed KV of one block of tokens, is an attachment: a leaf of the tree that takes several blocks
//! of the pool. So it is paid for, evicted, expired and forgotten as any leaf is, and before the block that it hangs on.

mod attachment;
mod export;
mod find;
mod import;
mod names;
mod odds;
mod places;
mod points;
mod resume;
mod runs;
mod sizes;
mod worth;

pub use self::attachment::AttachedHolding;
pub(crate) use self::attachment::Attachment;
pub use self::names::PointSearch;
pub(crate) use self::places::Place;
pub(crate) use self::points::Points;
pub(crate) use self::runs::LeasedStates;
pub use self::sizes::Sizes;
