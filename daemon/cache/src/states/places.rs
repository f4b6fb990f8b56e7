//! Where in a sequence later requests are likely to resume.

use std::collections::BTreeMap;

use crate::Chain;

/// Of a prompt with more turns, only the first and the latest get a place.
const MOST_LATER_TURNS: usize = 30;
/// One of these follows the system prompt and the tools, whether or not those are a turn themselves.
const OPENING_TURNS: usize = 2;
/// Less is not worth a snapshot: a first turn may come after a token that begins the text.
const LEAST_TURN_START: usize = 2;
const FIRST_INTERVAL: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// Where a preempted sequence stopped.
    Pause,
    AnswerEnd,
    /// Where another sequence turns off.
    Branch,
    AnswerTurn,
    OpeningTurn,
    /// Before the prompt's last token.
    PromptEnd,
    LaterTurn,
    /// In a prompt with no turns.
    Interval,
}

/// Two turns with different texts still have their header in common, which earns no place of its own.
pub(super) fn follows_turn_start(chain: &Chain, position: usize, block_size: usize) -> bool {
    chain.turn_starts.iter().any(|start| (*start..start + block_size).contains(&position))
}

/// The places within a chain's prompt, by position. The first `held` tokens are another sequence's too.
pub(super) fn places_in(chain: &Chain, held: usize, block_size: usize) -> BTreeMap<usize, Place> {
    let mut places = BTreeMap::new();
    let last = chain.prompt_len.saturating_sub(1);
    let turns = &chain.turn_starts;
    if turns.is_empty() {
        // Each is at least three quarters of the next, which bounds what a shared beginning can lose.
        let intervals = std::iter::successors(Some(FIRST_INTERVAL), |position| Some(position + position / 3));
        places.extend(intervals.take_while(|position| *position < last).map(|position| (position, Place::Interval)));
    }
    places.extend(turns.iter().rev().take(MOST_LATER_TURNS).map(|start| (*start, Place::LaterTurn)));
    places.extend(turns.iter().take(OPENING_TURNS).map(|start| (*start, Place::OpeningTurn)));
    places.retain(|position, _| *position >= LEAST_TURN_START);
    if !follows_turn_start(chain, held, block_size) {
        places.insert(held, Place::Branch);
    }
    places.insert(last, Place::PromptEnd);
    places.extend(turns.last().map(|start| (*start, Place::AnswerTurn)));
    places.remove(&0);
    places
}
