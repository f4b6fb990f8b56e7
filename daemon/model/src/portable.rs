//! The decoder in plain candle operations: the reference, and the back end of processors without tuned kernels.
//!
//! A matrix library picks its order of summation by the operands' shapes. So that a row's bits do not depend on its
//! batch, every product here has a shape that the model and the row's position alone decide.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use kvlodge_backend::{Backend, BackendError, BlockId, LogitSink, Run, Shape};

use crate::architecture::{Architecture, Projection};
use crate::peft::{Target, Update};
use crate::step::{self, Input, Row};
use crate::tensors::band_rows;
use crate::weights::{Gains, Stored, Weights};

const DEVICE: &Device = &Device::Cpu;
/// Rows are multiplied this many at a time, padded if need be.
const TILE_ROWS: usize = 16;

/// A matrix in bf16, widened one band of outputs at a time while it is used.
#[derive(Clone)]
struct Linear {
    bands: Vec<Tensor>,
    bias: Option<Tensor>,
}

impl Linear {
    fn load(weights: Weights, stored: &Stored, bias: Option<Vec<f32>>) -> crate::error::Result<Self> {
        let mut bands = Vec::new();
        weights.source.bands(&stored.name, stored.shape, &mut |_, values| {
            bands.push(matrix(values, stored.shape[1])?);
            Ok(())
        })?;
        Ok(Self { bands, bias: bias.map(|bias| Tensor::new(bias, DEVICE)).transpose()? })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let rows = x.dim(0)?;
        let tiles = rows.div_ceil(TILE_ROWS);
        let tiles = x.pad_with_zeros(0, 0, tiles * TILE_ROWS - rows)?.chunk(tiles, 0)?;
        let product = |band: &Tensor| {
            let band = band.to_dtype(DType::F32)?;
            let products = tiles.iter().map(|tile| band.matmul(&tile.t()?)).collect::<Result<Vec<_>>>()?;
            Tensor::cat(&products, 1)?.narrow(1, 0, rows)?.t()?.contiguous()
        };
        let y = Tensor::cat(&self.bands.iter().map(product).collect::<Result<Vec<_>>>()?, 1)?;
        self.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
    }

    fn row(&self, index: usize, inputs: usize) -> Result<Tensor> {
        self.bands[index / band_rows(inputs)].get(index % band_rows(inputs))?.to_dtype(DType::F32)
    }
}

fn matrix(values: &[f32], columns: usize) -> Result<Tensor> {
    Tensor::from_slice(values, (values.len() / columns, columns), DEVICE)?.to_dtype(DType::BF16)
}

/// For each layer and projection, the two matrices of its update.
pub(crate) struct PortableAdapter(Vec<[Option<[Linear; 2]>; 7]>);

impl PortableAdapter {
    pub fn size(architecture: &Architecture, targets: &[Target]) -> usize {
        let values = |target: &Target| target.rank * architecture.shape(target.projection).iter().sum::<usize>();
        targets.iter().map(values).sum::<usize>() * DType::BF16.size_in_bytes()
    }

    pub fn new(architecture: &Architecture, updates: &[Update]) -> Result<Self> {
        let mut layers = vec![[const { None }; 7]; architecture.layers()];
        for Update { target, down, up } in updates {
            let halves = [matrix(down, down.len() / target.rank)?, matrix(up, target.rank)?];
            layers[target.layer][target.projection as usize] =
                Some(halves.map(|half| Linear { bands: vec![half], bias: None }));
        }
        Ok(Self(layers))
    }
}

struct Layer {
    gains: Gains,
    projections: Vec<Linear>,
    /// For each slot of the pool, the key heads and then the value heads.
    kv: Tensor,
}

pub(crate) struct Portable {
    architecture: Architecture,
    shape: Shape,
    embedding: Linear,
    layers: Vec<Layer>,
    final_gain: Vec<f32>,
    head: Linear,
}

/// The rows that go through the layers together.
struct Pass<'a> {
    runs: &'a [Run],
    rows: &'a [Row],
    /// A head's length for each row.
    angles: Tensor,
}

