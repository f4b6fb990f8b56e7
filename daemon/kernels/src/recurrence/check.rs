//! The recurrent layers' part of the proof at start.

use super::{Convolution, Recurrence, RecurrentRows, Scan, StateHeads, StatePlan, StateUpdate};
use crate::cpu::{Cpu, Error};
use crate::kv::{Blocks, KvDtype, KvPool};
use crate::rows::{Norm, Rows};

const ROWS: usize = 5;
const TAPS: usize = 2;
const HEADS: StateHeads = StateHeads { keys: 1, values: 1, key_size: 16, value_size: 32 };

/// Takes made-up rows through each kind of layer.
pub(crate) fn recurrent_answer(cpu: &mut Cpu) -> Result<Vec<f32>, Error> {
    let (channels, width) = (HEADS.channels(), 3 * HEADS.channels());
    let made_up: Vec<f32> = (0..ROWS * width).map(|at| (at.pow(2) as f32).sin()).collect();
    let convolution = Convolution { taps: TAPS, weights: &made_up[..TAPS * channels], bias: &made_up[..channels] };
    let norm = Norm { gain: &made_up[..HEADS.value_size], epsilon: 1e-6 };
    let scan = |update| Some(Scan { heads: HEADS, update, log_rates: &[-1.0], step_bias: &[0.5], norm });

    let bytes = (convolution.history() + HEADS.key_size * HEADS.value_size) * size_of::<f32>();
    let mut pool = KvPool::by_block(cpu, &[], KvDtype::Bf16, Blocks { count: 1, slots: 1, bytes })?;
    let mut plan = StatePlan::new(ROWS, 1);
    plan.add(true, [(ROWS, &[0][..])].into_iter());
    let (mut input, mut answer) = (Rows::new(ROWS, width)?, Vec::new());
    for scan in [None, scan(StateUpdate::Delta), scan(StateUpdate::Mamba { skip: &[0.5] })] {
        for (row, values) in made_up.chunks(width).enumerate() {
            input.row_mut(row).copy_from_slice(values);
        }
        let mut rows = RecurrentRows::new(ROWS, channels, scan.map(|scan| scan.heads))?;
        cpu.recur(&plan, Recurrence { convolution, scan, state_start: 0 }, &mut input, &mut pool, &mut rows);
        answer.extend((0..ROWS).flat_map(|row| rows.results.row(row)));
    }
    Ok(answer)
}
