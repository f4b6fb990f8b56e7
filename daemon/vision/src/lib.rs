//! Turns an image into the rows that stand for it in a prompt, for Idefics3 models such as SmolVLM.
//!
//! Opening an image reads only its header and hashes its file. Pixels are resized and the tower runs only when the
//! engine asks for a tile that the cache does not hold.

mod picture;
mod resize;
mod selftest;
mod tiling;
mod tower;
mod worker;

use std::path::Path;
use std::sync::Arc;

pub use candle_core::Device;
use kvlodge_backend::{Digest, Image, ImageError, ImageFile, ImageOpener, Tile, Token};
use kvlodge_checkpoint::{ConfigJson, Safetensors};

use crate::picture::{MAX_PIXELS, MAX_SIDE, Picture};
pub use crate::selftest::selftest;
use crate::tiling::{Preprocessing, Tiling};
pub use crate::tower::Compute;
use crate::worker::Worker;

/// The token that a chat template writes for an image, and that fills each of its tiles.
const IMAGE_TOKEN: &str = "<image>";
const FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// Picks the files that [`Vision::load`] reads from a repository's listing, besides the model's own.
pub fn vision_files(listing: &[String]) -> Vec<String> {
    listing.iter().filter(|name| FILES.contains(&name.as_str())).cloned().collect()
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] kvlodge_checkpoint::Error),
    #[error("it is not a data URL. The server fetches nothing: send the file as data:image/png;base64,...")]
    NotDataUrl,
    #[error("its data URL is not valid base64: {0}")]
    Base64(String),
    #[error("it is not a PNG, JPEG or WebP file")]
    Format,
    #[error("it has {width}x{height} pixels, over the limit of {} megapixels or {MAX_SIDE} a side", MAX_PIXELS / 1_000_000)]
    TooLarge { width: u32, height: u32 },
    #[error("it is corrupt: {0}")]
    Corrupt(String),
}

impl Error {
    fn file(path: &Path, cause: impl std::fmt::Display) -> Self {
        kvlodge_checkpoint::Error::new(path, cause).into()
    }
}

pub struct Vision {
    preprocessing: Preprocessing,
    image_token: Token,
    rows_per_tile: usize,
    worker: Worker,
}

impl Vision {
    /// Gives `None` for a model that takes no images.
    pub fn load(folder: &Path, compute: Compute) -> Result<Option<Self>, Error> {
        Self::load_with(folder, compute, &Device::Cpu)
    }

    /// [`Self::load`], with the tower in plain candle operations on a device that nothing else computes on.
    pub fn load_on(folder: &Path, device: &Device) -> Result<Option<Self>, Error> {
        Self::load_with(folder, Compute::default(), device)
    }

    fn load_with(folder: &Path, compute: Compute, device: &Device) -> Result<Option<Self>, Error> {
        let json = ConfigJson::read(&folder.join("config.json"))?;
        if json.get::<String>("model_type")?.as_deref() != Some("idefics3") {
            return Ok(None);
        }
        let config = tower::Config::parse(&json)?;
        let preprocessing = Preprocessing::load(folder, config.tile_size())?;
        let rows_per_tile = config.rows_per_tile();
        let tower = tower::load(&Safetensors::of_model(folder)?, config, compute, device);
        let tower = tower.map_err(|cause| Error::file(folder, cause))?;
        Ok(Some(Self {
            image_token: json.get("image_token_id")?.unwrap_or(128_257),
            rows_per_tile,
            worker: Worker::start(tower).map_err(|cause| Error::file(folder, cause))?,
            preprocessing,
        }))
    }
}

impl ImageOpener for Vision {
    fn placeholder(&self) -> &str {
        IMAGE_TOKEN
    }

    fn image_token(&self) -> Token {
        self.image_token
    }

    fn rows_per_tile(&self) -> usize {
        self.rows_per_tile
    }

    fn open(&self, url: &str, low_detail: bool) -> Result<Image, ImageError> {
        let picture = Arc::new(Picture::from_data_url(url)?);
        let preprocessing = if low_detail { self.preprocessing.unsplit() } else { self.preprocessing };
        let tiling = preprocessing.tiling(picture.size());
        let digest: Digest = blake3::keyed_hash(&preprocessing.digest(), picture.file()).into();
        let tile = |index: usize| Tile {
            identity: blake3::keyed_hash(&digest, &(index as u64).to_le_bytes()).into(),
            embedder: self.worker.embedder(picture.clone(), preprocessing, index),
        };
        let tiles = (0..tiling.tiles()).map(tile).collect();
        Ok(Image { digest, layout: layout(&tiling, self.rows_per_tile), tiles, file: picture })
    }
}

impl ImageFile for Picture {
    fn verify(&self) -> Result<(), ImageError> {
        Ok(self.with_pixels(drop)?)
    }
}

fn layout(tiling: &Tiling, rows_per_tile: usize) -> String {
    const EDGE: &str = "<fake_token_around_image>";
    let tile = IMAGE_TOKEN.repeat(rows_per_tile);
    let mut text = String::new();
    if let Some((rows, columns)) = tiling.grid() {
        for row in 1..=rows {
            text.extend((1..=columns).map(|column| format!("{EDGE}<row_{row}_col_{column}>{tile}")));
            text.push('\n');
        }
        text.push('\n');
    }
    text + &format!("{EDGE}<global-img>{tile}{EDGE}")
}
