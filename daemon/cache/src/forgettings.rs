//! What is remembered of calls to forget, so that nothing older comes back from a peer or a disk.
//!
//! All that a request leaves behind carries the time of its arrival, and a forgetting covers only what is older than
//! itself. So replicas can tell each other their records in any order, and any number of times.

use std::collections::BTreeMap;

use kvlodge_backend::Digest;

use crate::{Tenant, Terms};

/// Of one tenant. Earlier ones leave only [`TenantRecord::dropped`].
const MAX_OWNERS: usize = 256;
/// Listed and unlisted ones each: twice as many as a replica admits at once.
const MAX_TENANTS: usize = 4000;

/// Microseconds since 1970, by a hybrid logical clock. Zero is before everything.
pub type Timestamp = u64;
/// The most that a replica believes of another's clock, which leaves room to count on.
pub const LATEST_TIMESTAMP: Timestamp = 1 << 62;

/// A keyed hash that stands for a tenant or an owner, and reveals no name and no salt.
pub type Alias = [u8; 16];

impl Terms {
    pub fn alias(&self, tenant: &Tenant) -> Alias {
        let (kind, name) = tenant.spelled();
        shortened(blake3::Hasher::new_keyed(&self.salt).update(b"spill alias").update(&[kind]).update(name))
    }

    pub fn owner_alias(&self, tenant: &Tenant, cache_salt: Option<&str>) -> Alias {
        owner_alias(&self.owner(tenant, &hash_cache_salt(cache_salt)))
    }

    pub(crate) fn owner(&self, tenant: &Tenant, cache_salt: &Digest) -> Digest {
        let (kind, name) = tenant.spelled();
        // Only the last part varies in length, so no two inputs run together.
        let mut owner = blake3::Hasher::new_keyed(&self.salt);
        owner.update(b"kvlodge owner").update(&[kind]).update(cache_salt).update(name).finalize().into()
    }
}

pub(crate) fn hash_cache_salt(cache_salt: Option<&str>) -> Digest {
    cache_salt.map_or([0; 32], |salt| blake3::hash(salt.as_bytes()).into())
}

pub fn owner_alias(owner: &Digest) -> Alias {
    shortened(blake3::Hasher::new_keyed(owner).update(b"owner alias"))
}

fn shortened(hasher: &blake3::Hasher) -> Alias {
    let hash = hasher.finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// Whose request left something behind, and when that request arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Provenance {
    pub tenant: Alias,
    pub owner: Alias,
    pub arrived: Timestamp,
}

impl Provenance {
    /// No forgetting covers it.
    pub(crate) const NONE: Self = Self { tenant: [0; 16], owner: [0; 16], arrived: Timestamp::MAX };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forgetting {
    pub tenant: Alias,
    /// `None` is all of the tenant's.
    pub owner: Option<Alias>,
    pub until: Timestamp,
}

impl Forgetting {
    pub fn covers(&self, provenance: &Provenance) -> bool {
        let is_theirs = provenance.tenant == self.tenant && self.owner.is_none_or(|owner| owner == provenance.owner);
        is_theirs && provenance.arrived < self.until
    }
}

/// One tenant's forgettings. It is always told whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TenantRecord {
    pub tenant: Alias,
    pub is_listed: bool,
    /// When it last forgot everything.
    pub all: Timestamp,
    /// When it last forgot each owner since.
    pub owners: BTreeMap<Alias, Timestamp>,
    /// The latest forgetting whose owner is no longer remembered. Whoever missed it must assume that it was anyone's.
    pub dropped: Timestamp,
}

impl TenantRecord {
    pub fn add(&mut self, owner: Option<Alias>, until: Timestamp) {
        let time = match owner {
            Some(owner) => self.owners.entry(owner).or_default(),
            None => &mut self.all,
        };
        *time = until.max(*time);
    }

    /// What this owner left before this time is known to be forgotten.
    pub fn surely_until(&self, owner: &Alias) -> Timestamp {
        self.owners.get(owner).map_or(self.all, |until| self.all.max(*until))
    }

    pub fn latest(&self) -> Timestamp {
        self.owners.values().copied().fold(self.all.max(self.dropped), Timestamp::max)
    }

    /// Each that it still names.
    pub fn forgettings(&self) -> impl Iterator<Item = Forgetting> {
        let tenant = self.tenant;
        let all = (self.all > 0).then_some(Forgetting { tenant, owner: None, until: self.all });
        let owners =
            self.owners.iter().map(move |(owner, until)| Forgetting { tenant, owner: Some(*owner), until: *until });
        all.into_iter().chain(owners)
    }

    fn merge(&mut self, other: &Self) -> Vec<Forgetting> {
        let is_new = |forgetting: &Forgetting| {
            let known = forgetting.owner.map_or(self.all, |owner| self.surely_until(&owner));
            forgetting.until > known && (forgetting.owner.is_none() || forgetting.until != self.dropped)
        };
        let mut new: Vec<_> = other.forgettings().filter(is_new).collect();
        // Whoever told this replica of that forgetting told it of all earlier ones too.
        let has_seen_dropped =
            other.dropped <= self.dropped.max(self.all) || self.owners.values().any(|until| *until == other.dropped);
        for forgetting in &new {
            self.add(forgetting.owner, forgetting.until);
        }
        if !has_seen_dropped {
            new.push(Forgetting { tenant: self.tenant, owner: None, until: other.dropped });
        }
        self.dropped = self.dropped.max(other.dropped);
        self.trim();
        new
    }

