//! Weights and adapters as candle's tensors in bf16.

use candle_core::{DType, Tensor};
use kvlodge_checkpoint::{StoredTensor, band_rows};
use kvlodge_kernels::round_to_int4;

use super::{DEVICE, TILE_ROWS};
use crate::decoder::Decoder;
use crate::error::{Error, Result};
use crate::lora::{Target, Update};
use crate::weights::{Loader, StoredExperts, StoredLinear};

/// One module's matrix, widened one band of outputs at a time while it is used.
pub(super) struct Matrix {
    bands: Vec<Tensor>,
    bias: Option<Tensor>,
}

impl Matrix {
    fn load(loader: &TensorLoader, weight: &StoredTensor, bias: Option<&StoredTensor>) -> Result<Self> {
        let mut bands = Vec::new();
        weight.float_bands(|_, values| {
            bands.push(loader.band(weight, values, weight.columns())?);
            Ok::<_, Error>(())
        })?;
        let bias = bias.map(StoredTensor::floats).transpose()?;
        Ok(Self { bands, bias: bias.map(|bias| Tensor::new(bias, DEVICE)).transpose()? })
    }

    /// Of one expert, whose tensor has its values in another order.
    fn load_reordered(loader: &TensorLoader, stored: &StoredLinear) -> Result<Self> {
        let inputs = stored.linear.inputs;
        let mut values = vec![0.0; stored.linear.outputs() * inputs];
        stored.bands(|first, band| {
            values[first * inputs..][..band.len()].copy_from_slice(band);
            Ok(())
        })?;
        let bands = values.chunks(band_rows(inputs) * inputs).map(|band| loader.band(&stored.weights[0], band, inputs));
        let bias = if stored.linear.has_bias { Some(Tensor::new(stored.bias()?, DEVICE)?) } else { None };
        Ok(Self { bands: bands.collect::<Result<_>>()?, bias })
    }

    pub fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let rows = x.dim(0)?;
        let tiles = rows.div_ceil(TILE_ROWS);
        let tiles = x.pad_with_zeros(0, 0, tiles * TILE_ROWS - rows)?.chunk(tiles, 0)?;
        let product = |band: &Tensor| {
            let band = band.to_dtype(DType::F32)?;
            let products = tiles.iter().map(|tile| band.matmul(&tile.t()?)).collect::<Result<Vec<_>, _>>()?;
            Tensor::cat(&products, 1)?.narrow(1, 0, rows)?.t()?.contiguous()
        };
        let y = Tensor::cat(&self.bands.iter().map(product).collect::<Result<Vec<_>, _>>()?, 1)?;
        self.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))?.contiguous()
    }

    pub fn row(&self, index: usize, inputs: usize) -> candle_core::Result<Tensor> {
        self.bands[index / band_rows(inputs)].get(index % band_rows(inputs))?.to_dtype(DType::F32)
    }
}

/// A matrix for each module.
pub(super) struct Linear(pub Vec<Matrix>);

impl Linear {
    pub fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Tensor::cat(&self.0.iter().map(|module| module.apply(x)).collect::<Result<Vec<_>, _>>()?, 1)
    }
}

pub(super) struct Experts {
    pub router: Linear,
    pub gate_up: Vec<Linear>,
    pub down: Vec<Linear>,
}

pub(super) struct TensorLoader {
    /// Whether weights get the values that they have in int4.
    pub is_int4: bool,
}

impl TensorLoader {
    fn band(&self, weight: &StoredTensor, values: &[f32], inputs: usize) -> Result<Tensor> {
        if !self.is_int4 || weight.quantized().is_some() {
            return Ok(narrowed(values, inputs)?);
        }
        let mut rounded = values.to_vec();
        rounded.chunks_mut(inputs).try_for_each(round_to_int4).map_err(|error| weight.error(&error.to_string()))?;
        Ok(narrowed(&rounded, inputs)?)
    }
}

impl Loader for TensorLoader {
    type Matrix = Linear;
    type Gain = Tensor;
    type Experts = Experts;

    fn matrix(&self, stored: &StoredLinear) -> Result<Linear> {
        if stored.is_transposed || stored.is_interleaved {
            return Ok(Linear(vec![Matrix::load_reordered(self, stored)?]));
        }
        let module = |(index, weight)| Matrix::load(self, weight, stored.biases.get(index));
        Ok(Linear(stored.weights.iter().enumerate().map(module).collect::<Result<_>>()?))
    }

    fn gain(&self, values: Vec<f32>) -> Result<Tensor> {
        Ok(Tensor::new(values, DEVICE)?)
    }

    fn experts(&self, stored: &StoredExperts) -> Result<Experts> {
        Ok(Experts {
            router: Self { is_int4: false }.matrix(&stored.router)?,
            gate_up: stored.gate_ups().map(|stored| self.matrix(&stored)).collect::<Result<_>>()?,
            down: stored.downs().map(|stored| self.matrix(&stored)).collect::<Result<_>>()?,
        })
    }
}

/// For each of the decoder's products and each of its modules, `down` and `up`.
pub(crate) struct ReferenceAdapter(pub(super) Vec<Vec<Option<[Matrix; 2]>>>);

impl ReferenceAdapter {
    pub fn size(decoder: &Decoder, targets: impl Iterator<Item = Target>) -> usize {
        let shapes = targets.flat_map(|target| target.shapes(decoder));
        shapes.map(|[rows, columns]| rows * columns).sum::<usize>() * DType::BF16.size_in_bytes()
    }

    pub fn new(decoder: &Decoder, updates: &[Update]) -> Result<Self> {
        let unchanged = decoder.linears.iter().map(|linear| linear.modules.iter().map(|_| None).collect());
        let mut linears: Vec<Vec<_>> = unchanged.collect();
        for Update { target, down, up } in updates {
            let halves = [narrowed(down, down.len() / target.rank)?, narrowed(up, target.rank)?];
            linears[target.linear.0][target.module] = Some(halves.map(|half| Matrix { bands: vec![half], bias: None }));
        }
        Ok(Self(linears))
    }
}

fn narrowed(values: &[f32], columns: usize) -> candle_core::Result<Tensor> {
    Tensor::from_slice(values, (values.len() / columns, columns), DEVICE)?.to_dtype(DType::BF16)
}
