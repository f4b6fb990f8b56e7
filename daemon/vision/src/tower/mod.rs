//! The SigLIP encoder and the connector that projects its patches to the decoder's rows.

mod packed;
mod portable;
mod tuned;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use candle_nn::{Activation, VarBuilder};
use candle_transformers::models::siglip::VisionConfig;
use kvlodge_kernels::{Cpu, Format, Set};
use safetensors::tensor::Metadata;
use serde::Deserialize;

use self::packed::Packed;
use self::portable::Portable;
use self::tuned::Tuned;
use crate::Error;

const ENCODER: &str = "model.vision_model";
const CONNECTOR: &str = "model.connector.modality_projection.proj.weight";

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// What the tower runs on. The default is plain candle operations.
#[derive(Clone, Copy, Debug, Default)]
pub struct Compute {
    pub set: Option<Set>,
    pub threads: usize,
}

pub trait Tower: Send {
    /// One tile at a time, so that its rows never depend on its neighbours in a batch.
    fn embed(&mut self, planes: Vec<f32>) -> Result<Vec<f32>>;
}

#[derive(Deserialize)]
pub struct Config {
    vision_config: VisionConfig,
    text_config: TextConfig,
    /// The connector joins squares of this many patches a side into one row.
    scale_factor: usize,
}

#[derive(Deserialize)]
struct TextConfig {
    hidden_size: usize,
}

impl Config {
    pub fn tile_size(&self) -> usize {
        self.vision_config.image_size
    }

    fn rows_per_side(&self) -> usize {
        self.tile_size() / (self.vision_config.patch_size * self.scale_factor)
    }

    pub fn rows_per_tile(&self) -> usize {
        self.rows_per_side().pow(2)
    }

    fn connector_shape(&self) -> [usize; 2] {
        [self.text_config.hidden_size, self.vision_config.hidden_size * self.scale_factor.pow(2)]
    }

    pub fn check(&self) -> Result<(), &'static str> {
        let vision = &self.vision_config;
        let divides = |part: usize, whole: usize| whole > 0 && whole.is_multiple_of(part);
        if !matches!(vision.hidden_act, Activation::GeluPytorchTanh | Activation::NewGelu) {
            Err("`vision_config.hidden_act` must be `gelu_pytorch_tanh`")
        } else if !divides(2 * vision.num_attention_heads, vision.hidden_size) {
            Err("`vision_config.hidden_size` must give each head an even size")
        } else if !divides(self.scale_factor, vision.image_size.checked_div(vision.patch_size).unwrap_or(0)) {
            Err("`scale_factor` must divide the patches on a side of a tile")
        } else {
            Ok(())
        }
    }
}

pub fn load(folder: &Path, config: Config, compute: Compute, device: &Device) -> Result<Box<dyn Tower>, Error> {
    let mut tensors = HashMap::new();
    for path in weight_files(folder)? {
        read_tensors(&path, &mut tensors).map_err(|cause| Error::file(&path, cause))?;
    }
    let weights = VarBuilder::from_tensors(tensors, DType::F32, device);
    let build = || -> Result<Box<dyn Tower>> {
        let Some(set) = compute.set else { return Ok(Box::new(Portable::load(config, &weights)?)) };
        let cpu = Cpu::new(set, Format::Bf16, compute.threads)?;
        Ok(Box::new(Tuned { weights: Packed::load(&config, &weights, cpu.packing())?, config, cpu }))
    };
    build().map_err(|cause| Error::file(folder, cause))
}

/// The files that the model's digest covers, and no stray one beside them.
fn weight_files(folder: &Path) -> Result<BTreeSet<PathBuf>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if single.exists() || !index.exists() {
        return Ok([single].into());
    }
    Ok(crate::read_json::<Index>(&index)?.weight_map.into_values().map(|name| folder.join(name)).collect())
}

/// Reads the tower's tensors alone: the file also holds the decoder's.
fn read_tensors(path: &Path, tensors: &mut HashMap<String, Tensor>) -> Result<()> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new((&file).take(length)))?;
    if file.metadata()?.len().saturating_sub(length) < header.data_len() as u64 {
        return Err("the file is truncated".into());
    }
    for (name, info) in header.tensors() {
        if name.starts_with(ENCODER) || name == CONNECTOR {
            let (start, end) = info.data_offsets;
            let mut bytes = vec![0; end - start];
            file.read_exact_at(&mut bytes, 8 + length + start as u64)?;
            let tensor = Tensor::from_raw_buffer(&bytes, info.dtype.try_into()?, &info.shape, &Device::Cpu)?;
            tensors.insert(name, tensor);
        }
    }
    Ok(())
}
