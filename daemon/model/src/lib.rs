//! kvlodge's decoder, its weights and its adapters.
