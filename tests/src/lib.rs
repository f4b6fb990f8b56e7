//! Tests of kvlodge on a Kubernetes cluster.
