//! kvlodge's Kubernetes resources, and the settings that they resolve to.
