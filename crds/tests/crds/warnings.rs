//! What is valid, and gets a warning.

use kvlodge_crds::resources::CachePolicy;
use kvlodge_crds::settings::PoolShape;
use kvlodge_crds::{ManifestFiles, Secrets, check_policy};
use serde_json::{Value, json};

use crate::{load, repository};

fn example() -> String {
    std::fs::read_to_string(repository().join("examples/two-tenants.yaml")).unwrap()
}

fn warnings(text: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut files = ManifestFiles::new(vec![file.path().into()]);
    _ = files.load(None);
    files.warnings().iter().map(|warning| format!("{warning}\n")).collect()
}

#[test]
fn a_skipped_document_gets_a_warning_only_if_it_looks_like_ours() {
    let of = |version, kind| warnings(&format!("apiVersion: {version}\nkind: {kind}\nmetadata: {{name: x}}\n"));
    for (version, kind, meant) in [
        ("v1", "SECRET", "Secret"),
        ("v1", "secret", "Secret"),
        ("v1", "Secrets", "Secret"),
        ("v1", "Secert", "Secret"),
        ("V1", "Secret", "Secret"),
        ("core/v1", "Secret", "Secret"),
        ("v1", "LIST", "List"),
        ("v1alpha1", "cachepolicies", "CachePolicy"),
        ("kvlodge/v1alpha1", "CachePolicy", "CachePolicy"),
        ("KVLODGE.DEV/v1alpha1", "CachePolicy", "CachePolicy"),
        ("kvloge.dev/v1alpha1", "InferenceModel", "InferenceModel"),
    ] {
        let found = of(version, kind);
        assert!(found.contains(&format!("the {kind} x of {version} is skipped")), "{version} {kind}: {found}");
        assert!(found.contains(&format!("write kind: {meant} and")), "{found}");
    }
    for (version, kind) in [
        ("v1", "Secret"),
        ("v1", "List"),
        ("v1", "Service"),
        ("v1", "ConfigMap"),
        ("bitnami.com/v1alpha1", "SealedSecret"),
        ("inference.networking.k8s.io/v1", "InferencePool"),
        ("inference.networking.x-k8s.io/v1alpha2", "InferenceModel"),
    ] {
        assert_eq!(of(version, kind), "");
    }
}

#[test]
fn a_policy_that_no_model_names_gets_a_warning() {
    let text = example();
    assert_eq!(warnings(&text), "");
    let forgotten = warnings(text.split_once("  cachePolicyRef").unwrap().0);
    assert!(forgotten.contains("CachePolicy teams: no model names it") && forgotten.contains("no key"), "{forgotten}");
    let spare =
        format!("{text}---\napiVersion: kvlodge.dev/v1alpha1\nkind: CachePolicy\nmetadata: {{name: b}}\nspec: {{}}");
    assert!(warnings(&spare).ends_with("CachePolicy b: no model names it: smol uses teams\n"));
}

#[test]
fn a_budget_under_one_block_gets_a_warning() {
    let of = |budget: &str, pool| {
        let settings = load(example().replace("limit: 90%", budget)).unwrap().settings;
        settings.empty_budgets(pool).iter().map(|warning| warning.to_string()).collect::<String>()
    };
    let expected = "spec.tenants[1].memory.limit: for tenant globex, limit is 50 bytes, less than one block, \
                    so every request is refused: write 50% or 50Mi";
    assert_eq!(of("limit: 50", None), expected);
    assert!(of("guaranteed: 512", None).contains("guaranteed is 512 bytes"));
    assert!(of("limit: 0.001%", None).contains("limit is 0.001%"));
    assert_eq!(["limit: 100Ki", "limit: 0.05%", "guaranteed: 0", "limit: 0"].map(|budget| of(budget, None)), [""; 4]);

    let pool = Some(PoolShape { blocks: 1456, block_bytes: 360 << 10 });
    assert!(of("limit: 100Ki", pool).contains("102400 bytes") && of("limit: 0.05%", pool).contains("0.05%"));
    assert_eq!(of("limit: 360Ki", pool), "");
}

#[test]
fn every_tenant_that_no_credential_admits_counts_as_locked_out() {
    let entries = [("a", "one"), ("b", "two")].map(|(name, key)| (name.into(), key.into()));
    let secrets = Secrets([("keys".into(), entries.into())].into());
    let key = |entry: &str| json!({"name": "keys", "key": entry});
    let count = |spec: Value| {
        check_policy(&CachePolicy::new("teams", serde_json::from_value(spec).unwrap()), &secrets).locked_out_tenants
    };
    let with_keys = |entries: [&str; 2]| json!({"tenants": [{"name": "x", "apiKeySecretRef": key(entries[0])}, {"name": "y", "apiKeySecretRef": key(entries[1])}]});
    assert_eq!([["a", "b"], ["a", "absent"], ["a", "a"]].map(with_keys).map(count), [0, 1, 2]);
    let behind_gateway = |entry| json!({"tenants": [{"name": "x"}], "trustedHeader": {"gatewayKeySecretRef": key(entry)}, "unlistedTenants": {}});
    assert_eq!(["a", "absent"].map(behind_gateway).map(count), [0, 2]);
}
