//! What the cache learns from traffic: the eviction order, cache pressure and routing.

mod curve;
mod eviction;
mod pressure;
mod routing;
mod traces;
