//! The stand-in model's recurrent state and windowed KV. Each block of them holds a hash of the context that it is for,
//! so a run that resumes from anything else fails.

use kvlodge_backend::{BlockId, Run};

use super::model::{Model, Slot, hash};

/// What the `part`-th block of a state or of windowed KV holds for this slot.
fn derived(slot: &Slot, part: usize) -> Slot {
    Slot { context: hash((slot.context, part)), ..*slot }
}

impl Model {
    fn windowed<'a>(&self, run: &'a Run, position: usize) -> &'a [BlockId] {
        let Some(window) = self.states.window else { return &[] };
        let index = position / self.blocks[0].len() - run.states.first_windowed;
        &run.states.windowed[index * window.blocks..][..window.blocks]
    }

    /// `slots` are those before the run.
    pub fn check_resume(&self, run: &Run, slots: &[Slot]) {
        let size = self.blocks[0].len();
        assert_eq!(run.states.state.len(), self.states.state_blocks);
        if let Some(last) = slots.last() {
            for (part, block) in run.states.state.iter().enumerate() {
                assert_eq!(self.blocks[*block as usize], vec![derived(last, part); size], "a wrong state is resumed");
            }
        }
        let window_tokens = self.states.window.map_or(0, |window| window.tokens);
        for (position, slot) in slots.iter().enumerate().skip((run.start + 1).saturating_sub(window_tokens)) {
            for (part, block) in self.windowed(run, position).iter().enumerate() {
                assert_eq!(
                    self.blocks[*block as usize][position % size],
                    derived(slot, part),
                    "a wrong window is read"
                );
            }
        }
    }

    pub fn check_states_are_private(&self, runs: &[Run]) {
        let mut used = vec![0; self.blocks.len()];
        let mut written = Vec::new();
        for run in runs {
            let snapshots = run.states.snapshots.iter().flat_map(|snapshot| &snapshot.blocks);
            let private: Vec<BlockId> = run.states.state.iter().chain(snapshots).copied().collect();
            for block in run.blocks.iter().chain(&run.states.windowed).chain(&private) {
                used[*block as usize] += 1;
            }
            written.extend(private);
            written.extend((run.start..run.start + run.tokens.len()).flat_map(|position| self.windowed(run, position)));
        }
        assert!(written.iter().all(|block| used[*block as usize] == 1), "a written state or window is shared");
    }

    /// Takes in the slot at `position`.
    pub fn advance_states(&mut self, run: &Run, position: usize, slot: &Slot) {
        let size = self.blocks[0].len();
        let snapshots = run.states.snapshots.iter().filter(|snapshot| snapshot.position == position + 1);
        for blocks in snapshots.map(|snapshot| &snapshot.blocks).chain([&run.states.state]) {
            for (part, block) in blocks.iter().enumerate() {
                self.blocks[*block as usize].fill(derived(slot, part));
            }
        }
        for (part, block) in self.windowed(run, position).iter().enumerate() {
            // As a real back end does, it clears a block with its first slot.
            self.blocks[*block as usize][position % size..].fill(Slot::default());
            self.blocks[*block as usize][position % size] = derived(slot, part);
        }
    }
}
