//! A response's id: `resp_`, 64 bits of a hash of the model's name, and 128 random bits, in hex.
//!
//! The name itself would make the ids of a response's items longer than the 64 characters that OpenAI's have.

const RANDOM_BYTES: usize = 16;

pub fn new_id(model: &str) -> String {
    prefix(model) + &hex::encode(rand::random::<[u8; RANDOM_BYTES]>())
}

/// Whether [`new_id`] could have given it.
pub fn is_id_of(model: &str, id: &str) -> bool {
    id.strip_prefix(&prefix(model)).is_some_and(|random| random.len() == 2 * RANDOM_BYTES)
}

fn prefix(model: &str) -> String {
    format!("resp_{}", hex::encode(&blake3::hash(model.as_bytes()).as_bytes()[..8]))
}
