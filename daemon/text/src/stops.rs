//! Stop strings. Text is held back only while it may be the beginning of one.

use std::ops::Range;
use std::sync::Arc;

use crate::Error;

/// A byte of output costs at most the longest string's length times the logarithm of their number.
const MAX_STOPS: usize = 10_000;
const MAX_STOP_BYTES: usize = 1024;

/// Sorted, so that those with the same beginning are neighbours.
#[derive(Clone, Debug, Default)]
pub struct Stops(Arc<[String]>);

impl Stops {
    /// Empty strings are ignored.
    pub fn new(mut strings: Vec<String>) -> Result<Self, Error> {
        if strings.len() > MAX_STOPS {
            return Err(Error::invalid(format!(
                "there are {} stop strings, over the limit of {MAX_STOPS}",
                strings.len()
            )));
        }
        if strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
            return Err(Error::invalid(format!("a stop string is over the limit of {MAX_STOP_BYTES} bytes")));
        }
        strings.retain(|string| !string.is_empty());
        strings.sort_unstable();
        Ok(Self(strings.into()))
    }

    /// Those that are one of `texts`.
    pub(crate) fn among<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Self {
        let mut strings: Vec<_> = texts.map(str::to_owned).filter(|text| self.0.binary_search(text).is_ok()).collect();
        strings.sort_unstable();
        Self(strings.into())
    }
}

/// The stop strings that begin with the last `matched` bytes of the text.
struct Candidates {
    matched: usize,
    strings: Range<usize>,
}

pub struct StopFinder {
    stops: Stops,
    held: String,
    /// Longest match first.
    candidates: Vec<Candidates>,
    found: Option<usize>,
    /// While it is set, a stop string that is complete is ordinary text.
    pub is_passing: bool,
}

impl StopFinder {
    pub fn new(stops: &Stops) -> Self {
        Self { stops: stops.clone(), held: String::new(), candidates: Vec::new(), found: None, is_passing: false }
    }

    /// Gives the text that is now known to come before any stop string. The one that ends first wins, then the longest.
    pub fn push(&mut self, text: &str) -> String {
        let stops = &self.stops.0;
        let start = self.held.len();
        self.held.push_str(text);
        for (byte, end) in text.bytes().zip(start + 1..) {
            self.candidates.push(Candidates { matched: 0, strings: 0..stops.len() });
            self.candidates.retain_mut(|Candidates { matched, strings }| {
                let among = &stops[strings.clone()];
                let below = among.partition_point(|stop| stop.as_bytes()[*matched] < byte);
                let through = among.partition_point(|stop| stop.as_bytes()[*matched] <= byte);
                *strings = strings.start + below..strings.start + through;
                *matched += 1;
                if self.is_passing {
                    strings.start += stops[strings.clone()].partition_point(|stop| stop.len() == *matched);
                }
                strings.start < strings.end
            });
            if let Some(whole) = self.candidates.iter().find(|each| stops[each.strings.start].len() == each.matched) {
                self.found = Some(whole.strings.start);
                self.held.truncate(end - whole.matched);
                self.candidates.clear();
                break;
            }
        }
        let free = self.held.len() - self.candidates.first().map_or(0, |longest| longest.matched);
        self.held.drain(..free).collect()
    }

    /// A control token is a stop string only as a whole.
    pub fn push_control(&mut self, text: &str) {
        self.found = self.stops.0.binary_search_by(|stop| stop.as_str().cmp(text)).ok().filter(|_| !self.is_passing);
    }

    pub fn finish(&mut self) -> String {
        self.candidates.clear();
        std::mem::take(&mut self.held)
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.stops.0[index].as_str())
    }
}
