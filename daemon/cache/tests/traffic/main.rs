//! What the cache learns from traffic: cache pressure and the reuse curve.

mod curve;
mod pressure;
mod states;
