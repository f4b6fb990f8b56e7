//! Which blocks the disk holds, who pays for them, and which goes next. No I/O and no clock.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use kvlodge_backend::Digest;
use kvlodge_cache::{Alias, BlockMeta, Forgetting, Forgettings, Name, Policy, Tenant, Terms};

use crate::record::{Header, NEVER, UNKNOWN_OWNER};

/// A time that is further ahead than this shows that the clock has been set back.
const CLOCK_SLACK_MILLIS: u64 = 1000;

/// The least recently used goes first, and a child before its parent.
type Place = (u64, Reverse<u32>, Name);

fn place(header: &Header) -> Place {
    (header.last_used(), Reverse(header.depth()), Name(header.name))
}

/// The terms and the payer, so that one damaged header cannot change the terms of other blocks.
type AccountKey = [Alias; 2];

fn account_key(header: &Header) -> AccountKey {
    [header.terms, header.payer]
}

type OwnerKey = (Alias, Alias, Name);

fn owner_key(header: &Header) -> OwnerKey {
    (header.payer, header.owner, Name(header.name))
}

/// The policy's one entry for all unlisted tenants.
const UNLISTED: Tenant = Tenant::Unlisted(String::new());

fn entry_of(tenant: &Tenant) -> Tenant {
    if let Tenant::Listed(_) = tenant { tenant.clone() } else { UNLISTED }
}

#[derive(Clone, Copy, Default)]
struct Budget {
    guaranteed: usize,
    limit: usize,
    ttl_millis: Option<u64>,
}

impl Budget {
    fn has_expired(&self, last_used: u64, now: u64) -> bool {
        self.ttl_millis.is_some_and(|ttl| now.saturating_sub(last_used) >= ttl)
    }
}

struct Account {
    terms: Alias,
    blocks: BTreeSet<Place>,
}

#[derive(Default)]
pub struct Index {
    capacity: usize,
    pool_blocks: usize,
    blocks: HashMap<Name, Header>,
    accounts: HashMap<AccountKey, Account>,
    by_owner: BTreeSet<OwnerKey>,
    /// The blocks that these cover match nothing and are not admitted.
    pub forgettings: Forgettings,
    entries: HashMap<Tenant, Terms>,
    budgets: HashMap<Alias, Budget>,
    adapters: Vec<Digest>,
    /// Counts the edits that forgot something. A block that was on its way during one is dropped.
    pub epoch: u64,
    /// Files that are to be removed.
    pub doomed: Vec<Name>,
}

impl Index {
    /// `last_seen` is the time by the clock of the daemon that had these blocks last.
    pub fn new(capacity: usize, pool_blocks: usize, found: Vec<Header>, last_seen: u64, now: u64) -> Self {
        let mut index = Self { capacity, pool_blocks, ..Self::default() };
        for mut header in found {
            // With a clock that was set back, the time between the daemons is not known, so the longest is assumed.
            let is_age_known = last_seen.max(header.last_used()) <= now + CLOCK_SLACK_MILLIS;
            if !is_age_known {
                header = header.earlier_by(u64::MAX);
            }
            if now < header.expires() {
                index.insert(header);
            } else {
                index.doomed.push(Name(header.name));
            }
        }
        index
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Tenants' shares follow it.
    pub fn set_capacity(&mut self, capacity: usize) {
        if capacity == self.capacity {
            return;
        }
        self.capacity = capacity;
        self.budgets = self.divide_capacity();
        // Before the first policy, nobody's guarantee is known.
        if !self.budgets.is_empty() {
            self.remove_excess();
        }
    }

    /// Drops the blocks whose files were not found, and dooms the files that are of no block here.
    pub fn keep_only(&mut self, found: &[Header]) {
        let found: HashSet<_> = found.iter().map(|header| Name(header.name)).collect();
        let held: HashSet<_> = self.blocks.keys().copied().collect();
        self.doomed.extend(found.difference(&held));
        for name in held.difference(&found) {
            self.remove(*name);
        }
    }

    pub fn set_policy(&mut self, policy: &Policy, now: u64) {
        // What has expired under the old terms must not come back under longer ones.
        self.expire(now);

        let listed = policy.tenants.iter().map(|(name, terms)| (Tenant::Listed(name.clone()), terms.clone()));
        let unlisted = policy.unlisted.clone().map(|terms| (UNLISTED, Terms { guaranteed_blocks: 0, ..terms }));
        self.entries = listed.chain(unlisted).collect();
        let budgets = self.divide_capacity();

        let is_first = self.budgets.is_empty();
        let forgets_terms = self.budgets.keys().any(|terms| !budgets.contains_key(terms));
        let forgets_adapter = self.adapters.iter().any(|adapter| !policy.adapters.contains(adapter));
        let forgets = forgets_terms || forgets_adapter;
        self.budgets = budgets;
        self.adapters = policy.adapters.clone();

        if forgets {
            self.epoch += 1;
        }
        if forgets || is_first {
            self.remove_unknown();
        }
        self.expire(now);
        self.remove_excess();
    }

    fn divide_capacity(&self) -> HashMap<Alias, Budget> {
        let budget = |terms: &Terms| Budget {
            guaranteed: self.share(terms.guaranteed_blocks),
            limit: self.share(terms.limit_blocks),
            ttl_millis: terms.ttl.map(|ttl| u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX)),
        };
        self.entries.iter().map(|(entry, terms)| (terms.alias(entry), budget(terms))).collect()
    }

