//! The eviction order and routing, on seeded traces.

mod eviction;
mod routing;
mod traces;
