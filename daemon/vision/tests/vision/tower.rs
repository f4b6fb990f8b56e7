use std::collections::HashSet;
use std::task::Waker;

use image::{ImageFormat, RgbImage};
use kvlodge_backend::ImageOpener;
use kvlodge_kernels::Set;
use kvlodge_vision::Compute;

use crate::tiny::{self, distance, encode, open, picture, rows, url};

#[test]
fn tiles_give_the_rows_that_transformers_gives_on_each_kernel_set_at_any_thread_count() {
    let mut settings = tiny::settings();
    let pictures: Vec<[u32; 3]> = serde_json::from_value(settings["pictures"].take()).unwrap();
    let expected: Vec<Vec<f32>> = serde_json::from_value(tiny::expected()["rows"].take()).unwrap();
    assert_eq!(pictures.len(), expected.len());
    for ([width, height, resample], expected) in pictures.into_iter().zip(expected) {
        settings["preprocessor_config"]["resample"] = resample.into();
        for set in Set::ALL.into_iter().filter(|set| set.is_available()).map(Some).chain([None]) {
            let [alone, shared] = [1, 3].map(|threads| {
                let vision = tiny::load_with(&settings, Compute { set, threads }).unwrap().unwrap();
                rows(&open(&vision, &picture(width, height)))
            });
            assert_eq!(alone, shared);
            // The kernels round to 16 bits. In float32, a pixel that is off by one would show.
            let (distance, tolerance) = (distance(&alone, &expected), if set.is_some() { 0.01 } else { 2e-5 });
            assert!(distance < tolerance, "{set:?}, {width}x{height}: {distance}");
        }
    }
}

#[test]
fn a_tile_is_computed_only_when_it_is_asked_for() {
    let vision = tiny::load();
    let unasked = open(&vision, &picture(40, 40));
    // Jobs run in order, so any that opening had started would be done after these.
    rows(&open(&vision, &picture(40, 40)));
    assert!(unasked.tiles.iter().all(|tile| tile.embedder.poll(Waker::noop()).is_pending()));
}

#[test]
fn identity_covers_pixels_shape_tile_and_preprocessing() {
    let vision = tiny::load();
    let mut settings = tiny::settings();
    settings["preprocessor_config"]["resample"] = 2.into();
    let bilinear = tiny::load_with(&settings, Compute::default()).unwrap().unwrap();
    let original = picture(40, 36);
    let mut touched = original.to_rgb8();
    touched[(0, 0)].0[0] ^= 1;
    let reshaped = RgbImage::from_raw(36, 40, original.as_bytes().to_vec()).unwrap();
    let images = [
        open(&vision, &original),
        open(&vision, &touched.into()),
        open(&vision, &reshaped.into()),
        open(&bilinear, &original),
        vision.open(&url(&encode(&original, ImageFormat::Png)), true).unwrap(),
    ];
    let identities: HashSet<_> = images.iter().flat_map(|image| &image.tiles).map(|tile| tile.identity).collect();
    assert_eq!(identities.len(), 4 * 5 + 1);
    assert!(open(&tiny::load(), &original).tiles.iter().all(|tile| identities.contains(&tile.identity)));
}

#[test]
fn a_setting_that_is_not_implemented_is_named() {
    let cases = [
        ("/preprocessor_config", "do_resize", false.into()),
        ("/preprocessor_config", "resample", 0.into()),
        ("/config/vision_config", "hidden_act", "relu".into()),
        ("/config", "scale_factor", 0.into()),
    ];
    for (parent, name, value) in cases {
        let mut settings = tiny::settings();
        settings.pointer_mut(parent).unwrap()[name] = value;
        let message = tiny::load_with(&settings, Compute::default()).err().unwrap().to_string();
        assert!(message.contains("config.json: ") && message.contains(name), "{message}");
    }
}

#[test]
fn keys_that_are_left_out_have_the_defaults_of_idefics3() {
    let without = |parent: &str, key: &str| {
        let mut settings = tiny::settings();
        settings.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(key).unwrap();
        settings
    };
    let load = |settings| tiny::load_with(&settings, Compute::default()).map(Option::unwrap);
    let rows_of = |vision| rows(&open(&vision, &picture(40, 40)));
    assert_eq!(rows_of(load(without("/config", "scale_factor")).unwrap()), rows_of(tiny::load()));
    assert_eq!(load(without("/config", "image_token_id")).unwrap().image_token(), 128_257);

    // The weights are small, so a default shows in the shape that is asked of them, or in a size that it must divide.
    let mut twelve_heads_fit = without("/config/vision_config", "num_attention_heads");
    twelve_heads_fit["config"]["vision_config"]["hidden_size"] = 24.into();
    for (settings, finding) in [
        (without("/config/vision_config", "hidden_size"), "needs [1152"),
        (without("/config/text_config", "hidden_size"), "needs [4096, 32]"),
        (without("/config/vision_config", "patch_size"), "must divide the patches"),
        (twelve_heads_fit, "an even size"),
    ] {
        let message = load(settings).err().unwrap().to_string();
        assert!(message.contains(finding), "{message}");
    }
}