    fn trim(&mut self) {
        let mut times: Vec<_> = self.owners.values().copied().filter(|until| *until > self.all).collect();
        times.sort_unstable();
        if let Some(newest_excess) = times.iter().rev().nth(MAX_OWNERS) {
            self.dropped = self.dropped.max(*newest_excess);
        }
        let floor = self.all.max(self.dropped);
        self.owners.retain(|_, until| *until > floor);
    }
}

#[derive(Default)]
pub struct Forgettings {
    tenants: BTreeMap<Alias, Entry>,
    version: u64,
}

struct Entry {
    record: TenantRecord,
    latest: Timestamp,
    /// Of its last change.
    version: u64,
}

impl Forgettings {
    /// Returns what must now be erased.
    pub fn merge(&mut self, told: &TenantRecord) -> Vec<Forgetting> {
        let known = self.get(&told.tenant);
        let blank = || TenantRecord { tenant: told.tenant, is_listed: told.is_listed, ..TenantRecord::default() };
        let mut record = known.cloned().unwrap_or_else(blank);
        let new = record.merge(told);
        if known == Some(&record) {
            return new;
        }
        let is_first = known.is_none();
        self.version += 1;
        self.tenants.insert(told.tenant, Entry { latest: record.latest(), record, version: self.version });
        if is_first {
            self.drop_excess_tenant(told.is_listed);
        }
        new
    }

    fn drop_excess_tenant(&mut self, is_listed: bool) {
        let alike = || self.tenants.values().filter(|entry| entry.record.is_listed == is_listed);
        if alike().count() > MAX_TENANTS
            && let Some((_, oldest)) = alike().map(|entry| (entry.latest, entry.record.tenant)).min()
        {
            self.tenants.remove(&oldest);
        }
    }

    pub fn get(&self, tenant: &Alias) -> Option<&TenantRecord> {
        self.tenants.get(tenant).map(|entry| &entry.record)
    }

    /// What this owner left before this time may have been forgotten.
    pub fn until(&self, provenance: &Provenance) -> Timestamp {
        self.get(&provenance.tenant).map_or(0, |record| record.surely_until(&provenance.owner).max(record.dropped))
    }

    pub fn may_cover(&self, provenance: &Provenance) -> bool {
        provenance.arrived < self.until(provenance)
    }

    /// Counts the changes, from zero.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn changed_since(&self, version: u64) -> impl Iterator<Item = &TenantRecord> {
        self.tenants.values().filter(move |entry| entry.version > version).map(|entry| &entry.record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alias(number: usize) -> Alias {
        (number as u128).to_le_bytes()
    }

    /// As a call does. The owner's number is the time.
    fn forget(forgettings: &mut Forgettings, tenant: usize, owner: usize) -> TenantRecord {
        let blank = TenantRecord { tenant: alias(tenant), is_listed: tenant < 2, ..TenantRecord::default() };
        let mut record = forgettings.get(&blank.tenant).cloned().unwrap_or(blank);
        record.add(Some(alias(owner)), owner as Timestamp);
        let expected = Forgetting { tenant: alias(tenant), owner: Some(alias(owner)), until: owner as Timestamp };
        assert_eq!(forgettings.merge(&record), [expected]);
        record
    }

    #[test]
    fn only_a_replica_that_missed_a_dropped_forgetting_erases_more_than_was_asked() {
        let [mut caller, mut present, mut absent] = [(); 3].map(|()| Forgettings::default());
        for owner in 1..=MAX_OWNERS + 10 {
            let record = forget(&mut caller, 0, owner);
            assert_eq!(present.merge(&record).len(), 1);
            assert_eq!(present.merge(caller.get(&alias(0)).unwrap()), []);
        }
        let record = caller.get(&alias(0)).unwrap();
        assert_eq!((record.owners.len(), record.dropped), (MAX_OWNERS, 10));
        assert!(absent.merge(record).contains(&Forgetting { tenant: alias(0), owner: None, until: 10 }));
        assert!(absent.may_cover(&Provenance { tenant: alias(0), owner: alias(3), arrived: 2 }));

        let version = absent.version();
        assert_eq!((absent.merge(record), absent.version(), absent.get(&alias(0))), (vec![], version, Some(record)));
    }

    #[test]
    fn no_flood_of_calls_or_of_unlisted_tenants_pushes_out_a_listed_tenants_record() {
        let mut forgettings = Forgettings::default();
        let kept = forget(&mut forgettings, 0, 1);
        for number in 2..MAX_TENANTS + 100 {
            forget(&mut forgettings, 1, number);
            forget(&mut forgettings, number, number);
        }
        assert_eq!(forgettings.get(&alias(0)), Some(&kept));
        assert_eq!(forgettings.changed_since(0).count(), 2 + MAX_TENANTS);
        assert!(forgettings.get(&alias(2)).is_none());
    }
}
