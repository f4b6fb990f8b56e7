//! Which blocks the disk holds, who pays for them, and which goes next. No I/O and no clock.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use kvlodge_backend::Digest;
use kvlodge_cache::{Name, Policy, Tenant, Terms, Traveller};

use crate::record::{Alias, Header};

/// The least recently used goes first, and a child before its parent.
type Place = (u64, Reverse<u32>, Name);

fn place(header: &Header) -> Place {
    (header.last_used(), Reverse(header.depth()), Name(header.name))
}

fn alias(terms: &Terms, tenant: &Tenant) -> Alias {
    let (kind, name) = tenant.spelled();
    let hash = blake3::Hasher::new_keyed(&terms.salt).update(b"spill alias").update(&[kind]).update(name).finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// The policy's entry for a tenant. One stands for all unlisted ones.
fn entry_of(tenant: &Tenant) -> Tenant {
    if let Tenant::Listed(_) = tenant { tenant.clone() } else { Tenant::Unlisted(String::new()) }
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
    /// By terms and payer, so that one damaged header cannot change the terms of other blocks.
    accounts: HashMap<[Alias; 2], Account>,
    entries: HashMap<Tenant, Terms>,
    budgets: HashMap<Alias, Budget>,
    adapters: Vec<Digest>,
    /// Counts the edits that forgot something. A block that was on its way during one is dropped.
    pub epoch: u64,
    /// Files that are to be removed.
    pub doomed: Vec<Name>,
}

impl Index {
    pub fn new(capacity: usize, pool_blocks: usize, found: Vec<Header>, now: u64) -> Self {
        let mut index = Self { capacity, pool_blocks, ..Self::default() };
        for header in found {
            if now < header.expires() { index.insert(header) } else { index.doomed.push(Name(header.name)) }
        }
        index
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn set_policy(&mut self, policy: &Policy, now: u64) {
        let listed = policy.tenants.iter().map(|(name, terms)| (Tenant::Listed(name.clone()), terms.clone()));
        let unlisted = policy.unlisted.clone().map(|terms| Terms { guaranteed_blocks: 0, ..terms });
        self.entries = listed.chain(unlisted.map(|terms| (Tenant::Unlisted(String::new()), terms))).collect();
        let share = |blocks: usize| {
            (blocks.min(self.pool_blocks) as u128 * self.capacity as u128 / self.pool_blocks as u128) as usize
        };
        let budgets = self.entries.iter().map(|(entry, terms)| {
            let ttl_millis = terms.ttl.map(|ttl| u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX));
            let (guaranteed, limit) = (share(terms.guaranteed_blocks), share(terms.limit_blocks));
            (alias(terms, entry), Budget { guaranteed, limit, ttl_millis })
        });
        let budgets: HashMap<_, _> = budgets.collect();
        // What has expired under the old terms must not come back under longer ones.
        self.expire(now);
        let forgets = self.budgets.keys().any(|terms| !budgets.contains_key(terms))
            || self.adapters.iter().any(|adapter| !policy.adapters.contains(adapter));
        self.epoch += u64::from(forgets);
        let is_first = self.budgets.is_empty();
        (self.budgets, self.adapters) = (budgets, policy.adapters.clone());

        if forgets || is_first {
            let forgotten = self.blocks.iter().filter(|(_, header)| !self.is_known(header)).map(|(name, _)| *name);
            forgotten.collect::<Vec<_>>().into_iter().for_each(|name| _ = self.remove(name));
        }
        self.remove_oldest(|budget, account, _| account.blocks.len() > budget.limit);
        self.expire(now);
        while self.len() > self.capacity
            && let Some((.., name)) = self.oldest_borrowed()
        {
            self.remove(name);
        }
    }

    pub fn expire(&mut self, now: u64) {
        self.remove_oldest(|budget, _, last_used| budget.has_expired(last_used, now));
    }

    fn remove_oldest(&mut self, must_go: impl Fn(Budget, &Account, u64) -> bool) {
        for payer in self.accounts.keys().copied().collect::<Vec<_>>() {
            while let Some(account) = self.accounts.get(&payer)
                && let Some(&(last_used, _, name)) = account.blocks.first()
                && self.budgets.get(&account.terms).is_some_and(|budget| must_go(*budget, account, last_used))
            {
                self.remove(name);
            }
        }
    }

    fn is_known(&self, header: &Header) -> bool {
        self.budgets.contains_key(&header.terms) && header.adapter().is_none_or(|one| self.adapters.contains(&one))
    }

    pub fn holds(&self, name: &Name, now: u64) -> bool {
        let is_live = |header: &Header| {
            self.budgets.get(&header.terms).is_some_and(|one| !one.has_expired(header.last_used(), now))
        };
        self.blocks.get(name).is_some_and(is_live)
    }

    /// `None` if the block's salt is no longer in force.
    pub fn header(&self, block: &Traveller, numerics: Digest, now: u64) -> Option<Header> {
        let entry = entry_of(&block.tenant);
        let terms = self.entries.get(&entry).filter(|terms| terms.salt_mark() == block.salt_mark)?;
        let aliases = [alias(terms, &entry), alias(terms, &block.tenant)];
        let last_used = now.saturating_sub(block.idle.as_millis() as u64);
        let expires = last_used.saturating_add(self.budgets.get(&aliases[0])?.ttl_millis.unwrap_or(u64::MAX));
        Some(Header::new(numerics, block.name.0, aliases).describing(block.adapter, block.depth, [last_used, expires]))
    }

    /// False if the block is not to be kept: it is forgotten, or all that could make way is worth more.
    pub fn make_room(&mut self, header: &Header) -> bool {
        let Some(&budget) = self.budgets.get(&header.terms).filter(|_| self.is_known(header)) else { return false };
        self.remove(Name(header.name));
        let own = self.accounts.get(&[header.terms, header.payer]).map(|account| &account.blocks);
        let (held, own_oldest) = (own.map_or(0, BTreeSet::len), own.and_then(BTreeSet::first).copied());
        let is_older = |victim: &Place| *victim < place(header);
        let victim = if held >= budget.limit {
            own_oldest.filter(is_older)
        } else if self.len() < self.capacity {
            return true;
        } else if held < budget.guaranteed {
            self.oldest_borrowed()
        } else {
            self.oldest_borrowed().into_iter().chain(own_oldest).min().filter(is_older)
        };
        victim.is_some_and(|(.., name)| self.remove(name))
    }

    fn oldest_borrowed(&self) -> Option<Place> {
        let guaranteed = |account: &Account| self.budgets.get(&account.terms).map_or(0, |budget| budget.guaranteed);
        let borrowers = self.accounts.values().filter(|account| account.blocks.len() > guaranteed(account));
        borrowers.filter_map(|account| account.blocks.first()).min().copied()
    }

    pub fn insert(&mut self, header: Header) {
        let fresh = || Account { terms: header.terms, blocks: BTreeSet::new() };
        self.accounts.entry([header.terms, header.payer]).or_insert_with(fresh).blocks.insert(place(&header));
        self.blocks.insert(Name(header.name), header);
    }

    /// False if the block was not held.
    pub fn remove(&mut self, name: Name) -> bool {
        let Some(header) = self.blocks.remove(&name) else { return false };
        self.doomed.push(name);
        if let Some(account) = self.accounts.get_mut(&[header.terms, header.payer]) {
            account.blocks.remove(&place(&header));
            if account.blocks.is_empty() {
                self.accounts.remove(&[header.terms, header.payer]);
            }
        }
        true
    }
}
