//! The tower in plain candle operations: the reference, and the path for a GPU or a processor without a kernel set.

use candle_core::{DType, Device, Error, Module, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, Linear, VarBuilder};
use candle_transformers::models::siglip::VisionModel;
use kvlodge_checkpoint::Checkpoint;

use super::{CONNECTOR, Config, ENCODER, Tower};

pub struct ReferenceTower {
    config: Config,
    encoder: VisionModel,
    connector: Linear,
}

impl ReferenceTower {
    pub fn load(config: Config, checkpoint: &dyn Checkpoint, device: &Device) -> Result<Self> {
        let weights = VarBuilder::from_backend(Box::new(Tensors(checkpoint)), DType::F32, device.clone());
        Ok(Self {
            encoder: VisionModel::new(&config.vision_config, false, weights.pp(ENCODER))?,
            connector: Linear::new(weights.get(&config.connector_shape()[..], CONNECTOR)?, None),
            config,
        })
    }
}

impl Tower for ReferenceTower {
    fn embed(&mut self, planes: Vec<f32>) -> super::Result<Vec<f32>> {
        let size = self.config.tile_size();
        let side = self.config.rows_per_side();
        let scale = self.config.scale_factor;
        let patches =
            self.encoder.forward(&Tensor::from_vec(planes, (1, 3, size, size), self.connector.weight().device())?)?;
        let squares = patches.reshape((side, scale, side, ()))?.transpose(1, 2)?.reshape((side * side, ()))?;
        Ok(self.connector.forward(&squares)?.flatten_all()?.to_vec1()?)
    }
}

/// A checkpoint as candle's models read one.
struct Tensors<'a>(&'a dyn Checkpoint);

impl SimpleBackend for Tensors<'_> {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let values = self.0.tensor(name, shape.dims()).and_then(|tensor| tensor.floats());
        Tensor::from_vec(values.map_err(Error::msg)?, shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("the tensor {name} was asked for without a shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.has_optional(name)
    }
}
