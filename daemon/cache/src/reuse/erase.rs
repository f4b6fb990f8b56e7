//! Erasing the history of one owner, or of all of a tenant's. How much memory the tenant has needed is still known.

use super::{ReuseTracker, TenantState};
use crate::Alias;
use crate::ledger::AccountId;

impl ReuseTracker {
    pub fn erase_history(&mut self, account: AccountId, owner: Option<Alias>) {
        let Some(TenantState { history, recency, .. }) = self.tenants.get_mut(&account) else { return };
        let entries = match owner {
            Some(owner) => history.remove_owner(&owner),
            None => std::mem::take(history).into_entries().collect(),
        };
        for watch in entries.into_iter().filter_map(|entry| entry.watch) {
            self.waits.lose(watch.batch);
            recency.remove(watch.place);
        }
    }
}
