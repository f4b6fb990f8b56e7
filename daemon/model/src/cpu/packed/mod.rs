//! Quantized weights that are kept on disk, so that a restart neither quantizes nor hashes the checkpoint again.
//!
//! `KEY.packed` has the matrices, and `STAMP.digest` the digest of the checkpoint whose files have that stamp.
//! Nothing here can fail a start: what is missing or damaged is computed, and what cannot be written is not kept.

mod file;
mod folder;

use std::io::{Read, Write};
use std::path::PathBuf;

use kvlodge_backend::Digest;
use kvlodge_checkpoint::{Checkpoint, Generated, Safetensors};
use kvlodge_kernels::Packing;

pub(super) use self::file::PackedFile;
use self::folder::Folder;
use super::weights::{Packer, packed_row};
use crate::decoder::Linear;
use crate::error::Result;
use crate::weights::{Loaded, Loader, StoredLinear, StoredWeights};

/// Enough for a rollout on two kinds of processor.
const MOST_PACKED_FILES: usize = 4;
const MOST_DIGESTS: usize = 64;
const PROBE_SHAPE: [usize; 2] = [64, 512];

/// Where quantized weights are kept between starts.
#[derive(Clone, Debug)]
pub struct PackedCache {
    pub folder: PathBuf,
    /// Whether the checkpoint's files are downloads, which are named by their content.
    pub is_of_downloads: bool,
}

/// The cache, for one checkpoint that is open.
pub(crate) struct Entry<'a> {
    cache: &'a PackedCache,
    files: &'a Safetensors,
    stamp: Digest,
    /// [`Safetensors::digest`].
    pub digest: Digest,
    /// Of the configuration.
    config: Digest,
}

impl PackedCache {
    pub(crate) fn entry<'a>(&'a self, files: &'a Safetensors, config: Digest) -> Result<Entry<'a>> {
        let stamp = files.stamp(self.is_of_downloads)?;
        let noted = self.noted_digest(&stamp);
        let digest = noted.map_or_else(|| files.digest(), Ok)?;
        let entry = Entry { cache: self, files, stamp, digest, config };
        if noted.is_none() && entry.is_unchanged() {
            _ = self.digests().remove(&name(&stamp));
            _ = self.digests().publish(&name(&stamp), |file| file.write_all(&note(&stamp, &digest)));
        }
        Ok(entry)
    }

    fn noted_digest(&self, stamp: &Digest) -> Option<Digest> {
        let mut noted = [0; 2 * size_of::<Digest>()];
        self.digests().open(&name(stamp))?.read_exact(&mut noted).ok()?;
        noted.first_chunk().copied().filter(|digest| note(stamp, digest) == noted)
    }

    fn digests(&self) -> Folder<'_> {
        Folder { path: &self.folder, extension: "digest", most: MOST_DIGESTS }
    }

    fn packed_files(&self) -> Folder<'_> {
        Folder { path: &self.folder, extension: "packed", most: MOST_PACKED_FILES }
    }
}

impl Entry<'_> {
    /// Packs only the matrices that the cache lacks, and then completes the cache.
    pub(super) fn load(&self, packing: Packing, stored: &StoredWeights, threads: usize) -> Result<Loaded<Packer>> {
        let key = self.key(packing, stored)?;
        let folder = self.cache.packed_files();
        let path = folder.file(&name(&key));

        let mut packer = Packer::new(packing, stored)?;
        packer.kept = folder.open(&name(&key)).map(|file| PackedFile::new(file, key, packing, stored)).transpose()?;
        let weights = stored.load(&packer, threads)?;
        let is_damaged = packer.kept.take().map(|kept| kept.is_damaged());
        if is_damaged == Some(false) {
            tracing::info!(file = %path.display(), "read the packed weights");
            return Ok(weights);
        }
        let mut removal = Ok(());
        if is_damaged == Some(true) {
            tracing::warn!(file = %path.display(), "the packed weights are damaged");
            removal = folder.remove(&name(&key));
        }
        if !self.is_unchanged() {
            return Ok(weights);
        }
        match removal.and_then(|()| folder.publish(&name(&key), |file| file::write(file, &key, &weights))) {
            Ok(true) => tracing::info!(file = %path.display(), "kept the packed weights"),
            Ok(false) => tracing::info!(file = %path.display(), "another daemon keeps the packed weights"),
            Err(error) => tracing::warn!(file = %path.display(), %error, "cannot keep the packed weights"),
        }
        Ok(weights)
    }

    /// What was read from files that changed meanwhile belongs to no digest.
    fn is_unchanged(&self) -> bool {
        self.files.stamp(self.cache.is_of_downloads).is_ok_and(|stamp| stamp == self.stamp)
    }

    /// Covers a packed probe and the place of every row, so that a change of layout shows even if no name changes.
    fn key(&self, packing: Packing, stored: &StoredWeights) -> Result<Digest> {
        let mut hasher = blake3::Hasher::new_derive_key("kvlodge packed weights 1");
        hasher.update(&self.digest).update(&self.config);
        hasher.update(format!("{} {packing:?}\n", env!("CARGO_PKG_VERSION")).as_bytes());
        hasher.update(&probe(packing)?);
        let mut previous = std::ptr::null();
        for matrix in stored.matrices_and_experts() {
            let names: Vec<_> = matrix.weights.iter().map(|weight| &weight.name).collect();
            hasher.update(format!("{names:?} {}\n", Packer::matrix_bytes(packing, &matrix)?).as_bytes());
            // A layer's experts all have their rows in the same places.
            if !std::ptr::eq(matrix.linear, previous) {
                let outputs = 0..matrix.linear.outputs();
                let places: Vec<_> = outputs.map(|row| packed_row(matrix.linear, matrix.output(row))).collect();
                hasher.update(bytemuck::cast_slice(&places));
            }
            previous = matrix.linear;
        }
        Ok(hasher.finalize().into())
    }
}

/// The hash of a generated matrix, packed as any other is.
fn probe(packing: Packing) -> Result<Digest> {
    let [outputs, inputs] = PROBE_SHAPE;
    let linear = Linear::new(inputs, [("probe".to_owned(), outputs)]);
    let stored = StoredLinear::new(&linear, vec![Generated.tensor("probe", &PROBE_SHAPE)?], Vec::new());
    let matrix = Packer::with_room(packing, Packer::matrix_bytes(packing, &stored)?)?.matrix(&stored)?;
    Ok(blake3::hash(bytemuck::cast_slice(matrix.words())).into())
}

/// A digest, and a hash that shows whether it is damaged.
fn note(stamp: &Digest, digest: &Digest) -> Vec<u8> {
    [*digest, blake3::keyed_hash(stamp, digest).into()].concat()
}

fn name(key: &Digest) -> String {
    blake3::Hash::from(*key).to_hex()[..32].to_owned()
}
