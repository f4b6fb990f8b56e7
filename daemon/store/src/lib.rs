//! The responses that a replica keeps in memory, for its tenants to get and continue. No I/O or clock.

mod conversations;
mod id;
mod messages;
mod shelf;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kvlodge_cache::{Forgetting, Provenance};
use parking_lot::Mutex;

pub use self::id::{is_id_of, new_id};
use self::messages::salt_mark;
pub use self::messages::{Account, Batch, Draft, Excerpt, Found, Json, Key, Part, Query, Salt};
use self::shelf::Shelf;

pub const MAX_TENANT_BYTES: usize = 32 << 20;
pub const MAX_REPLICA_BYTES: usize = 256 << 20;
/// As long as OpenAI keeps one. Tenants that never return would otherwise fill a replica for good.
const LONGEST_TTL: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Default)]
pub struct Policy {
    pub tenants: HashMap<String, Terms>,
    pub unlisted: Option<Terms>,
}

pub struct Terms {
    pub salt: Salt,
    pub ttl: Option<Duration>,
}

impl Policy {
    /// `None` if the tenant is not admitted, or has another salt.
    fn ttl(&self, account: &Account) -> Option<Duration> {
        let terms = match (account.is_listed, self.tenants.get(&account.tenant)) {
            (true, Some(terms)) => terms,
            (false, None) => self.unlisted.as_ref()?,
            _ => return None,
        };
        (salt_mark(&terms.salt) == account.salt_mark).then(|| terms.ttl.unwrap_or(LONGEST_TTL).min(LONGEST_TTL))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    pub responses: usize,
    pub bytes: usize,
}

/// It takes nothing until it has a policy.
#[derive(Default)]
pub struct Store(Mutex<State>);

#[derive(Default)]
struct State {
    policy: Policy,
    shelves: HashMap<Account, Shelf>,
    bytes: usize,
}

impl Store {
    /// What has expired under the policy before stays expired.
    pub fn set_policy(&self, policy: Policy, now: Instant) {
        let mut state = self.0.lock();
        state.sweep(now);
        state.policy = policy;
        state.sweep(now);
    }

    /// Frees what has expired, which is not found even before that.
    pub fn sweep(&self, now: Instant) {
        self.0.lock().sweep(now);
    }

    /// Refuses a batch that the policy does not admit, or that alone is over a tenant's limit.
    ///
    /// `is_forgotten` is asked under the lock, so whatever it lets in, a later [`Self::forget`] finds.
    pub fn insert(&self, mut batch: Batch, now: Instant, is_forgotten: impl Fn(&Provenance) -> bool) -> bool {
        if batch.bytes() > MAX_TENANT_BYTES {
            return false;
        }
        let account = batch.account.clone();
        let mut state = self.0.lock();
        batch.responses.retain(|(response, _)| !is_forgotten(&response.provenance));
        state.with_shelf(&account, now, |shelf| shelf.insert(batch, now)).is_some()
    }

    pub fn forget(&self, forgetting: &Forgetting, now: Instant) {
        let mut state = self.0.lock();
        state.shelves.values_mut().for_each(|shelf| shelf.forget(forgetting));
        state.sweep(now);
    }

    pub fn find(&self, query: &Query, now: Instant) -> Found {
        let find = |shelf: &mut Shelf| {
            query.ids.iter().filter_map(|id| Some((id.clone(), shelf.find(id, query.part, now)?))).collect()
        };
        self.0.lock().with_shelf(&query.account, now, find).unwrap_or_default()
    }

    /// Says whether it was here. For a minute it is not taken from a peer either.
    pub fn delete(&self, account: &Account, id: &str, now: Instant) -> bool {
        self.0.lock().with_shelf(account, now, |shelf| shelf.delete(id, now)).unwrap_or(false)
    }

    pub fn holdings(&self, account: &Account) -> Holdings {
        let of = |shelf: &Shelf| Holdings { responses: shelf.responses(), bytes: shelf.bytes() };
        self.0.lock().shelves.get(account).map(of).unwrap_or_default()
    }

    /// Those that have responses.
    pub fn accounts(&self) -> Vec<Account> {
        let state = self.0.lock();
        state.shelves.iter().filter(|(_, shelf)| shelf.responses() > 0).map(|(account, _)| account.clone()).collect()
    }

    /// A copy of all that an account has, whose JSON is within [`MAX_TENANT_BYTES`].
    pub fn export(&self, account: &Account, now: Instant) -> Option<Batch> {
        self.0.lock().with_shelf(account, now, |shelf| shelf.export(account, now))
    }
}

impl State {
    /// A caller's only way to a shelf, so that none escapes the policy or the limits.
    fn with_shelf<T>(&mut self, account: &Account, now: Instant, work: impl FnOnce(&mut Shelf) -> T) -> Option<T> {
        let ttl = self.policy.ttl(account)?;
        let outcome = self.change(account, |shelf| {
            shelf.expire(ttl, now);
            let outcome = work(shelf);
            while shelf.bytes() > MAX_TENANT_BYTES {
                shelf.evict();
            }
            outcome
        });
        // So a tenant loses a response to another only while it holds more than that one, and an even share.
        while self.bytes > MAX_REPLICA_BYTES {
            let largest = self.shelves.iter().max_by_key(|(other, shelf)| (shelf.bytes(), *other == account));
            let largest = largest.expect("the bytes are on some shelf").0.clone();
            self.change(&largest, Shelf::evict);
        }
        Some(outcome)
    }

    fn change<T>(&mut self, account: &Account, work: impl FnOnce(&mut Shelf) -> T) -> T {
        let shelf = self.shelves.entry(account.clone()).or_default();
        self.bytes -= shelf.bytes();
        let outcome = work(shelf);
        self.bytes += shelf.bytes();
        if shelf.bytes() == 0 {
            self.shelves.remove(account);
        }
        outcome
    }

    fn sweep(&mut self, now: Instant) {
        self.shelves.retain(|account, shelf| {
            let Some(ttl) = self.policy.ttl(account) else { return false };
            shelf.expire(ttl, now);
            shelf.expire_tombstones(now);
            shelf.bytes() > 0
        });
        self.bytes = self.shelves.values().map(Shelf::bytes).sum();
    }
}
