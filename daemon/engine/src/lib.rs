//! Runs requests on a back end, under the cache policy.

mod draft;
mod handle;
mod request;
mod sampler;
mod scheduler;

pub use handle::{Config, Engine, Snapshot};
pub use request::{Admission, Failure, Finish, Flow, Listener, Rejection, Request, Sampling, Score};
