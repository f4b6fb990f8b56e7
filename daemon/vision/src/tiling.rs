//! Resizes a picture and cuts it into tiles, step for step as transformers' `Idefics3ImageProcessor` does.

use std::path::Path;

use image::{GenericImageView, RgbImage};
use kvlodge_backend::Digest;
use kvlodge_checkpoint::ConfigJson;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::picture::Size;
use crate::resize::Filter;
use crate::{Error, FILES};

/// transformers never resizes to more than this.
const MAX_EDGE: u32 = 4096;

#[derive(Clone, Copy, Deserialize, Serialize)]
struct Edge {
    longest_edge: u32,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(default)]
pub struct Preprocessing {
    do_resize: bool,
    do_image_splitting: bool,
    do_rescale: bool,
    do_normalize: bool,
    size: Edge,
    max_image_size: Edge,
    resample: Filter,
    rescale_factor: f32,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

impl Default for Preprocessing {
    fn default() -> Self {
        Self {
            do_resize: true,
            do_image_splitting: true,
            do_rescale: true,
            do_normalize: true,
            size: Edge { longest_edge: 4 * 364 },
            max_image_size: Edge { longest_edge: 364 },
            resample: Filter::Lanczos,
            rescale_factor: 1.0 / 255.0,
            image_mean: [0.5; 3],
            image_std: [0.5; 3],
        }
    }
}

/// The sizes that one picture goes through.
pub struct Tiling {
    scaled: Size,
    /// A whole number of tiles each way.
    stretched: Size,
    tile: u32,
}

impl Tiling {
    /// Rows and columns, where the picture is more than one tile.
    pub fn grid(&self) -> Option<(u32, u32)> {
        Some((self.stretched.height / self.tile, self.stretched.width / self.tile)).filter(|&grid| grid != (1, 1))
    }

    /// The grid's tiles, and one of the whole picture.
    pub fn tiles(&self) -> usize {
        self.grid().map_or(0, |(rows, columns)| rows * columns) as usize + 1
    }
}

impl Preprocessing {
    pub fn load(folder: &Path, tile_size: usize) -> Result<Self, Error> {
        // transformers 5 saves these settings inside the processor's file.
        let [own, processor] = FILES.map(|name| folder.join(name));
        let nested = if processor.exists() { ConfigJson::read(&processor)?.section("image_processor")? } else { None };
        let (path, settings) = match nested {
            Some(settings) => (&processor, settings),
            None => (&own, ConfigJson::read(&own)?),
        };
        let settings = Self::deserialize(Value::Object(settings.values)).map_err(|cause| Error::file(path, cause))?;
        if !settings.do_resize {
            return Err(Error::file(path, "`do_resize: false` is not supported"));
        }
        if !(1..=MAX_EDGE).contains(&settings.size.longest_edge) {
            return Err(Error::file(path, format!("`size.longest_edge` must be from 1 to {MAX_EDGE}")));
        }
        if settings.max_image_size.longest_edge as usize != tile_size {
            return Err(Error::file(path, format!("`max_image_size` must be the tower's `image_size`, {tile_size}")));
        }
        Ok(settings)
    }

    pub fn unsplit(self) -> Self {
        Self { do_image_splitting: false, ..self }
    }

    pub fn digest(&self) -> Digest {
        blake3::derive_key("kvlodge image preprocessing 1", serde_json::json!(self).to_string().as_bytes())
    }

    pub fn tiling(&self, size: Size) -> Tiling {
        let tile = self.max_image_size.longest_edge;
        let scaled = with_long_edge(size, self.size.longest_edge, |short| short.next_multiple_of(2).max(1));
        let stretched = if self.do_image_splitting {
            let long = scaled.width.max(scaled.height).next_multiple_of(tile);
            with_long_edge(scaled, long, |short| short.max(1).next_multiple_of(tile))
        } else {
            Size { width: tile, height: tile }
        };
        Tiling { scaled, stretched, tile }
    }

    /// Gives the tiles in the order of the prompt.
    pub fn cut(&self, pixels: RgbImage) -> Vec<RgbImage> {
        let tiling = self.tiling(Size { width: pixels.width(), height: pixels.height() });
        let stretched = self.resize(self.resize(pixels, tiling.scaled), tiling.stretched);
        let (rows, columns) = tiling.grid().unwrap_or_default();
        let edge = tiling.tile;
        let mut tiles: Vec<_> = (0..rows * columns)
            .map(|index| stretched.view(index % columns * edge, index / columns * edge, edge, edge).to_image())
            .collect();
        tiles.push(self.resize(stretched, Size { width: edge, height: edge }));
        tiles
    }

    /// The tower's input: one plane for each colour.
    pub fn normalize(&self, tile: &RgbImage) -> Vec<f32> {
        let scale = if self.do_rescale { self.rescale_factor } else { 1.0 };
        let plane = |colour: usize| {
            let (mean, std) =
                if self.do_normalize { (self.image_mean[colour], self.image_std[colour]) } else { (0.0, 1.0) };
            tile.pixels().map(move |pixel| (f32::from(pixel[colour]) * scale - mean) / std)
        };
        (0..3).flat_map(plane).collect()
    }

    /// Pixels are rounded between the two passes, so they run in the order of Pillow 13. That order also keeps a tall
    /// sliver from growing to gigabytes by being widened first.
    fn resize(&self, image: RgbImage, to: Size) -> RgbImage {
        let filter = self.resample;
        if image.height().saturating_sub(to.height) > 2 * image.width().saturating_sub(to.width) {
            return filter.to_width(filter.to_height(image, to.height), to.width);
        }
        filter.to_height(filter.to_width(image, to.width), to.height)
    }
}

/// Keeps the proportions, with the floating-point rounding of transformers.
fn with_long_edge(size: Size, long: u32, round_short: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(size.width) / f64::from(size.height);
    if size.width >= size.height {
        Size { width: long, height: round_short((f64::from(long) / aspect) as u32) }
    } else {
        Size { width: round_short((f64::from(long) * aspect) as u32), height: long }
    }
}
