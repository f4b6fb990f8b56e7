//! An image file from a data URL, and its pixels as a person sees them.

use std::io::Cursor;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};
use parking_lot::{FairMutex, const_fair_mutex};

use crate::Error;

pub const MAX_PIXELS: u64 = 50_000_000;
/// JPEG's own limit. The work of resizing a longer sliver is out of proportion to its pixels.
pub const MAX_SIDE: u32 = 65_535;
/// Up to this size, pixels take too little memory to be worth a queue.
const SMALL_PIXELS: u64 = 500_000;
/// For what a decoder holds besides the pixels and the file's own bytes: rows, and inflated metadata.
const DECODER_BYTES: u64 = 8 << 20;

/// A file of a few kilobytes can hold 50 megapixels, so large pictures are decoded one at a time.
static LARGE_DECODE: FairMutex<()> = const_fair_mutex(());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }
}

pub struct Picture {
    file: Vec<u8>,
    format: ImageFormat,
    orientation: Orientation,
    /// After rotation.
    size: Size,
}

impl Picture {
    /// The file's own signature decides its format, since clients often state the wrong media type.
    pub fn from_data_url(url: &str) -> Result<Self, Error> {
        let (head, data) = url.trim_start().split_once(',').ok_or(Error::NotDataUrl)?;
        let head = head.to_ascii_lowercase();
        if !head.starts_with("data:") {
            return Err(Error::NotDataUrl);
        }
        if !head.ends_with(";base64") {
            return Err(Error::Base64("`;base64` is missing before the comma".into()));
        }
        // The `base64` command wraps its lines.
        let data: String = data.split(['\r', '\n']).map(str::trim).collect();
        let file = STANDARD_PAD_INDIFFERENT.decode(data).map_err(|cause| Error::Base64(cause.to_string()))?;

        let format = image::guess_format(&file).ok().filter(ImageFormat::reading_enabled).ok_or(Error::Format)?;
        let mut decoder = decoder(&file, format)?;
        let (width, height) = decoder.dimensions();
        match (Size { width, height }).pixels() {
            0 => return Err(Error::Corrupt("it has no pixels".into())),
            1..=MAX_PIXELS if width.max(height) <= MAX_SIDE => {}
            _ => return Err(Error::TooLarge { width, height }),
        }
        let orientation = orientation(&mut decoder).unwrap_or(Orientation::NoTransforms);
        drop(decoder);
        let size = match orientation {
            Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH => Size { width: height, height: width },
            _ => Size { width, height },
        };
        Ok(Self { file, format, orientation, size })
    }

    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// Lends the upright pixels, on white where they are transparent.
    pub fn with_pixels<T>(&self, use_pixels: impl FnOnce(RgbImage) -> T) -> Result<T, Error> {
        if self.format == ImageFormat::Jpeg && !jpeg_is_whole(&self.file) {
            return Err(Error::Corrupt("the JPEG file is truncated".into()));
        }
        let _turn = (self.size.pixels() > SMALL_PIXELS).then(|| LARGE_DECODE.lock());
        let decoded = DynamicImage::from_decoder(decoder(&self.file, self.format)?)?;
        let mut image = DynamicImage::from(if decoded.has_alpha() { on_white(decoded) } else { decoded.into_rgb8() });
        image.apply_orientation(self.orientation);
        Ok(use_pixels(image.into_rgb8()))
    }
}

impl From<ImageError> for Error {
    fn from(cause: ImageError) -> Self {
        Self::Corrupt(cause.to_string().trim_end().to_owned())
    }
}

fn decoder(file: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, ImageError> {
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    // A PNG's colour profile is inflated with its header, to a thousand times its size. One past the limit is skipped.
    if format == ImageFormat::Png {
        let mut limits = Limits::default();
        limits.max_alloc = Some(DECODER_BYTES + 2 * file.len() as u64);
        reader.limits(limits);
    }
    reader.into_decoder()
}

fn orientation(decoder: &mut impl ImageDecoder) -> Option<Orientation> {
    let exif = decoder.exif_metadata().ok()??;
    // Many programs copy JPEG's header for this data into a WebP or a PNG, where none belongs.
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif))
}

fn on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}

/// The decoder paints what a truncated file lacks grey, and reports nothing.
fn jpeg_is_whole(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    // Header segments are skipped by their length, since one may hold a thumbnail with an end of its own.
    let mut rest = file.get(2..).unwrap_or_default();
    loop {
        rest = match *rest {
            [] => return false,
            [0xff, START_OF_SCAN, ..] => return rest.windows(2).rev().any(|pair| pair == END_OF_IMAGE),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            _ => &rest[1..],
        };
    }
}
