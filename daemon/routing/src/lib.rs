//! Which replica will answer a request soonest, from what replicas have told each other. No I/O or clock.

mod choice;
mod directory;
mod load;
#[cfg(test)]
mod tests;

pub use choice::{Candidate, choose};
pub use directory::{Directory, News};
pub use load::{Load, RecentRequests};
