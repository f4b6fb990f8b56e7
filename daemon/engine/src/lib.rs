//! Runs requests on a back end, under the cache policy.

mod handle;
mod request;

pub use handle::{Config, Engine, Snapshot};
pub use request::{Admission, Failure, Finish, Flow, Listener, Rejection, Request, Sampling, Score};
