//! The input damages the files of a spill, three bytes at a time: a file, a place, and the bits to flip there. A place
//! past the end changes the file's length.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use futures::StreamExt;
use kvlodge_cache::{BlockMeta, Name, Policy, Tenant, Terms};
use kvlodge_engine::{Supplier, Tier, Wanted};
use kvlodge_spill::{Config, Spill};

const BLOCKS: u8 = 4;
const BLOCK_BYTES: usize = 32;
const DISK_BYTES: u64 = BLOCKS as u64 * 4096;
const OWNER: [u8; 32] = [9; 32];
const ADAPTER: [u8; 32] = [7; 32];
const TERMS: Terms = Terms { salt: [1; 32], guaranteed_blocks: 1, limit_blocks: BLOCKS as usize, ttl: None };

/// Each block's path in the volume, and its file.
static WRITTEN: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let volume = tempfile::tempdir().unwrap();
    store(&open(volume.path()), 0..BLOCKS);
    let paths = (0..BLOCKS).map(|number| PathBuf::from(format!("replica-0/{}.block", hex::encode([number; 16]))));
    paths.map(|path| (path.clone(), fs::read(volume.path().join(path)).unwrap())).collect()
});

pub fn check(input: &[u8]) {
    let mut files = WRITTEN.clone();
    for &[number, place, bits] in input.as_chunks().0 {
        let (_, file) = &mut files[usize::from(number % BLOCKS)];
        match file.get_mut(usize::from(place)) {
            Some(byte) => *byte ^= bits,
            None => file.resize(bits.into(), 0),
        }
    }
    let volume = tempfile::tempdir().unwrap();
    fs::create_dir(volume.path().join("replica-0")).unwrap();
    files.iter().for_each(|(path, file)| fs::write(volume.path().join(path), file).unwrap());

    let spill = open(volume.path());
    let (intact, damaged): (Vec<u8>, _) =
        (0..BLOCKS).partition(|number| files[usize::from(*number)] == WRITTEN[usize::from(*number)]);
    for number in intact {
        assert_eq!(fetch(&spill, number), [[number; BLOCK_BYTES]]);
    }
    // A header is not verified until its block is read, so eviction meets the damaged ones first.
    store(&spill, BLOCKS..BLOCKS + 2);
    assert!(spill.used_bytes() <= DISK_BYTES);
    for number in damaged {
        assert!(fetch(&spill, number).is_empty(), "a damaged block was read");
    }
}

fn open(volume: &Path) -> Spill {
    let pool_blocks = BLOCKS.into();
    let config =
        Config { volume, bytes: DISK_BYTES, numerics: [3; 32], block_bytes: BLOCK_BYTES, pool_blocks, step_blocks: 1 };
    let spill = Spill::open(&config).unwrap();
    let unlisted = Some(Terms { ttl: Some(Duration::from_secs(365 * 24 * 3600)), ..TERMS });
    let tenants = vec![("a".into(), TERMS)];
    spill.set_policy(&Policy { tenants, unlisted, adapters: vec![ADAPTER], ..Policy::default() });
    spill
}

fn store(spill: &Spill, numbers: std::ops::Range<u8>) {
    for number in numbers {
        let tenant = if number % 2 == 0 { Tenant::Listed("a".into()) } else { Tenant::Unlisted("b".into()) };
        let (name, adapter, depth) = (Name([number; 16]), (number == 2).then_some(ADAPTER), number.into());
        let (salt_mark, idle) = (TERMS.salt_mark(), Duration::ZERO);
        spill.store(
            BlockMeta { name, tenant, salt_mark, owner: OWNER, adapter, depth, idle },
            vec![number; BLOCK_BYTES],
        );
    }
    spill.settle();
}

fn fetch(spill: &Spill, number: u8) -> Vec<Vec<u8>> {
    let offer = spill.offer(&Wanted { owner: &OWNER, names: &[Name([number; 16])], depth: 0, pace: Duration::MAX });
    offer.map_or(Vec::new(), |offer| futures::executor::block_on(offer.supply.collect()))
}