impl Portable {
    pub fn load(weights: Weights, shape: Shape) -> crate::error::Result<Self> {
        let architecture = weights.architecture;
        let kv_shape = (shape.blocks * shape.block_size, 2 * architecture.kv_heads, architecture.head_size);
        let layer = |index| {
            let linear = |&which| Linear::load(weights, &weights.projection(index, which), weights.bias(index, which)?);
            let projections = Projection::ALL.iter().map(linear).collect::<crate::error::Result<_>>()?;
            Ok(Layer { gains: weights.gains(index)?, projections, kv: Tensor::zeros(kv_shape, DType::BF16, DEVICE)? })
        };
        let embedding = Linear::load(weights, &weights.embedding(), None)?;
        Ok(Self {
            architecture: architecture.clone(),
            shape,
            head: weights.head().map_or(Ok(embedding.clone()), |head| Linear::load(weights, &head, None))?,
            embedding,
            layers: (0..architecture.layers()).map(layer).collect::<crate::error::Result<_>>()?,
            final_gain: weights.final_gain()?,
        })
    }

    fn pass(&self, runs: &[Run], rows: &[Row], sink: &mut LogitSink) -> Result<()> {
        let Architecture { hidden, head_size, .. } = self.architecture;
        let mut angles = vec![0.0; rows.len() * head_size];
        for (row, angles) in rows.iter().zip(angles.chunks_mut(head_size)) {
            self.architecture.rotary.angles(row.position, angles);
        }
        let pass = Pass { runs, rows, angles: Tensor::from_vec(angles, (rows.len(), 1, head_size), DEVICE)? };
        let input = |row: &Row| match row.input(runs, hidden) {
            Input::Token(token) => self.embedding.row(token, hidden),
            Input::Embedded(values) => Tensor::new(values, DEVICE),
        };
        let mut x = Tensor::stack(&rows.iter().map(input).collect::<Result<Vec<_>>>()?, 0)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let attended = self.attend(&pass, index, &self.normalize(&x, &layer.gains.attention)?)?;
            x = (x + self.project(&pass, index, Projection::Output, &attended)?)?;
            let normal = self.normalize(&x, &layer.gains.feed_forward)?;
            let gate = self.project(&pass, index, Projection::Gate, &normal)?.silu()?;
            let gated = (gate * self.project(&pass, index, Projection::Up, &normal)?)?;
            x = (x + self.project(&pass, index, Projection::Down, &gated)?)?;
        }
        let wanted: Vec<u32> = (0..rows.len() as u32).filter(|&row| rows[row as usize].wants_logits(runs)).collect();
        for wanted in wanted.chunks(TILE_ROWS) {
            let normal = self.normalize(&x.index_select(&Tensor::new(wanted, DEVICE)?, 0)?, &self.final_gain)?;
            for (&row, logits) in wanted.iter().zip(self.head.apply(&normal)?.to_vec2()?) {
                sink(rows[row as usize].run, rows[row as usize].position, &logits);
            }
        }
        Ok(())
    }

    fn normalize(&self, x: &Tensor, gain: &[f32]) -> Result<Tensor> {
        rms_norm(&x.contiguous()?, &Tensor::new(gain, DEVICE)?, self.architecture.epsilon)
    }

    fn project(&self, pass: &Pass, layer: usize, projection: Projection, x: &Tensor) -> Result<Tensor> {
        let y = self.layers[layer].projections[projection as usize].apply(x)?.contiguous()?;
        for (rows, adapter) in step::adapted::<PortableAdapter>(pass.rows, pass.runs) {
            if let Some([down, up]) = &adapter.0[layer][projection as usize] {
                let update = up.apply(&down.apply(&x.narrow(0, rows.start, rows.len())?)?)?;
                y.slice_set(&(y.narrow(0, rows.start, rows.len())? + update)?, 0, rows.start)?;
            }
        }
        Ok(y)
    }

    fn rotate(&self, pass: &Pass, heads: Tensor, gain: Option<&Vec<f32>>) -> Result<Tensor> {
        let heads = gain.map_or(Ok(heads.clone()), |gain| self.normalize(&heads, gain))?;
        let (halves, angles) = (heads.chunk(2, 2)?, pass.angles.chunk(2, 2)?);
        let times = |half: usize, angle: usize| halves[half].broadcast_mul(&angles[angle]);
        Tensor::cat(&[(times(0, 0)? - times(1, 1)?)?, (times(1, 0)? + times(0, 1)?)?], 2)
    }

    fn attend(&self, pass: &Pass, index: usize, x: &Tensor) -> Result<Tensor> {
        let Architecture { kv_heads, head_size, .. } = self.architecture;
        let layer = &self.layers[index];
        let heads = |which| self.project(pass, index, which, x)?.reshape((pass.rows.len(), (), head_size));
        let gain = |which: usize| layer.gains.heads.as_ref().map(|gains| &gains[which]);
        let queries = (self.rotate(pass, heads(Projection::Query)?, gain(0))? / (head_size as f64).sqrt())?;
        let keys = self.rotate(pass, heads(Projection::Key)?, gain(1))?;
        let written = Tensor::cat(&[keys, heads(Projection::Value)?], 1)?.to_dtype(DType::BF16)?.contiguous()?;
        for (index, row) in pass.rows.iter().enumerate() {
            layer.kv.slice_set(&written.narrow(0, index, 1)?, 0, self.slot(&pass.runs[row.run], row.position))?;
        }
        let mut attended = Vec::new();
        for rows in pass.rows.chunk_by(|a, b| a.run == b.run) {
            let (run, last) = (&pass.runs[rows[0].run], rows[rows.len() - 1].position);
            let slots = Tensor::from_iter((0..=last).map(|position| self.slot(run, position) as i64), DEVICE)?;
            let kv = layer.kv.index_select(&slots, 0)?.transpose(0, 1)?.contiguous()?.to_dtype(DType::F32)?;
            for row in rows {
                let seen = self.architecture.windows[index].min(row.position + 1);
                let kv = kv.narrow(1, row.position + 1 - seen, seen)?.chunk(2, 0)?;
                let query = queries.get(attended.len())?.reshape((kv_heads, (), head_size))?;
                let weights = softmax_last_dim(&query.matmul(&kv[0].t()?)?)?;
                attended.push(weights.matmul(&kv[1])?.flatten_all()?);
            }
        }
        Tensor::stack(&attended, 0)
    }

    fn slot(&self, run: &Run, position: usize) -> usize {
        let size = self.shape.block_size;
        run.blocks[position / size] as usize * size + position % size
    }
}

