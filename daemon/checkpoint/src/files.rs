//! Safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};

use crate::tensor::{Data, StoredTensor};
use crate::{Checkpoint, ConfigJson, Error, Result};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
/// Of each tensor.
const STAMPED_BYTES: usize = 1024;

pub(crate) struct Shard {
    pub path: PathBuf,
    file: File,
    data_start: u64,
}

impl Shard {
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, self.data_start + offset).map_err(|error| Error::new(&self.path, error))
    }
}

pub struct Safetensors {
    /// The file to blame for a tensor that is missing.
    path: PathBuf,
    shards: Vec<Shard>,
    /// Each with the number of its shard.
    tensors: BTreeMap<String, (usize, TensorInfo)>,
}

impl Safetensors {
    pub fn of_model(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join(SINGLE_FILE), folder.join(INDEX_FILE));
        if single.exists() {
            return Self::single(&single);
        }
        if !index.exists() {
            let problem = format!("has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors weights are supported");
            return Err(Error::new(folder, problem));
        }
        let listing = ConfigJson::read(&index)?;
        let names: BTreeSet<_> = listing.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
        if let Some(name) = names.iter().find(|name| name.contains('/')) {
            return Err(listing.error("weight_map", &format!("names {name:?}, which is not in the model's folder")));
        }
        Self::open(&index, names.iter().map(|name| folder.join(name)))
    }

    pub fn single(path: &Path) -> Result<Self> {
        Self::open(path, [path.to_owned()])
    }

    fn open(path: &Path, shards: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut files = Self { path: path.into(), shards: Vec::new(), tensors: BTreeMap::new() };
        for path in shards {
            let mut file = File::open(&path).map_err(|error| Error::new(&path, error))?;
            let (data_start, metadata) = read_header(&mut file).map_err(|error| Error::new(&path, error))?;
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
    pub fn digest(&self) -> Result<[u8; 32]> {
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; 1 << 18];
        for name in self.names() {
            let tensor = self.find(name)?;
            hasher.update(format!("{name:?} {} {:?}\n", tensor.encoding, tensor.shape).as_bytes());
            for start in (0..tensor.bytes()).step_by(buffer.len()) {
                let len = buffer.len().min(tensor.bytes() - start);
                tensor.read_bytes(start, &mut buffer[..len])?;
                hasher.update(&buffer[..len]);
            }
        }
        Ok(hasher.finalize().into())
    }

    /// Changes when a file is written to, replaced or copied, and takes far less time than [`Self::digest`].
    ///
    /// Kubernetes can set a volume's owner at every mount, which moves the time of an inode's last change. That time is
    /// left out if the files are `named_by_content`. Elsewhere it shows a write that set the other time back.
    pub fn stamp(&self, named_by_content: bool) -> Result<[u8; 32]> {
        let mut hasher = blake3::Hasher::new();
        for Shard { path, file, .. } in &self.shards {
            let metadata = file.metadata().map_err(|error| Error::new(path, error))?;
            let modified = (metadata.mtime(), metadata.mtime_nsec());
            let changed = (!named_by_content).then_some((metadata.ctime(), metadata.ctime_nsec()));
            let described = (path.canonicalize().ok(), metadata.ino(), metadata.len(), modified, changed);
            hasher.update(format!("{described:?}\n").as_bytes());
        }
        // In an image, files that differ can agree in all of that.
        let mut buffer = [0; STAMPED_BYTES];
        for name in self.names() {
            let tensor = self.find(name)?;
            let start = &mut buffer[..STAMPED_BYTES.min(tensor.bytes())];
            tensor.read_bytes(0, start)?;
            hasher.update(name.as_bytes()).update(start);
        }
        Ok(hasher.finalize().into())
    }

    pub(crate) fn find(&self, name: &str) -> Result<StoredTensor<'_>> {
        let missing = || Error::new(&self.path, format!("the tensor {name} is missing"));
        let (shard, info) = self.tensors.get(name).ok_or_else(missing)?;
        let (start, _) = info.data_offsets;
        Ok(StoredTensor::new(name, &info.shape, info.dtype, Data::File(&self.shards[*shard]), start as u64))
    }
}

impl Checkpoint for Safetensors {
    fn has_optional(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let tensor = self.find(name)?;
        if tensor.shape != shape {
            return Err(tensor.error(&format!("has shape {:?}, but the configuration needs {shape:?}", tensor.shape)));
        }
        Ok(tensor)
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
    if length.starts_with(b"GGUF") {
        return Err("this is a GGUF file; only safetensors weights are supported".into());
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
