//! What the cache learns from traffic: cache pressure and the reuse curve. And what marks change.

mod curve;
mod marks;
mod pressure;
mod states;
