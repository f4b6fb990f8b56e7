//! The small tower and the pictures of `../fixtures/generate.py`.

use std::collections::HashMap;
use std::fs;
use std::io::Cursor;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};

use base64::prelude::*;
use candle_core::{Device, Tensor};
use image::{DynamicImage, ImageFormat, RgbImage};
use kvlodge_backend::{Image, ImageOpener};
use kvlodge_vision::{Compute, Error, Vision};
use serde_json::Value;
use tempfile::TempDir;

pub fn settings() -> Value {
    serde_json::from_str(include_str!("../fixtures/tiny.json")).unwrap()
}

pub fn expected() -> Value {
    serde_json::from_str(include_str!("../fixtures/expected.json")).unwrap()
}

pub fn load_with(settings: &Value, compute: Compute) -> Result<Option<Vision>, Error> {
    let folder = TempDir::new().unwrap();
    for file in ["config", "preprocessor_config"] {
        let as_powershell_saves: Vec<_> =
            format!("\u{feff}{}", settings[file]).encode_utf16().flat_map(u16::to_le_bytes).collect();
        fs::write(folder.path().join(format!("{file}.json")), as_powershell_saves).unwrap();
    }
    fs::write(folder.path().join("stray.safetensors"), "no part of the model").unwrap();
    let shapes: HashMap<String, Vec<usize>> = serde_json::from_value(expected()["shapes"].take()).unwrap();
    let weight = |(name, shape): (String, Vec<usize>)| {
        let value = |index: usize| (((index * index + name.len()) % 101) as f32 - 50.0) / 128.0;
        let tensor = Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape, &Device::Cpu);
        (name, tensor.unwrap())
    };
    let weights: HashMap<_, _> = shapes.into_iter().map(weight).collect();
    candle_core::safetensors::save(&weights, folder.path().join("model.safetensors")).unwrap();
    Vision::load(folder.path(), compute)
}

pub fn load() -> Vision {
    load_with(&settings(), Compute::default()).unwrap().unwrap()
}

pub fn picture(width: u32, height: u32) -> DynamicImage {
    RgbImage::from_fn(width, height, |x, y| [x * 255 / width, y * 255 / height, x * y].map(|value| value as u8).into())
        .into()
}

pub fn encode(picture: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// It always claims to be a PNG, as many clients do.
pub fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

pub fn open(vision: &Vision, picture: &DynamicImage) -> Image {
    vision.open(&url(&encode(picture, ImageFormat::Png)), false).unwrap()
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Of all its tiles, in order.
pub fn rows(image: &Image) -> Vec<f32> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut all = Vec::new();
    for tile in &image.tiles {
        loop {
            match tile.embedder.poll(&waker) {
                Poll::Ready(rows) => break all.extend_from_slice(&rows.unwrap()),
                Poll::Pending => thread::park(),
            }
        }
    }
    all
}

pub fn distance(one: &[f32], other: &[f32]) -> f32 {
    assert_eq!(one.len(), other.len());
    one.iter().zip(other).map(|(one, other)| (one - other).abs()).max_by(f32::total_cmp).unwrap()
}
