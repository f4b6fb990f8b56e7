//! What is known of a block when a request lets go of it. No class is favoured here: what each is worth is learned.

use crate::Answer;

/// Each kind has a curve of its own, which its blocks' features then correct.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// The unfilled block at a chain's end.
    Partial,
    /// Used more often than its conversation has had turns, as a system prompt is.
    Popular,
    FirstTurn,
    #[default]
    LaterTurn,
}

pub(super) const KINDS: usize = 4;

/// Counts are cut to their order of magnitude.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Feature {
    Uses(u8),
    Turn(u8),
    AddedBlocks(u8),
    /// The conversation's recent gaps between turns.
    Gap(u8),
    Ending(Option<crate::Ending>),
    AnswerTokens(u8),
    /// A template may write an answer differently once it is in the next prompt.
    IsAnswer(bool),
    /// How many requests have had this one's key. A conversation keeps it when its prompt is rewritten.
    KeyUses(u8),
    /// Zero unless a later request has turned off before the block. Then it tells how many have at that point: the
    /// first leave a branch behind, while the hundredth is only another user of a system prompt.
    Forks(u8),
}

/// What one request says of all the blocks of its conversation.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// How many times the conversation has been continued.
    pub number: u8,
    pub added_blocks: usize,
    /// In doublings of a tick.
    pub gap: Option<f64>,
    pub answer: Answer,
    pub key_uses: Option<u8>,
}

/// The default is a block that is likely to be wanted, and of which no more is known.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Class {
    pub kind: Kind,
    /// The first is [`Feature::Forks`].
    features: [Option<Feature>; 8],
}

/// The number of binary digits.
fn magnitude(count: usize) -> u8 {
    (usize::BITS - count.leading_zeros()) as u8
}

impl Class {
    pub const PARTIAL: Self = Self { kind: Kind::Partial, features: [None; 8] };

    pub fn of_whole_block(uses: u8, is_answer: bool, turn: &Turn) -> Self {
        let no_fork = Some(Feature::Forks(0));
        if uses > turn.number.saturating_add(1) {
            let uses = Some(Feature::Uses(magnitude(uses.into())));
            return Self { kind: Kind::Popular, features: [no_fork, uses, None, None, None, None, None, None] };
        }
        let features = [
            no_fork,
            Some(Feature::Turn(magnitude(turn.number.into()))),
            Some(Feature::AddedBlocks(magnitude(turn.added_blocks).div_ceil(2))),
            turn.gap.map(|gap| Feature::Gap(gap as u8)),
            Some(Feature::Ending(turn.answer.ending)),
            Some(Feature::AnswerTokens(magnitude(turn.answer.tokens).div_ceil(2))),
            Some(Feature::IsAnswer(is_answer)),
            turn.key_uses.map(|uses| Feature::KeyUses(magnitude(uses.into()))),
        ];
        Self { kind: if turn.number == 0 { Kind::FirstTurn } else { Kind::LaterTurn }, features }
    }

    /// The class once a request has turned off before the block, as one of `forks` that did so at that point.
    pub fn after_fork(mut self, forks: u8) -> Self {
        if let Some(feature) = &mut self.features[0] {
            *feature = Feature::Forks(magnitude(forks.into()).div_ceil(2));
        }
        self
    }

    pub fn features(&self) -> impl Iterator<Item = Feature> {
        self.features.into_iter().flatten()
    }
}
