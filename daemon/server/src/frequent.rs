//! The most frequent item of a stream, in bounded memory: the Space-Saving algorithm.

use std::fmt::Display;

use serde::{Serialize, Serializer};

/// An item that makes up more than one in this many is always among them.
const COUNTERS: usize = 32;

/// It is written as the text of that item, or `null`.
#[derive(Clone)]
pub struct MostFrequent<T>(Vec<(T, u64)>);

impl<T> Default for MostFrequent<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: PartialEq> MostFrequent<T> {
    pub fn count(&mut self, item: T) {
        if let Some((_, count)) = self.0.iter_mut().find(|(known, _)| *known == item) {
            *count += 1;
        } else if self.0.len() < COUNTERS {
            self.0.push((item, 1));
        } else if let Some(rarest) = self.0.iter_mut().min_by_key(|(_, count)| *count) {
            *rarest = (item, rarest.1 + 1);
        }
    }
}

impl<T: Display> Serialize for MostFrequent<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.iter().max_by_key(|(_, count)| *count).map(|(item, _)| item.to_string()).serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_that_comes_late_is_found_among_many_rare_ones() {
        let mut items = MostFrequent::default();
        for rare in 0..1000 {
            items.count(rare);
            if rare > 500 && rare % 4 == 0 {
                items.count(-1);
            }
        }
        assert_eq!((serde_json::json!(items), items.0.len()), ("-1".into(), COUNTERS));
    }
}
