//! Quantized weights that are kept between starts.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use kvlodge_backend::Digest;
use kvlodge_model::{Config, Kernels, Model, Options, PackedCache, Quantization};
use serde_json::json;
use tempfile::TempDir;

use crate::common::{kernel_sets, load, log_probabilities, options, whole, with_states};
use crate::generated::{Case, REFERENCES};

/// A model's answer, its digest and its numerics.
type Bits = (Vec<Vec<f32>>, Digest, Digest);

/// A model, and a cache that starts empty.
struct Site {
    model: TempDir,
    cache: TempDir,
    options: Options,
}

impl Site {
    fn of(case: &Case) -> Self {
        let kernels = kernel_sets().next().unwrap_or(Kernels::Arrays);
        let options = Options { quantization: Quantization::Int8, ..options(kernels) };
        Self { model: case.as_model(), cache: TempDir::new().unwrap(), options }
    }

    fn new() -> Self {
        Self::of(&REFERENCES.models["llama"])
    }

    fn start(&self) -> Bits {
        self.start_in(self.cache.path())
    }

    fn start_in(&self, folder: &Path) -> Bits {
        let (model, cache) = (self.model.path(), PackedCache { folder: folder.into(), is_of_downloads: false });
        bits(kvlodge_model::load_with_cache(model, &Config::read(model).unwrap(), &self.options, Some(&cache)).unwrap())
    }

    fn without_the_cache(&self) -> Bits {
        bits(load(self.model.path(), &self.options).unwrap())
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.cache.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().unwrap() == extension).collect()
    }

    #[track_caller]
    fn only(&self, extension: &str) -> PathBuf {
        let [file] = self.files(extension).try_into().unwrap();
        file
    }
}

fn bits(mut model: Model) -> Bits {
    let run = with_states(&model, whole(&REFERENCES.tokens[..9]));
    (log_probabilities(&mut model, run), model.digest, model.numerics)
}

fn flip_a_bit(path: &Path, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
}

#[test]
fn every_family_has_the_same_bits_from_the_cache_and_leaves_it_as_it_is() {
    let quantizations = [Quantization::Int8, Quantization::Int4];
    let cases = REFERENCES.models.iter().flat_map(|case| quantizations.map(|quantization| (case, quantization)));
    for ((name, case), quantization) in cases {
        let mut site = Site::of(case);
        site.options.quantization = quantization;
        let expected = site.without_the_cache();
        assert!(site.start() == expected, "{name} differs at the first start");
        // A matrix that was not read makes a new file, and this one's inode is not free for it.
        let written = File::open(site.only("packed")).unwrap();
        site.options.threads = 3;
        assert!(site.start() == expected, "{name} differs at the second");
        assert_eq!(site.only("packed").metadata().unwrap().ino(), written.metadata().unwrap().ino(), "{name}");
        assert_eq!(fs::read_dir(site.cache.path()).unwrap().count(), 2);
        assert_eq!(fs::read_dir(site.model.path()).unwrap().count(), 2);
    }
}

#[test]
fn weights_that_are_not_quantized_are_not_kept() {
    let mut site = Site::new();
    site.options.quantization = Quantization::None;
    site.start();
    assert_eq!(fs::read_dir(site.cache.path()).unwrap().count(), 0);
}

#[test]
fn a_damaged_file_changes_no_bit_and_is_made_again() {
    let site = Site::new();
    let expected = site.start();
    for file in ["packed", "digest"].map(|extension| site.only(extension)) {
        let intact = fs::read(&file).unwrap();
        let len = intact.len() as u64;
        let damages: [&dyn Fn(); 6] = [
            &|| flip_a_bit(&file, 0),
            &|| flip_a_bit(&file, len / 2),
            &|| flip_a_bit(&file, len - 1),
            &|| fs::write(&file, &intact[..intact.len() / 2]).unwrap(),
            &|| fs::write(&file, "").unwrap(),
            &|| fs::write(&file, vec![0; intact.len()]).unwrap(),
        ];
        for (index, damage) in damages.iter().enumerate() {
            damage();
            assert!(site.start() == expected, "damage {index} to {file:?} changes the answer");
            assert!(fs::read(&file).unwrap() == intact, "damage {index} to {file:?} stays");
        }
    }
}

