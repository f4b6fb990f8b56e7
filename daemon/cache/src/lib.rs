//! The prefix cache: which block holds what, who pays for it, and which goes next. No tensors, I/O, threads or clock.

mod cache;
mod chain;
mod edit;
mod lease;
mod ledger;
mod policy;
mod pool;
mod replay;
mod report;
mod reuse;
mod routing;
mod siblings;
mod travel;
mod tree;

pub use cache::{Bound, Cache, CacheConfig, Holding, LargestRequest, Refusal};
pub use chain::{Chain, Content};
pub use lease::{BlockCopy, Lease, Match, Shortage};
pub use ledger::AccountId;
pub use policy::{Policy, PolicyError, SharedPrefix, Tenant, Terms};
pub use replay::{Fleet, Order, Replayed, Routing, TracedPrompt, replay};
pub use report::{CacheReport, CurvePoint, Departure, MissReason, TenantReport};
pub use reuse::Eviction;
pub use routing::{Candidate, Directory, Load, News, Outlook, Share, choose};
pub use travel::{Bequest, Name, Traveller};
