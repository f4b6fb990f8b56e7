//! What a sequence needs besides the blocks of its tokens. All of it is kept in ordinary blocks of the same pool.

use crate::BlockId;

/// The default is plain attention: a token's block holds all that the model keeps of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct States {
    /// The blocks that hold a sequence's recurrent state, or a snapshot of it. Zero if the model has none.
    pub state_blocks: usize,
    pub window: Option<Window>,
}

/// Layers that attend only to the latest positions. Their KV is kept apart, so that it can go before the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// How many positions a token attends to, its own included.
    pub tokens: usize,
    /// The further blocks that hold these layers' KV for one block of tokens.
    pub blocks: usize,
}

/// Asks a run to save the recurrent state as it is after the first `position` tokens of the sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub position: usize,
    pub blocks: Vec<BlockId>,
}

/// A run's share of [`States`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunStates {
    /// The recurrent state before the run, which the run advances in place. A run from position 0 does not read it.
    pub state: Vec<BlockId>,
    /// In order of position, each after the run's start and not after its end.
    pub snapshots: Vec<Snapshot>,
    /// The index of the first block of tokens that `windowed` covers. No window of the run begins before it.
    pub first_windowed: usize,
    /// [`Window::blocks`] blocks for each block of tokens from there on.
    pub windowed: Vec<BlockId>,
}
