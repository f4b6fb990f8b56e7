//! kvlodge's scheduler, sampling and step loop.
