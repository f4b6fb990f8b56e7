//! kvlodge's image decoding and vision tower.
