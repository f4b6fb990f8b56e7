use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::codecs::webp::WebPEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use kvlodge_backend::ImageOpener;
use kvlodge_vision::Vision;

use crate::tiny::{self, distance, encode, open, picture, rows, url};

fn rows_of_file(vision: &Vision, file: &[u8]) -> Vec<f32> {
    let image = vision.open(&url(file), false).unwrap();
    image.file.verify().unwrap();
    rows(&image)
}

/// Writes the picture on its side, as a camera that is held upright does.
fn write_turned(upright: &DynamicImage, header: &[u8], mut encoder: impl ImageEncoder) {
    // A big-endian TIFF header, and one entry: orientation 6.
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    encoder.set_exif_metadata([header, exif].concat()).unwrap();
    upright.rotate270().write_with_encoder(encoder).unwrap();
}

#[test]
fn each_format_is_turned_upright() {
    let (vision, upright) = (tiny::load(), picture(24, 64));
    let expected = rows(&open(&vision, &upright));
    for header in [&b""[..], b"Exif\0\0"] {
        let [mut png, mut webp] = [(); 2].map(|()| Vec::new());
        write_turned(&upright, header, PngEncoder::new(&mut png));
        write_turned(&upright, header, WebPEncoder::new_lossless(&mut webp));
        assert_eq!(rows_of_file(&vision, &png), expected);
        assert_eq!(rows_of_file(&vision, &webp), expected);
    }
    let mut jpeg = Vec::new();
    write_turned(&upright, b"", JpegEncoder::new_with_quality(&mut jpeg, 100));
    let upside_down = distance(&rows(&open(&vision, &upright.rotate180())), &expected);
    assert!(distance(&rows_of_file(&vision, &jpeg), &expected) < upside_down / 10.0);
}

#[test]
fn alpha_is_on_white_and_grey_or_deep_colour_is_colour() {
    let vision = tiny::load();
    let clear = RgbaImage::from_fn(30, 30, |x, _| Rgba([0, 100, 0, [0, 51, 255][x as usize / 10]]));
    let white = RgbImage::from_fn(30, 30, |x, _| Rgb([[255; 3], [204, 224, 204], [0, 100, 0]][x as usize / 10]));
    let (grey, colour) = (picture(30, 30).grayscale(), picture(30, 30));
    let pairs = [(clear.into(), white), (grey.clone(), grey.to_rgb8()), (colour.to_rgb16().into(), colour.to_rgb8())];
    for (given, meant) in pairs {
        assert_eq!(rows(&open(&vision, &given)), rows(&open(&vision, &meant.into())));
    }
}

#[test]
fn slivers_and_dots_are_pictures_too() {
    let vision = tiny::load();
    for (width, height, tiles) in [(1, 1, 5), (1, 9000, 3), (9000, 1, 3)] {
        assert_eq!(rows(&open(&vision, &picture(width, height))).len(), tiles * vision.rows_per_tile() * 4);
    }
}

#[test]
fn wrapped_or_unpadded_base64_is_the_same_image() {
    let (vision, clean) = (tiny::load(), url(&encode(&picture(9, 9), ImageFormat::Png)));
    let wrapped = format!("{}\r\n{}\n", &clean[..76], clean[76..].trim_end_matches('='));
    assert_eq!(vision.open(&wrapped, false).unwrap().digest, vision.open(&clean, false).unwrap().digest);
}

#[test]
fn what_cannot_be_used_is_refused_by_cause() {
    let vision = tiny::load();
    let cut = |format| {
        let file = encode(&picture(200, 200), format);
        url(&file[..file.len() / 2])
    };
    let mut bomb = encode(&picture(8, 8), ImageFormat::Jpeg);
    let frame = bomb.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    bomb[frame + 5..][..4].copy_from_slice(&[0x1f, 0x40, 0x1f, 0x40]);
    let cases = [
        ("https://example.invalid/a,b.png".to_owned(), "fetches nothing"),
        ("file:///cat.png".to_owned(), "fetches nothing"),
        ("data:image/png,plain".to_owned(), "`;base64` is missing"),
        ("data:image/png;base64,@@@@".to_owned(), "not valid base64"),
        (url(b""), "not a PNG, JPEG or WebP"),
        (url(b"GIF89a\x01\0\x01\0"), "not a PNG, JPEG or WebP"),
        (url(&bomb), "8000x8000 pixels, over the limit of 50 megapixels"),
        (url(&encode(&picture(65_536, 1), ImageFormat::Png)), "65535 a side"),
        (cut(ImageFormat::Png), "corrupt"),
        (cut(ImageFormat::Jpeg), "corrupt"),
        (cut(ImageFormat::WebP), "corrupt"),
    ];
    for (url, cause) in cases {
        let message = vision.open(&url, false).and_then(|image| image.file.verify()).unwrap_err().to_string();
        assert!(message.contains(cause), "{url:.40}: {message}");
    }
}