fn failed(error: candle_core::Error) -> BackendError {
    BackendError(error.to_string())
}

impl Backend for Portable {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn copy(&mut self, from: BlockId, to: BlockId, slots: usize) -> std::result::Result<(), BackendError> {
        let [from, to] = step::copy_starts(from, to, slots, self.shape)?;
        let copy = |layer: &Layer| layer.kv.slice_set(&layer.kv.narrow(0, from, slots)?.force_contiguous()?, 0, to);
        self.layers.iter().try_for_each(copy).map_err(failed)
    }

    fn export(&self, block: BlockId) -> std::result::Result<Vec<u8>, BackendError> {
        let slots = step::slots(block, self.shape)?;
        let read = |layer: &Layer| layer.kv.narrow(0, slots.start, slots.len())?.flatten_all()?.to_vec1::<half::bf16>();
        let layers = self.layers.iter().map(read).collect::<Result<Vec<_>>>().map_err(failed)?;
        Ok(bytemuck::cast_slice(&layers.concat()).to_vec())
    }

    fn import(&mut self, block: BlockId, bytes: &[u8]) -> std::result::Result<(), BackendError> {
        step::check_import(bytes, self.shape, &self.architecture)?;
        let slots = step::slots(block, self.shape)?;
        let shape = [slots.len(), 2 * self.architecture.kv_heads, self.architecture.head_size];
        let write = |(layer, bytes): (&Layer, &[u8])| {
            layer.kv.slice_set(&Tensor::from_raw_buffer(bytes, DType::BF16, &shape, DEVICE)?, 0, slots.start)
        };
        self.layers.iter().zip(bytes.chunks(bytes.len() / self.layers.len())).try_for_each(write).map_err(failed)
    }

    fn forward(&mut self, runs: &[Run], logits: &mut LogitSink) -> std::result::Result<(), BackendError> {
        step::check_runs(runs, self.shape, self.architecture.hidden, |_: &PortableAdapter| true)?;
        let outcome = step::passes(runs, step::PASS_ROWS, &mut Vec::new(), |rows| self.pass(runs, rows, logits));
        outcome.map_err(failed)
    }
}