    /// The blocks that are to the disk what these are to the pool.
    fn share(&self, pool_blocks: usize) -> usize {
        let part = pool_blocks.min(self.pool_blocks) as u128;
        (self.capacity as u128 * part / self.pool_blocks as u128) as usize
    }

    fn remove_unknown(&mut self) {
        let unknown = self.blocks.values().filter(|header| !self.is_known(header));
        let names: Vec<_> = unknown.map(|header| Name(header.name)).collect();
        for name in names {
            self.remove(name);
        }
    }

    /// What is above a tenant's limit, and then what is above the capacity.
    fn remove_excess(&mut self) {
        self.remove_oldest(|budget, account, _| account.blocks.len() > budget.limit);
        while self.len() > self.capacity
            && let Some((.., name)) = self.oldest_borrowed()
        {
            self.remove(name);
        }
    }

    pub fn expire(&mut self, now: u64) {
        self.remove_oldest(|budget, _, last_used| budget.has_expired(last_used, now));
    }

    /// Removes each account's oldest block for as long as `must_go` says so.
    fn remove_oldest(&mut self, must_go: impl Fn(Budget, &Account, u64) -> bool) {
        let keys: Vec<_> = self.accounts.keys().copied().collect();
        for key in keys {
            while let Some(account) = self.accounts.get(&key)
                && let Some(&budget) = self.budgets.get(&account.terms)
                && let Some(&(last_used, _, name)) = account.blocks.first()
                && must_go(budget, account, last_used)
            {
                self.remove(name);
            }
        }
    }

    fn is_known(&self, header: &Header) -> bool {
        let knows_terms = self.budgets.contains_key(&header.terms);
        let knows_adapter = header.adapter().is_none_or(|adapter| self.adapters.contains(&adapter));
        knows_terms && knows_adapter
    }

    pub fn holds(&self, name: &Name, now: u64) -> bool {
        let Some(header) = self.blocks.get(name) else { return false };
        let Some(budget) = self.budgets.get(&header.terms) else { return false };
        !budget.has_expired(header.last_used(), now) && !header.is_forgotten(&self.forgettings)
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.blocks.contains_key(name)
    }

