//! The tower in plain candle operations: the reference, and the path for a GPU or a processor without a kernel set.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_transformers::models::siglip::VisionModel;

use super::{CONNECTOR, Config, ENCODER, Tower};

pub struct Portable {
    config: Config,
    encoder: VisionModel,
    connector: Linear,
}

impl Portable {
    pub fn load(config: Config, weights: &VarBuilder) -> Result<Self> {
        Ok(Self {
            encoder: VisionModel::new(&config.vision_config, false, weights.pp(ENCODER))?,
            connector: Linear::new(weights.get(&config.connector_shape()[..], CONNECTOR)?, None),
            config,
        })
    }
}

impl Tower for Portable {
    fn embed(&mut self, planes: Vec<f32>) -> super::Result<Vec<f32>> {
        let (size, side, scale) = (self.config.tile_size(), self.config.rows_per_side(), self.config.scale_factor);
        let patches =
            self.encoder.forward(&Tensor::from_vec(planes, (1, 3, size, size), self.connector.weight().device())?)?;
        let squares = patches.reshape((side, scale, side, ()))?.transpose(1, 2)?.reshape((side * side, ()))?;
        Ok(self.connector.forward(&squares)?.flatten_all()?.to_vec1()?)
    }
}
