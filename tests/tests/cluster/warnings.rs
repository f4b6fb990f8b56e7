//! Mistakes that must not pass in silence.

use serde_json::json;

use crate::harness::{OPERATOR_NAMESPACE, Site, condition, until};

#[test]
#[ignore = "needs a cluster"]
fn a_volume_that_cannot_be_mounted_is_named() {
    let site = Site::new("volumes");
    let volumes = [
        ("secret", json!({"name": "model", "secret": {"secretName": "absent"}})),
        ("configmap", json!({"name": "model", "configMap": {"name": "absent"}})),
    ];
    for (kind, volume) in &volumes {
        site.apply_model(kind, json!({"pod": {"volumes": [volume]}}));
    }
    for (kind, _) in volumes {
        let stall = site.wait(&format!("inferencemodels/{kind}"), "Stalled");
        assert!(stall["message"].as_str().unwrap().contains(&format!("{kind} \"absent\" not found")), "{stall}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_locked_out_tenant_shows_in_the_policys_row() {
    let site = Site::new("locked-out");
    site.apply_policy();
    let column = || {
        let table = site.kubectl("get kvp");
        let (names, row) = table.split_once('\n').unwrap();
        row[names.find("LOCKED-OUT")?..].chars().next()
    };
    until("nobody to be locked out", column, |&count| count == Some('0'));
    site.patch("secret/keys", json!({"data": {"acme": null}}));
    until("one tenant to be locked out", column, |&count| count == Some('1'));
}

#[test]
#[ignore = "needs a cluster"]
fn a_forgotten_or_removed_policy_and_an_empty_budget_give_events() {
    let site = Site::new("open");
    site.apply_policy();
    site.apply_model("smol", json!({"replicas": 0}));
    assert!(site.wait_event("PolicyUnused")[0].contains("no model names the CachePolicy teams"));

    site.patch("kvm/smol", json!({"spec": {"cachePolicyRef": {"name": "teams"}}}));
    let limit = json!([{"op": "add", "path": "/spec/tenants/1/memory/limit", "value": 50}]);
    site.kubectl(&format!("patch kvp teams --type=json -p {limit}"));
    assert!(site.wait_event("BudgetTooSmall")[0].contains("for tenant globex, limit is 50 bytes"));
    assert_eq!(site.events("PolicyRemoved"), [""; 0]);

    site.patch("kvm/smol", json!({"spec": {"cachePolicyRef": null}}));
    assert!(site.wait_event("PolicyRemoved")[0].starts_with("\"Warning\""));
    assert_eq!(site.events("BudgetTooSmall").len(), 1);
}

#[test]
#[ignore = "needs a cluster"]
fn a_reconcile_that_keeps_failing_is_tried_ever_more_rarely() {
    let site = Site::new("retry");
    site.kubectl("create quota no-secrets --hard=secrets=0");
    until("the quota to hold", || site.get("resourcequotas/no-secrets")["status"]["hard"].is_object(), |&holds| holds);
    site.apply_model("smol", json!({"replicas": 0}));
    let failures = |since: &str| {
        let log = site.kubectl(&format!("logs -n {OPERATOR_NAMESPACE} deployment/kvlodge-operator --since={since}"));
        log.lines().filter(|line| line.contains("cannot reconcile") && line.contains(&site.namespace)).count()
    };
    until("three failures", || failures("1h"), |&count| count >= 3);
    until("a longer pause", || failures("6s"), |&count| count == 0);
    site.kubectl("delete quota no-secrets");
    until("the next try", || condition(&site.get("inferencemodels/smol"), "Ready"), |ready| ready["status"] == "True");
}
