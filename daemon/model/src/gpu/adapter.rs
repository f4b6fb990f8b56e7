//! Adapters in GPU memory, within what was set aside for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Tensor;
use kvlodge_cuda::Gpu;

use super::resident::matrix;
use crate::architecture::Architecture;
use crate::error::{Error, Result};
use crate::peft::{Target, Update};
use crate::stage::Stage;

/// cuBLAS uses tensor cores best on sizes that are multiples of this.
const RANK_STEP: usize = 8;

pub(crate) struct AdapterRoom {
    gpu: Gpu,
    bytes: u64,
    used: AtomicU64,
}

impl AdapterRoom {
    pub fn new(gpu: &Gpu, bytes: u64) -> Arc<Self> {
        Arc::new(Self { gpu: gpu.clone(), bytes, used: AtomicU64::new(0) })
    }
}

pub(crate) struct GpuAdapter {
    /// For each layer and [`Stage`], `down` and `up`. The ranks of a stage's projections lie side by side.
    pub(super) updates: Vec<[Option<[Tensor; 2]>; 4]>,
    room: Arc<AdapterRoom>,
    bytes: u64,
}

impl GpuAdapter {
    pub fn size(architecture: &Architecture, targets: &[Target]) -> usize {
        let stages = Stage::of_layers(architecture.layers());
        let values = |(layer, stage)| ranks(targets, layer, stage) * shape(architecture, stage).iter().sum::<usize>();
        stages.map(values).sum::<usize>() * size_of::<half::bf16>()
    }

    pub fn new(architecture: &Architecture, room: &Arc<AdapterRoom>, updates: &[Update]) -> Result<Self> {
        let targets: Vec<Target> = updates.iter().map(|update| update.target).collect();
        let bytes = Self::size(architecture, &targets) as u64;
        let take = |used: u64| Some(used + bytes).filter(|used| *used <= room.bytes);
        room.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).map_err(|used| {
            let all = room.bytes;
            Error::Options(format!("it takes {bytes} bytes, and others use {used} of spec.adapterMemory's {all}"))
        })?;
        let mut adapter = Self { updates: vec![Default::default(); architecture.layers()], room: room.clone(), bytes };
        for (layer, stage) in Stage::of_layers(architecture.layers()) {
            let (ranks, [outputs, inputs]) = (ranks(&targets, layer, stage), shape(architecture, stage));
            if ranks == 0 {
                continue;
            }
            let (mut down, mut up, mut above) = (Vec::new(), vec![0.0; outputs * ranks], 0);
            for &projection in stage.projections() {
                let is_wanted =
                    |update: &&Update| (update.target.layer, update.target.projection) == (layer, projection);
                if let Some(update) = updates.iter().find(is_wanted) {
                    let (first, rank) = (down.len() / inputs, update.target.rank);
                    for (row, values) in up.chunks_mut(ranks).skip(above).zip(update.up.chunks(rank)) {
                        row[first..first + rank].copy_from_slice(values);
                    }
                    down.extend(&update.down);
                }
                above += architecture.shape(projection)[0];
            }
            down.resize(ranks * inputs, 0.0);
            let device = room.gpu.device();
            adapter.updates[layer][stage as usize] =
                Some([matrix(&down, inputs, device)?, matrix(&up, ranks, device)?]);
        }
        Ok(adapter)
    }

    pub(super) fn is_on(&self, gpu: &Gpu) -> bool {
        self.room.gpu.device().same_device(gpu.device())
    }
}

impl Drop for GpuAdapter {
    fn drop(&mut self) {
        // Any thread can be the last to hold an adapter, and its tensors are freed next.
        self.room.gpu.use_on_this_thread();
        self.room.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

fn ranks(targets: &[Target], layer: usize, stage: Stage) -> usize {
    stage.ranks(layer, targets).next_multiple_of(RANK_STEP)
}

/// Outputs and inputs.
fn shape(architecture: &Architecture, stage: Stage) -> [usize; 2] {
    let shapes = stage.projections().iter().map(|&projection| architecture.shape(projection));
    shapes.fold([0, 0], |[above, _], [outputs, inputs]| [above + outputs, inputs])
}
