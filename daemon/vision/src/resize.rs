//! Resizing with Pillow's arithmetic. A model's answer moves when even a few pixels are rounded another way.

use std::f64::consts::PI;

use image::RgbImage;
use serde::{Deserialize, Serialize};

/// Weights are integers with this many bits after the point.
const FRACTION_BITS: u32 = 22;

/// Read from Pillow's numbers for its filters.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "u8")]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

impl TryFrom<u8> for Filter {
    type Error = String;

    fn try_from(number: u8) -> Result<Self, String> {
        match number {
            1 => Ok(Self::Lanczos),
            2 => Ok(Self::Bilinear),
            3 => Ok(Self::Bicubic),
            _ => Err(format!("`resample: {number}` is not supported")),
        }
    }
}

impl Filter {
    pub fn to_width(self, image: RgbImage, width: u32) -> RgbImage {
        self.convolve(image, width, true)
    }

    pub fn to_height(self, image: RgbImage, height: u32) -> RgbImage {
        self.convolve(image, height, false)
    }

    fn convolve(self, image: RgbImage, len: u32, across: bool) -> RgbImage {
        let (width, height) = image.dimensions();
        let (from, lines) = if across { (width, height) } else { (height, width) };
        if from == len {
            return image;
        }
        let mut resized = if across { RgbImage::new(len, height) } else { RgbImage::new(width, len) };
        let pixels = image.as_chunks::<3>().0;
        let step = if across { 1 } else { width as usize };
        for place in 0..len {
            let (first, weights) = self.weights(place, from, len);
            for line in 0..lines {
                let (start, to) =
                    if across { (line * width + first, (place, line)) } else { (first * width + line, (line, place)) };
                let mut sums = [1 << (FRACTION_BITS - 1); 3];
                for (index, weight) in weights.iter().enumerate() {
                    let pixel = pixels[start as usize + index * step];
                    sums = std::array::from_fn(|colour| sums[colour] + weight * i32::from(pixel[colour]));
                }
                resized[to].0 = sums.map(|sum: i32| (sum >> FRACTION_BITS).clamp(0, 255) as u8);
            }
        }
        resized
    }

    /// The first pixel that counts towards `place`, and the weights from there on.
    fn weights(self, place: u32, from: u32, to: u32) -> (u32, Vec<i32>) {
        let scale = f64::from(from) / f64::from(to);
        let centre = (f64::from(place) + 0.5) * scale;
        let spread = scale.max(1.0);
        let [first, end] = [-1.0, 1.0].map(|side| ((centre + side * self.radius() * spread + 0.5) as u32).min(from));
        let weights: Vec<_> = (first..end).map(|at| self.at((f64::from(at) - centre + 0.5) * spread.recip())).collect();
        let sum: f64 = weights.iter().sum();
        (first, weights.iter().map(|weight| (weight / sum * f64::from(1 << FRACTION_BITS)).round() as i32).collect())
    }

    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, offset: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match (self, offset.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }
}
