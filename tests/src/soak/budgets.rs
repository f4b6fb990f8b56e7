//! The budgets of the soak's manifests, against what the replicas report.

use serde_json::Value;

use super::fleet::Fleet;
use super::policy::{GUARANTEED_BLOCKS, POOL_BLOCKS, Policy, SLEEPER, SPILL_BLOCKS};
use crate::metrics::Metrics;

pub fn check(fleet: &Fleet) {
    let [steady, mortal] = fleet.replicas().map(Metrics::of);
    [&steady, &mortal].into_iter().for_each(|metrics| check_metrics(metrics, &fleet.policy));
    // Unlike the count of breaches, this does not take the daemon's word for it.
    let kept = steady.sum("kvlodge_cache_bytes", &[("tenant", SLEEPER)]) as u64;
    assert_eq!(kept, GUARANTEED_BLOCKS * fleet.policy.block_bytes, "a tenant was taken below its guarantee");
    fleet.replicas().into_iter().for_each(|replica| check_accounts(&replica.cache()));
}

fn check_metrics(metrics: &Metrics, policy: &Policy) {
    let blocks = |name, labels: &[_]| metrics.sum(name, labels) / policy.block_bytes as f64;
    for tenant in policy.manifests.policy["tenants"].as_array().unwrap() {
        let own = ("tenant", tenant["name"].as_str().unwrap());
        let [_, limit] = ["guaranteed", "limit"].map(|kind| {
            let declared = (tenant["memory"][kind].as_u64().unwrap() / policy.block_bytes) as f64;
            assert_eq!(blocks("kvlodge_cache_budget_bytes", &[own, ("kind", kind)]), declared, "{tenant}");
            declared
        });
        let [running, retained] =
            ["running", "retained"].map(|state| blocks("kvlodge_cache_bytes", &[own, ("state", state)]));
        // Only requests from before a limit was lowered may hold more.
        assert!(retained == 0.0 || running + retained <= limit, "{running} + {retained} blocks for {tenant}");
    }
    assert_eq!(metrics.sum("kvlodge_guarantee_breaches_total", &[]), 0.0);
    assert_eq!(blocks("kvlodge_cache_capacity_bytes", &[]), POOL_BLOCKS as f64);
    assert!(blocks("kvlodge_spill_bytes", &[]) <= SPILL_BLOCKS as f64);
    assert_eq!(metrics.sum("kvlodge_spill_blocks_total", &[("outcome", "damaged")]), 0.0);
}

/// Every block is free, pinned or some tenant's.
fn check_accounts(report: &Value) {
    let bytes = |of: &Value, fields: [&str; 2]| fields.iter().map(|field| of[field].as_u64().unwrap()).sum::<u64>();
    let tenants = report["tenants"].as_array().unwrap().iter();
    let held: u64 = tenants.map(|tenant| bytes(tenant, ["running_bytes", "retained_bytes"])).sum();
    assert_eq!(report["pool_bytes"], held + bytes(report, ["free_bytes", "pinned_bytes"]), "{report}");
}
