//! kvlodge's prefix cache: keys, the block tree, tenants' budgets and eviction.
