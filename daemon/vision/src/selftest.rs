//! Proves the tower on a device, on generated weights.

use std::path::Path;
use std::time::{Duration, Instant};

use candle_core::Device;
use kvlodge_checkpoint::{Checkpoint, ConfigJson, Generated};
use serde_json::json;

use crate::Error;
use crate::tower::{self, Compute, Config};

/// Runs a tile through a tower with the shape of SmolVLM-256M's, or a toy. Gives the distance of the device's rows from
/// the CPU's, over the length of those, and the device's time.
pub fn selftest(device: &Device, on_cpu: Compute, is_toy: bool) -> Result<(f32, Duration), Error> {
    let vision = match is_toy {
        true => {
            json!({"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128, "patch_size": 16})
        }
        false => json!({"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}),
    };
    let config = json!({"vision_config": vision, "text_config": {"hidden_size": 576}, "scale_factor": 4});
    let config = Config::parse(&ConfigJson::from(config))?;
    let compare = || -> tower::Result<_> {
        let planes = Generated.tensor("pixels", &[3, config.tile_size(), config.tile_size()])?.floats()?;
        let expected = tower::load(&Generated, config.clone(), on_cpu, &Device::Cpu)?.embed(planes.clone())?;
        let mut tower = tower::load(&Generated, config.clone(), Compute::default(), device)?;
        let got = tower.embed(planes.clone())?;
        let started = Instant::now();
        tower.embed(planes)?;
        let time = started.elapsed();

        let squares: f32 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        Ok(((squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt(), time))
    };
    compare().map_err(|cause| Error::file(Path::new("generated weights"), cause))
}
