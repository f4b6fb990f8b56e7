//! Edits JSON as a tree, since nearly every edit of its bytes ends at the first syntax error.

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

/// Takes a buffer, the length in use and the most to use, and gives the new length.
type MutateBytes = fn(&mut [u8], usize, usize) -> usize;

pub struct Mutator {
    /// Every field of the seeds, with the names of its parent and itself.
    fields: Vec<(String, String, Value)>,
    extremes: Value,
    mutate_bytes: MutateBytes,
}

impl Mutator {
    pub fn new(seeds: &[Vec<u8>], mutate_bytes: MutateBytes) -> Self {
        let mut fields = Vec::new();
        let mut pending: Vec<(String, Value)> =
            seeds.iter().filter_map(|seed| Some((String::new(), serde_json::from_slice(seed).ok()?))).collect();
        while let Some((parent, value)) = pending.pop() {
            match value {
                Value::Array(items) => pending.extend(items.into_iter().map(|item| (parent.clone(), item))),
                Value::Object(entries) => {
                    fields.extend(entries.iter().map(|(name, value)| (parent.clone(), name.clone(), value.clone())));
                    pending.extend(entries);
                }
                _ => {}
            }
        }
        let extremes =
            json!([null, true, false, "", [], {}, 0, -1, 0.5, 1e300, i32::MAX, u32::MAX, i64::MAX, u64::MAX]);
        Self { fields, extremes, mutate_bytes }
    }

    pub fn mutate(&self, buffer: &mut [u8], len: usize, most: usize, seed: u32) -> usize {
        let mut dice = SmallRng::seed_from_u64(seed.into());
        let tree = dice.random_ratio(7, 8).then(|| serde_json::from_slice::<Value>(&buffer[..len]).ok()).flatten();
        let edited = tree.map(|mut tree| {
            self.edit("", &mut tree, &mut dice);
            tree.to_string()
        });
        match edited.filter(|text| text.len() <= most) {
            Some(text) => {
                buffer[..text.len()].copy_from_slice(text.as_bytes());
                text.len()
            }
            None => (self.mutate_bytes)(buffer, len, most),
        }
    }

    fn edit(&self, name: &str, value: &mut Value, dice: &mut SmallRng) {
        let roll = dice.random_range(0..32);
        let namesakes = self.fields.iter().filter(|(_, field, _)| field == name);
        let children = self.fields.iter().filter(|(parent, ..)| parent == name);
        match value {
            Value::Object(entries) if roll < 5 || (entries.is_empty() && roll < 28) => {
                entries.extend(children.choose(dice).map(|(_, name, value)| (name.clone(), value.clone())));
            }
            Value::Object(entries) if roll < 7 => {
                let gone = entries.keys().choose(dice).cloned();
                entries.retain(|name, _| Some(name) != gone.as_ref());
            }
            Value::Object(entries) if roll < 30 && !entries.is_empty() => {
                let (name, value) = entries.iter_mut().choose(dice).unwrap();
                self.edit(name, value, dice);
            }
            Value::Array(items) if roll < 30 && !items.is_empty() => {
                let (from, to) = (dice.random_range(0..items.len()), dice.random_range(0..items.len()));
                match roll {
                    0..3 => items.insert(to, items[from].clone()),
                    3..5 => _ = items.remove(from),
                    5 => items.swap(from, to),
                    6..8 => {
                        let others = namesakes.filter_map(|(.., value)| value.as_array()).flatten();
                        items.extend(others.choose(dice).cloned());
                    }
                    _ => self.edit(name, &mut items[from], dice),
                }
            }
            Value::String(text) if roll < 16 => {
                let (len, mut bytes) = (text.len(), std::mem::take(text).into_bytes());
                bytes.resize(len + 32, 0);
                let len = (self.mutate_bytes)(&mut bytes, len, len + 32);
                *text = String::from_utf8_lossy(&bytes[..len]).into_owned();
            }
            Value::Number(_) if roll < 16 => *value = dice.random_range(0..24).into(),
            _ => {
                let namesake = namesakes.choose(dice).filter(|_| roll % 2 == 0).map(|(.., value)| value);
                *value = namesake.or_else(|| self.extremes.as_array()?.choose(dice)).unwrap().clone();
            }
        }
    }
}
