//! What the cache learns from traffic: the eviction order, and cache pressure.

mod eviction;
mod pressure;
mod traces;
