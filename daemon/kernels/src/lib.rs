//! kvlodge's CPU kernels.
