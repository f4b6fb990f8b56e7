//! The prefix cache: which block holds what, who pays for it, and which goes next. No tensors, I/O, threads or clock.

mod policy;
mod report;

pub use policy::{Policy, PolicyError, SharedPrefix, Tenant, Terms};
pub use report::{CacheReport, CurvePoint, Departure, MissReason, TenantReport};