    /// Removes what the forgetting covers among the next `most` blocks that it may. Returns where to go on, if any
    /// are left.
    pub fn erase(&mut self, forgetting: &Forgetting, from: Option<OwnerKey>, most: usize) -> Option<OwnerKey> {
        let Forgetting { tenant, owner, until } = *forgetting;
        let span = |first: Alias, last: Alias| {
            let blocks = (tenant, first, Name([0; 16]))..=(tenant, last, Name([u8::MAX; 16]));
            let start = from.map_or(*blocks.start(), |from| from.max(*blocks.start()));
            self.by_owner.range(start..).take_while(move |key| blocks.contains(key))
        };
        let keys: Vec<OwnerKey> = match owner {
            Some(owner) => {
                span(UNKNOWN_OWNER, UNKNOWN_OWNER).chain(span(owner, owner)).take(most + 1).copied().collect()
            }
            None => span(UNKNOWN_OWNER, [u8::MAX; 16]).take(most + 1).copied().collect(),
        };
        for (.., name) in keys.iter().take(most) {
            if self.blocks.get(name).is_some_and(|header| header.arrived() < until) {
                self.remove(*name);
            }
        }
        keys.get(most).copied()
    }

    /// `None` if the block's salt is no longer in force.
    pub fn header(&self, block: &BlockMeta, numerics: Digest, now: u64) -> Option<Header> {
        let entry = entry_of(&block.tenant);
        let terms = self.entries.get(&entry)?;
        if terms.salt_mark() != block.salt_mark {
            return None;
        }
        let header = Header::new(numerics, block, terms.alias(&entry), terms.alias(&block.tenant));
        let ttl_millis = self.budgets.get(&header.terms)?.ttl_millis;
        let last_used = now.saturating_sub(block.idle.as_millis() as u64);
        let expires = ttl_millis.map_or(NEVER, |ttl| last_used.saturating_add(ttl));
        Some(header.with_times(last_used, expires))
    }

    /// False if a block that set out in `epoch` is not to be kept: it may be forgotten, or all that could make way is
    /// worth more.
    pub fn make_room(&mut self, header: &Header, epoch: u64) -> bool {
        if epoch != self.epoch || !self.is_known(header) || header.is_forgotten(&self.forgettings) {
            return false;
        }
        self.remove(Name(header.name));

        let budget = self.budgets[&header.terms];
        let account = self.accounts.get(&account_key(header));
        let held = account.map_or(0, |account| account.blocks.len());
        let own_oldest = account.and_then(|account| account.blocks.first()).copied();
        let is_older = |victim: &Place| *victim < place(header);
        let victim = if held >= budget.limit {
            own_oldest.filter(is_older)
        } else if self.len() < self.capacity {
            return true;
        } else if held < budget.guaranteed {
            self.oldest_borrowed()
        } else {
            let oldest = self.oldest_borrowed().into_iter().chain(own_oldest).min();
            oldest.filter(is_older)
        };
        let Some((.., name)) = victim else { return false };
        self.remove(name);
        true
    }

    /// Inserts the block if [`Self::make_room`] can.
    pub fn admit(&mut self, header: Header, epoch: u64) -> bool {
        let has_room = self.make_room(&header, epoch);
        if has_room {
            self.insert(header);
        }
        has_room
    }

    fn oldest_borrowed(&self) -> Option<Place> {
        let guaranteed = |account: &Account| self.budgets.get(&account.terms).map_or(0, |budget| budget.guaranteed);
        let borrowers = self.accounts.values().filter(|account| account.blocks.len() > guaranteed(account));
        borrowers.filter_map(|account| account.blocks.first()).min().copied()
    }

    fn insert(&mut self, header: Header) {
        let fresh = || Account { terms: header.terms, blocks: BTreeSet::new() };
        let account = self.accounts.entry(account_key(&header)).or_insert_with(fresh);
        account.blocks.insert(place(&header));
        self.by_owner.insert(owner_key(&header));
        self.blocks.insert(Name(header.name), header);
    }

    /// False if the block was not held.
    pub fn remove(&mut self, name: Name) -> bool {
        let Some(header) = self.blocks.remove(&name) else { return false };
        self.doomed.push(name);
        self.by_owner.remove(&owner_key(&header));
        let key = account_key(&header);
        if let Some(account) = self.accounts.get_mut(&key) {
            account.blocks.remove(&place(&header));
            if account.blocks.is_empty() {
                self.accounts.remove(&key);
            }
        }
        true
    }
}
