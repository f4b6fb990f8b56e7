//! Safetensors files, read a band of rows at a time so that loading never holds a second copy of the weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::f16;
use half::slice::HalfFloatSliceExt;
use kvlodge_backend::Digest;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::error::{Error, Result};
use crate::settings::Settings;

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

/// Named tensors: a model's files, or generated ones.
pub(crate) trait Source: Sync {
    /// Fails unless the tensor exists with this shape.
    fn check(&self, name: &str, shape: &[usize]) -> Result<()>;

    /// Fills `out` with a checked tensor's values from number `first` on.
    fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()>;

    fn whole(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.check(name, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        self.read(name, 0, &mut values)?;
        Ok(values)
    }

    /// Gives a matrix as consecutive bands of [`band_rows`] rows, each with the number of its first row.
    fn bands(&self, name: &str, shape: [usize; 2], take: &mut dyn FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        self.check(name, &shape)?;
        let [rows, columns] = shape;
        let mut band = Vec::new();
        for first in (0..rows).step_by(band_rows(columns)) {
            band.resize(band_rows(columns).min(rows - first) * columns, 0.0);
            self.read(name, first * columns, &mut band)?;
            take(first, &band)?;
        }
        Ok(())
    }
}

/// As many rows as stay in a core's own cache.
pub(crate) fn band_rows(columns: usize) -> usize {
    (131_072 / columns).next_multiple_of(32).max(32)
}

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
}

pub(crate) struct Files {
    /// The file to blame for a tensor that is missing.
    path: PathBuf,
    shards: Vec<Shard>,
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

impl Files {
    pub fn of_model(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join(SINGLE_FILE), folder.join(INDEX_FILE));
        if single.exists() {
            return Self::single(&single);
        }
        if !index.exists() {
            let problem = format!("has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors weights are supported");
            return Err(Error::file(folder, problem));
        }
        let settings = Settings::read(&index)?;
        let names: BTreeSet<_> = settings.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
        if let Some(name) = names.iter().find(|name| name.contains('/')) {
            return Err(settings.error("weight_map", &format!("names {name:?}, which is not in the model's folder")));
        }
        Self::open(&index, names.iter().map(|name| folder.join(name)))
    }

    pub fn single(path: &Path) -> Result<Self> {
        Self::open(path, [path.to_owned()])
    }

    fn open(path: &Path, shards: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut files = Self { path: path.into(), shards: Vec::new(), tensors: BTreeMap::new() };
        for path in shards {
            let mut file = File::open(&path).map_err(|error| Error::file(&path, error))?;
            let (data_start, metadata) = read_header(&mut file).map_err(|error| Error::file(&path, error))?;
            for (name, info) in metadata.tensors() {
                files.tensors.insert(name, (files.shards.len(), info.clone()));
            }
            files.shards.push(Shard { path, file, data_start });
        }
        Ok(files)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Covers every tensor's name, type, shape and bytes, and not how they are divided into files.
    pub fn digest(&self) -> Result<Digest> {
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; 1 << 18];
        for (name, (_, info)) in &self.tensors {
            hasher.update(format!("{name:?} {} {:?}\n", info.dtype, info.shape).as_bytes());
            let len = info.data_offsets.1 - info.data_offsets.0;
            for offset in (0..len).step_by(buffer.len()) {
                let piece = buffer.len().min(len - offset);
                self.read_bytes(name, offset, &mut buffer[..piece])?;
                hasher.update(&buffer[..piece]);
            }
        }
        Ok(hasher.finalize().into())
    }

    fn find(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let missing = || Error::file(&self.path, format!("the tensor {name} is missing"));
        let (shard, info) = self.tensors.get(name).ok_or_else(missing)?;
        Ok((&self.shards[*shard], info))
    }

    fn read_bytes(&self, name: &str, offset: usize, out: &mut [u8]) -> Result<()> {
        let (shard, info) = self.find(name)?;
        let offset = shard.data_start + (info.data_offsets.0 + offset) as u64;
        shard.file.read_exact_at(out, offset).map_err(|error| Error::file(&shard.path, error))
    }
}

impl Source for Files {
    fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        let (shard, info) = self.find(name)?;
        let problem = if !matches!(info.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            format!("the tensor {name} has type {}; only BF16, F16 and F32 are supported", info.dtype)
        } else if info.shape != shape {
            format!("the tensor {name} has shape {:?}, but the configuration needs {shape:?}", info.shape)
        } else {
            return Ok(());
        };
        Err(Error::file(&shard.path, problem))
    }

    fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        let (shard, info) = self.find(name)?;
        if info.dtype == Dtype::F32 {
            self.read_bytes(name, first * 4, bytemuck::cast_slice_mut(out))?;
        } else {
            let mut halves = vec![0u16; out.len()];
            self.read_bytes(name, first * 2, bytemuck::cast_slice_mut(&mut halves))?;
            if info.dtype == Dtype::F16 {
                bytemuck::cast_slice::<_, f16>(&halves).convert_to_f32_slice(out);
            } else {
                out.iter_mut().zip(halves).for_each(|(value, bits)| *value = f32::from_bits(u32::from(bits) << 16));
            }
        }
        // Without an early exit, this loop runs on vectors.
        if out.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Ok(());
        }
        Err(Error::file(&shard.path, format!("the tensor {name} holds a value that is not a finite number")))
    }
}

/// Returns where the tensors' data starts, and what it holds.
fn read_header(file: &mut File) -> Result<(u64, Metadata), Box<dyn std::error::Error>> {
    let size = file.metadata()?.len();
    let truncated = |needed: u64| format!("the file is truncated: it has {size} bytes and needs at least {needed}");
    if size < 8 {
        return Err(truncated(8).into());
    }
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    if length.starts_with(b"version ") {
        return Err("this is a Git LFS pointer, not the weights; run `git lfs pull`".into());
    }
    let length = u64::from_le_bytes(length);
    if length > LARGEST_HEADER {
        return Err("this is not a safetensors file".into());
    }
    let data_start = 8 + length;
    if size < data_start {
        return Err(truncated(data_start).into());
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| format!("the safetensors header is invalid: {error}"))?;
    let needed = data_start.saturating_add(metadata.data_len() as u64);
    match size.cmp(&needed) {
        std::cmp::Ordering::Less => Err(truncated(needed).into()),
        std::cmp::Ordering::Equal => Ok((data_start, metadata)),
        std::cmp::Ordering::Greater => Err(format!("the file has {size} bytes, but its header says {needed}").into()),
    }
}
