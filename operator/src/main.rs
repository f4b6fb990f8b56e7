//! The Kubernetes operator of kvlodge.

fn main() {}
