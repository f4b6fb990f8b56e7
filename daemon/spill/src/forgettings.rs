//! The files that remember forgettings: one for each tenant, in a folder beside a daemon's blocks.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use kvlodge_cache::{Alias, Forgetting, Forgettings, LATEST_TIMESTAMP, TenantRecord, Timestamp};

use crate::folder;

const FOLDER: &str = "forgotten";
const UNFINISHED: &str = "unfinished";
const MAGIC: &[u8] = b"kvlodge forgot 1";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What all daemons on the volume have been told, and what must be erased from the subfolder `own`.
pub fn load(volume: &Path, own: &Path) -> io::Result<(Forgettings, Vec<Forgetting>)> {
    let mut forgettings = Forgettings::default();
    let mut to_erase = Vec::new();
    // A file is written after its blocks are removed, so what it no longer names is gone from its own subfolder.
    for record in read_all(own)? {
        forgettings.merge(&record);
        to_erase.extend(record.forgettings());
    }
    for other in folder::subfolders(volume)?.iter().filter(|path| *path != own) {
        for record in read_all(other)? {
            to_erase.extend(forgettings.merge(&record));
        }
    }
    Ok((forgettings, to_erase))
}

fn read_all(subfolder: &Path) -> io::Result<Vec<TenantRecord>> {
    let mut records = Vec::new();
    for path in folder::list(&subfolder.join(FOLDER))? {
        let file = folder::read_up_to(&path, usize::MAX, |len| len <= MAX_FILE_BYTES)?;
        records.extend(file.and_then(|file| decode(&file)));
    }
    Ok(records)
}

/// Synced, unlike a block: after a power cut, the records remove whatever files have come back.
pub fn save(subfolder: &Path, records: &[TenantRecord]) -> io::Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    let folder = subfolder.join(FOLDER);
    DirBuilder::new().recursive(true).mode(0o770).create(&folder)?;
    let unfinished = folder.join(UNFINISHED);
    for record in records {
        let mut file = File::create(&unfinished)?;
        file.write_all(&encode(record))?;
        file.sync_all()?;
        fs::rename(&unfinished, folder.join(hex::encode(record.tenant)))?;
    }
    File::open(&folder)?.sync_all()?;
    File::open(subfolder)?.sync_all()
}

/// The tenants that have a file.
pub fn saved(subfolder: &Path) -> io::Result<HashSet<Alias>> {
    let tenant = |path: &Path| hex::FromHex::from_hex(path.file_name()?.as_encoded_bytes()).ok();
    Ok(folder::list(&subfolder.join(FOLDER))?.iter().filter_map(|path| tenant(path)).collect())
}

pub fn remove(subfolder: &Path, tenant: &Alias) -> io::Result<()> {
    folder::remove(&subfolder.join(FOLDER).join(hex::encode(tenant)))
}

fn encode(record: &TenantRecord) -> Vec<u8> {
    let mut file = [MAGIC, &record.tenant, &[record.is_listed.into()]].concat();
    file.extend(record.all.to_le_bytes());
    file.extend(record.dropped.to_le_bytes());
    for (owner, until) in &record.owners {
        file.extend(owner);
        file.extend(until.to_le_bytes());
    }
    let checksum = blake3::hash(&file);
    file.extend(checksum.as_bytes());
    file
}

/// `None` for a damaged or foreign file.
fn decode(file: &[u8]) -> Option<TenantRecord> {
    let (content, checksum) = file.split_last_chunk::<{ blake3::OUT_LEN }>()?;
    if blake3::hash(content) != *checksum {
        return None;
    }
    let mut rest = content.strip_prefix(MAGIC)?;
    let tenant = take(&mut rest)?;
    let is_listed = take(&mut rest)? == [1];
    let all = Timestamp::from_le_bytes(take(&mut rest)?);
    let dropped = Timestamp::from_le_bytes(take(&mut rest)?);
    let mut record = TenantRecord { tenant, is_listed, all, dropped, ..TenantRecord::default() };
    while !rest.is_empty() {
        let owner = take(&mut rest)?;
        record.add(Some(owner), Timestamp::from_le_bytes(take(&mut rest)?));
    }
    // The clocks of all replicas follow it, and must have room to count on.
    (record.latest() < LATEST_TIMESTAMP / 2).then_some(record)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