#[test]
fn other_weights_quantizations_or_kernels_get_a_file_of_their_own_and_a_copy_does_not() {
    let mut site = Site::new();
    let first = site.start();
    let first_file = site.only("packed");
    site.model = REFERENCES.models["llama"].as_model();
    assert!(site.start() == first);
    assert_eq!(site.only("packed"), first_file);

    // In place and far from any tensor's start, with the time set back, as `rsync --inplace --times` does it.
    let weights = site.model.path().join("model.safetensors");
    let metadata = weights.metadata().unwrap();
    let header = u64::from_le_bytes(*fs::read(&weights).unwrap().first_chunk().unwrap());
    flip_a_bit(&weights, 8 + header + 4002);
    File::open(&weights).unwrap().set_modified(metadata.modified().unwrap()).unwrap();
    let edited = site.start();
    assert!(edited == site.without_the_cache() && edited.1 != first.1);

    // A file under another's name does not pass for it.
    let second_file = site.files("packed").into_iter().find(|file| *file != first_file).unwrap();
    let second_bytes = fs::read(&second_file).unwrap();
    fs::copy(&first_file, &second_file).unwrap();
    assert!(site.start() == edited && fs::read(&second_file).unwrap() == second_bytes);

    site.options.quantization = Quantization::Int4;
    assert!(site.start() == site.without_the_cache());
    assert_eq!(site.files("packed").len(), 3);
    if site.options.kernels != Kernels::Arrays {
        site.options.kernels = Kernels::Arrays;
        assert!(site.start() == site.without_the_cache());
        assert_eq!(site.files("packed").len(), 4);
    }
}

#[test]
fn the_four_files_that_were_used_last_stay() {
    let mut site = Site::new();
    let mut start = |version: u32| {
        // So that the order does not hang on how finely the file system tells time.
        for file in site.files("packed").into_iter().map(|path| File::open(path).unwrap()) {
            let modified: SystemTime = file.metadata().unwrap().modified().unwrap();
            file.set_modified(modified - Duration::from_secs(60)).unwrap();
        }
        let before = site.files("packed");
        site.model = REFERENCES.models["llama"].with(json!({"version": version})).as_model();
        site.start();
        let after = site.files("packed");
        (after.iter().any(|file| !before.contains(file)), after.len())
    };
    let starts = [1, 2, 3, 4, 1, 5, 1, 3, 2].map(&mut start);
    assert_eq!(starts.map(|(is_new, _)| is_new), [true, true, true, true, false, true, false, false, true]);
    assert_eq!(starts.map(|(_, files)| files), [1, 2, 3, 4, 4, 4, 4, 4, 4]);
}

#[test]
fn a_live_writer_is_left_to_it_and_a_dead_ones_file_is_removed() {
    let site = Site::new();
    let expected = site.start();
    let (whole, partial) = (site.only("packed"), site.only("packed").with_extension("other.partial"));
    fs::rename(&whole, &partial).unwrap();
    let writer = File::open(&partial).unwrap();
    writer.lock().unwrap();
    assert!(site.start() == expected);
    assert!(partial.exists() && !whole.exists());

    writer.unlock().unwrap();
    assert!(site.start() == expected);
    assert!(whole.exists() && site.files("partial").is_empty());
}

#[test]
fn starts_at_once_all_agree_and_leave_one_file() {
    for _ in 0..5 {
        let site = Site::new();
        let expected = site.without_the_cache();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert!(site.start() == expected));
            }
        });
        assert!(site.files("packed").len() == 1 && site.files("partial").is_empty());
    }
}

/// Permissions do not bind root, so a file in the folder's place stands for a volume that is read-only.
#[test]
fn a_cache_that_cannot_be_written_is_done_without() {
    let site = Site::new();
    let blocked = site.cache.path().join("blocked");
    fs::write(&blocked, "").unwrap();
    assert!(site.start_in(&blocked.join("packed")) == site.without_the_cache());
}
