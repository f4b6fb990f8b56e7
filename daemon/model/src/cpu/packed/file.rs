//! A file of packed weights: each matrix's words and then their CRC-32, in the order of the stored matrices.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use kvlodge_backend::Digest;
use kvlodge_kernels::{Matrix, Packing};

use crate::cpu::Packer;
use crate::decoder::Linear;
use crate::error::Result;
use crate::weights::{Loaded, StoredWeights};

/// Stays in a core's own cache until it is summed.
const CHUNK_BYTES: usize = 256 << 10;

pub(crate) struct PackedFile {
    file: File,
    key: Digest,
    /// By the address of a product's description, where it starts. Experts share a description.
    offsets: HashMap<usize, Vec<u64>>,
    is_damaged: AtomicBool,
}

impl PackedFile {
    pub(super) fn new(file: File, key: Digest, packing: Packing, stored: &StoredWeights) -> Result<Self> {
        let mut offsets = HashMap::<_, Vec<_>>::new();
        let mut offset = 0;
        for matrix in stored.matrices_and_experts() {
            offsets.entry(address(matrix.linear)).or_default().push(offset);
            offset += (Packer::matrix_bytes(packing, &matrix)? + size_of::<u32>()) as u64;
        }
        Ok(Self { file, key, offsets, is_damaged: false.into() })
    }

    /// Fills a matrix of zeros, and says whether it could. Otherwise the zeros stay.
    pub fn restore(&self, linear: &Linear, expert: usize, matrix: &mut Matrix) -> bool {
        let bytes = bytemuck::cast_slice_mut(matrix.words_mut());
        let is_intact = self.read(self.offsets[&address(linear)][expert], bytes).unwrap_or(false);
        if !is_intact {
            bytes.fill(0);
            self.is_damaged.store(true, Ordering::Relaxed);
        }
        is_intact
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    fn read(&self, mut offset: u64, bytes: &mut [u8]) -> io::Result<bool> {
        let mut checksum = checksum(&self.key, offset);
        for chunk in bytes.chunks_mut(CHUNK_BYTES) {
            self.file.read_exact_at(chunk, offset)?;
            checksum.update(chunk);
            offset += chunk.len() as u64;
        }
        let mut written = [0; size_of::<u32>()];
        self.file.read_exact_at(&mut written, offset)?;
        Ok(written == checksum.finalize().to_le_bytes())
    }
}

pub(super) fn write(file: &mut File, key: &Digest, weights: &Loaded<Packer>) -> io::Result<()> {
    let experts = weights.experts.iter().flat_map(|layer| layer.experts.gate_up.iter().chain(&layer.experts.down));
    let mut offset = 0;
    for matrix in weights.matrices().chain(experts) {
        let bytes: &[u8] = bytemuck::cast_slice(matrix.words());
        let mut checksum = checksum(key, offset);
        for chunk in bytes.chunks(CHUNK_BYTES) {
            checksum.update(chunk);
            file.write_all(chunk)?;
        }
        file.write_all(&checksum.finalize().to_le_bytes())?;
        offset += (bytes.len() + size_of::<u32>()) as u64;
    }
    Ok(())
}

/// It starts from the key and the offset, so that a matrix from another file or place does not pass.
fn checksum(key: &Digest, offset: u64) -> crc32fast::Hasher {
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(key);
    checksum.update(&offset.to_le_bytes());
    checksum
}

fn address(linear: &Linear) -> usize {
    std::ptr::from_ref(linear).addr()
}
