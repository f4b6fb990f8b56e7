//! The SigLIP encoder and the connector that projects its patches to the decoder's rows.

mod cpu;
mod packed;
mod reference;

use candle_core::Device;
use candle_nn::Activation;
use candle_transformers::models::siglip::VisionConfig;
use kvlodge_checkpoint::{Checkpoint, ConfigJson};
use kvlodge_kernels::{Cpu, Format, Set};
use serde_json::json;

use self::cpu::CpuTower;
use self::packed::Packed;
use self::reference::ReferenceTower;

const ENCODER: &str = "model.vision_model";
const CONNECTOR: &str = "model.connector.modality_projection.proj.weight";

pub type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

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

#[derive(Clone)]
pub struct Config {
    vision_config: VisionConfig,
    /// The decoder's.
    hidden_size: usize,
    /// The connector joins squares of this many patches a side into one row.
    scale_factor: usize,
}

impl Config {
    /// A key that is left out has the default of Idefics3 in transformers, which is not SigLIP's own.
    pub fn parse(model: &ConfigJson) -> kvlodge_checkpoint::Result<Self> {
        let json = model.section_or_empty("vision_config")?;
        json.allow_only("hidden_act", &[json!("gelu_pytorch_tanh"), json!("gelu_new")])?;
        json.allow_only("num_channels", &[json!(3)])?;
        let vision = VisionConfig {
            hidden_size: json.count("hidden_size", Some(1152))?,
            intermediate_size: json.count("intermediate_size", Some(3072))?,
            num_hidden_layers: json.get("num_hidden_layers")?.unwrap_or(12),
            num_attention_heads: json.count("num_attention_heads", Some(16))?,
            num_channels: 3,
            image_size: json.count("image_size", Some(224))?,
            patch_size: json.count("patch_size", Some(32))?,
            hidden_act: Activation::GeluPytorchTanh,
            layer_norm_eps: json.get("layer_norm_eps")?.unwrap_or(1e-6),
        };
        if !vision.hidden_size.is_multiple_of(2 * vision.num_attention_heads) {
            return Err(json.error("hidden_size", "must give each head an even size"));
        }
        let scale_factor = model.count("scale_factor", Some(2))?;
        let patches_per_side = vision.image_size / vision.patch_size;
        if patches_per_side == 0 || !patches_per_side.is_multiple_of(scale_factor) {
            return Err(model.error("scale_factor", "must divide the patches on a side of a tile"));
        }
        let hidden_size = model.section_or_empty("text_config")?.count("hidden_size", Some(4096))?;
        Ok(Self { vision_config: vision, hidden_size, scale_factor })
    }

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
        [self.hidden_size, self.vision_config.hidden_size * self.scale_factor.pow(2)]
    }
}

pub fn load(checkpoint: &dyn Checkpoint, config: Config, compute: Compute, device: &Device) -> Result<Box<dyn Tower>> {
    let Some(set) = compute.set else { return Ok(Box::new(ReferenceTower::load(config, checkpoint, device)?)) };
    let cpu = Cpu::new(set, Format::Bf16, compute.threads)?;
    Ok(Box::new(CpuTower { weights: Packed::load(&config, checkpoint, cpu.packing())?, config, cpu }))
}
