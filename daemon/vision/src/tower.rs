//! The SigLIP encoder and the connector that projects its patches to the decoder's rows.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_transformers::models::siglip::{VisionConfig, VisionModel};
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::Error;

const ENCODER: &str = "model.vision_model";
const CONNECTOR: &str = "model.connector.modality_projection.proj.weight";

#[derive(Deserialize)]
pub struct Config {
    vision_config: VisionConfig,
    /// The connector joins squares of this many patches a side into one row.
    scale_factor: usize,
}

impl Config {
    pub fn tile_size(&self) -> usize {
        self.vision_config.image_size
    }

    fn rows_per_side(&self) -> usize {
        self.tile_size() / (self.vision_config.patch_size * self.scale_factor).max(1)
    }

    pub fn rows_per_tile(&self) -> usize {
        self.rows_per_side().pow(2)
    }
}

pub struct Tower {
    encoder: VisionModel,
    connector: Linear,
    tile_size: usize,
    rows_per_side: usize,
    scale_factor: usize,
}

impl Tower {
    pub fn load(folder: &Path, config: &Config) -> Result<Self, Error> {
        let mut tensors = HashMap::new();
        for entry in folder.read_dir().map_err(|cause| Error::file(folder, cause))?.flatten() {
            let path = entry.path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                read_tensors(&path, &mut tensors).map_err(|cause| Error::file(&path, cause))?;
            }
        }
        let connector =
            tensors.remove(CONNECTOR).ok_or_else(|| Error::file(folder, format!("{CONNECTOR} is missing")))?;
        let weights = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        Ok(Self {
            encoder: VisionModel::new(&config.vision_config, false, weights.pp(ENCODER))
                .map_err(|cause| Error::file(folder, cause))?,
            connector: Linear::new(connector, None),
            tile_size: config.tile_size(),
            rows_per_side: config.rows_per_side(),
            scale_factor: config.scale_factor,
        })
    }

    /// One tile at a time, so that its rows never depend on its neighbours in a batch.
    pub fn embed(&self, planes: Vec<f32>) -> candle_core::Result<Vec<f32>> {
        let (side, scale) = (self.rows_per_side, self.scale_factor);
        let tile = Tensor::from_vec(planes, (1, 3, self.tile_size, self.tile_size), &Device::Cpu)?;
        let patches = self.encoder.forward(&tile)?;
        let squares = patches.reshape((side, scale, side, ()))?.transpose(1, 2)?.reshape((side * side, ()))?;
        self.connector.forward(&squares)?.flatten_all()?.to_vec1()
    }
}

/// Reads the tower's tensors alone: the file also holds the decoder's.
fn read_tensors(path: &Path, tensors: &mut HashMap<String, Tensor>) -> Result<(), Box<dyn StdError>> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new((&file).take(length)))?;
    for (name, info) in header.tensors() {
        if name.starts_with(ENCODER) || name == CONNECTOR {
            let (start, end) = info.data_offsets;
            let mut bytes = vec![0; end - start];
            file.read_exact_at(&mut bytes, 8 + length + start as u64)?;
            let tensor = Tensor::from_raw_buffer(&bytes, info.dtype.try_into()?, &info.shape, &Device::Cpu)?;
            tensors.insert(name, tensor.to_dtype(DType::F32)?);
        }
    }
    Ok(())
}
