//! What one reading of files accepts, refuses and means.

use std::fs;

use kvlodge_crds::settings::{Digest, SettingsError};
use kvlodge_crds::{ManifestFiles, Settings};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::cases::{ACCEPTED, Case, REFUSED};
use crate::{fault, load, repository};

/// The two-tenant example, with a root Secret so that its salts repeat.
fn example() -> String {
    let root = "---\napiVersion: v1\nkind: Secret\nmetadata:\n  name: smol-root\nstringData:\n  secret: fixed\n";
    fs::read_to_string(repository().join("examples/two-tenants.yaml")).unwrap() + root
}

fn settings(content: impl AsRef<[u8]>) -> Settings {
    let resolved = load(content).unwrap();
    assert_eq!((resolved.invalid, resolved.degraded), (None, vec![]));
    resolved.settings
}

#[test]
fn each_case_gets_its_verdict() {
    let accepted = ACCEPTED.iter().map(|case| (case, None));
    let cases = accepted.chain(REFUSED.iter().map(|(case, message)| (case, Some(*message))));
    let wrong = cases.filter_map(|(case, expected)| match (fault(case.manifest("case")), expected) {
        (None, None) => None,
        (Some(found), Some(expected)) if found.contains(expected) && found.contains(".yaml: ") => None,
        (found, _) => Some(format!("{}gave {found:?}, not {expected:?}\n", case.manifest("case"))),
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn every_example_with_a_model_resolves() {
    let files = fs::read_dir(repository().join("examples")).unwrap().map(|entry| entry.unwrap().path());
    let texts = files.filter_map(|file| fs::read_to_string(file).ok());
    let models: Vec<_> = texts.filter(|text| text.contains("\nkind: InferenceModel\n")).map(settings).collect();
    assert!(models.len() >= 8);
}

#[test]
fn quantities_mean_what_they_mean_to_kubernetes() {
    for (fields, bytes) in [
        ("kvCache: {memory: 1G}", 1_000_000_000),
        ("kvCache: {memory: 1.5Gi}", 1_610_612_736),
        ("kvCache: {memory: 4096}", 4096),
        ("kvCache: {memory: 12e6}", 12_000_000),
        ("kvCache: {memory: 0.1Ki}", 103),
        ("kvCache: {memory: 0.5000000000000000000000000001Ti}", (1 << 39) + 1),
        ("kvCache: {memory: '1e-42'}", 1),
        ("kvCache: {memory: 1288490188800m}", 1_288_490_189),
    ] {
        assert_eq!(settings(Case::Model(fields).manifest("case")).model.pool_bytes, Some(bytes), "{fields}");
    }
}

#[test]
fn a_duration_whose_terms_overflow_is_too_long() {
    let found = fault(Case::Tenant("ttl: 18446744073709551615.5s0.5s").manifest("case")).unwrap();
    assert!(found.ends_with("is longer than ten years"), "{found}");
}

#[test]
fn files_as_people_save_them_give_the_same_settings() {
    let text = example();
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&text).unwrap();
    let fetched = objects.iter().cloned().map(|mut object| {
        object["metadata"]["namespace"] = "team".into();
        object["metadata"]["creationTimestamp"] = "2026-01-02T03:04:05Z".into();
        object["metadata"]["resourceVersion"] = "42".into();
        object["metadata"]["managedFields"] = json!([{"manager": "kubectl", "fieldsV1": {"f:spec": {".": {}}}}]);
        if object["kind"] != "Secret" {
            object["status"] = json!({"fromANewerOperator": true});
        }
        object
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": fetched.collect::<Vec<_>>(), "metadata": {}});
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let other_kind = "---\napiVersion: other.example/v1\nkind: InferenceModel\nmetadata: {name: b}\n";
    let forms: [(&str, Vec<u8>); 12] = [
        ("byte-order mark", format!("\u{feff}{text}").into()),
        ("joined files with marks", text.replace("---\n", "---\n\u{feff}").into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("UTF-16", utf16),
        ("empty documents", format!("---\n# none\n---\n{text}---\n\n---").into()),
        ("commented markers", text.replace("---\n", "--- # next\n").into()),
        ("other kinds", format!("{text}{other_kind}").into()),
        ("kubectl get -o yaml", serde_saphyr::to_string(&list).unwrap().into()),
        ("kubectl get -o json", format!("{list:#}").into()),
        ("JSON objects in a row", objects.iter().map(Value::to_string).collect::<Vec<_>>().join("\n").into()),
        ("a key with a newline", text.replace("example-key-of-acme", r#""example-key-of-acme\r\n""#).into()),
        ("base64", text.replace("stringData:\n  secret: fixed", "data:\n  secret: Zml4ZWQK").into()),
    ];
    let clean = settings(&text);
    assert_eq!(clean.policy.as_ref().unwrap().tenants[0].keys, [Digest::of_key(b"example-key-of-acme")]);
    for (form, content) in forms {
        assert_eq!(load(content).map(|resolved| resolved.settings), Ok(clean.clone()), "{form}");
    }
}

#[test]
fn a_file_that_cannot_be_read_says_why_and_shows_no_key() {
    let text = example();
    let line = text.lines().position(|line| line.contains("kvCache:")).unwrap() + 1;
    let aliases = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}, *a{0}]\n", n - 1));
    for (content, cause) in [
        (text.replace("kvCache:", "kvCache: @").into_bytes(), format!("line {line}")),
        (text.replace("  kvCache:", "\tkvCache:").into(), "found a tab".into()),
        (text.replace("example-key-of-acme", "[example-key-of-acme").into(), "line".into()),
        // Stricter than kubectl, which keeps the last.
        (text.replace("ttl: 30m", "ttl: 30m\n      ttl: 1m").into(), "duplicate mapping key: ttl".into()),
        (text.replace("\n  name: keys", "\n  name: Keys").into(), "Secret Keys: metadata.name".into()),
        (text.replace("stringData:", "data:").into(), "plain text goes in stringData".into()),
        (text.replace("kind: CachePolicy", "kind: CachPolicy").into(), "the nearest is CachePolicy".into()),
        (text.replace("v1alpha1", "v1").into(), "must be kvlodge.dev/v1alpha1".into()),
        ([text.as_bytes(), b"# caf\xe9\n"].concat(), "save it as UTF-8".into()),
        (format!("{text}#{}", "x".repeat(4 << 20)).into(), "at most 4 MiB".into()),
        (format!("a0: &a0 x\n{}", aliases.collect::<String>()).into(), "budget breached".into()),
        ("[".repeat(100_000).into(), "line 1".into()),
        (Vec::new(), "exactly one InferenceModel is needed, and there are 0".into()),
    ] {
        let found = fault(content).unwrap_or_default();
        assert!(found.contains(&cause) && !found.contains("example-key"), "{cause}: {found}");
    }
    let missing = ManifestFiles::new(vec!["no-such.yaml".into()]).load(None).unwrap_err();
    assert!(missing.to_string().starts_with("no-such.yaml: No such file"), "{missing}");
}

#[test]
fn two_thousand_tenants_are_the_most() {
    let policy = |count: usize| {
        let tenants: Vec<_> = (0..count).map(|n| format!("{{name: t{n}}}")).collect();
        let fields = format!("trustedHeader: {{allowUnauthenticated: true}}, tenants: [{}]", tenants.join(", "));
        Case::Policy(fields.leak()).manifest("case")
    };
    assert_eq!(settings(policy(2000)).policy.unwrap().tenants.len(), 2000);
    assert!(fault(policy(2001)).unwrap().contains("spec.tenants: must be at most 2000 items"));
}

#[test]
fn settings_that_do_not_fit_a_secret_are_refused() {
    let mut random = StdRng::seed_from_u64(1);
    let text: String = (0..2 << 20).map(|_| random.random_range('a'..='z')).collect();
    let policy = Case::Policy(format!("sharedPrefixes: [{{name: p, text: {text}}}]").leak());
    assert!(fault(policy.manifest("case")).unwrap().contains("over the limit of 1 MiB"));
}

#[test]
fn encoded_settings_round_trip_and_shown_ones_hold_no_secret() {
    let settings = settings(example());
    assert_eq!(Settings::decode(&settings.encode().unwrap()).unwrap(), settings);
    let tenant = &settings.policy.as_ref().unwrap().tenants[0];
    let shown = format!("{} {settings:?}", settings.redacted());
    for secret in [tenant.keys[0], tenant.terms.salt, settings.peer_key] {
        assert!(!shown.contains(&hex::encode(secret.0)) && !shown.contains("example-key"), "{shown}");
    }

    let mut newer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    serde_json::to_writer(&mut newer, &json!({"version": 2})).unwrap();
    assert!(matches!(Settings::decode(&newer.finish().unwrap()), Err(SettingsError::NewerVersion(2))));
}

#[test]
fn damaged_files_never_panic() {
    const PIECES: [&str; 12] =
        ["\n---", "é", "%", "&a ", "*a", "!!binary ", "9999999999999999999999", ".", "e", "[", ": ", "- "];
    let (text, mut random) = (example(), StdRng::seed_from_u64(2));
    let refused = (0..300).filter(|_| {
        let mut damaged = text.clone();
        for _ in 0..3 {
            let start = damaged.floor_char_boundary(random.random_range(0..damaged.len()));
            let end = damaged.floor_char_boundary(start + random.random_range(0..4));
            damaged.replace_range(start..end, PIECES[random.random_range(0..PIECES.len())]);
        }
        fault(damaged).is_some()
    });
    assert!((100..300).contains(&refused.count()));
}
