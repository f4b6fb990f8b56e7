//! The input is a file for `check -f`.

use std::fs;

use kvlodge_crds::{ManifestFiles, Resolved, Settings};

const VALID: &str = include_str!("../../examples/two-tenants.yaml");

pub fn check(input: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut files = ManifestFiles::new(vec![file.path().into()]);
    let mut load = |bytes: &[u8], previous: Option<&Settings>| {
        fs::write(file.path(), bytes).unwrap();
        files.load(previous)
    };
    let valid = |resolved: &Resolved| resolved.invalid.is_none();
    let Some(resolved) = load(input, None).ok().filter(valid) else {
        // A fraction is enough, and this takes most of the time.
        if input.len().is_multiple_of(8) {
            let before = load(VALID.as_bytes(), None).unwrap().settings;
            let after = load(input, Some(&before)).expect("an invalid edit leaves settings in force");
            adds_no_key(&before, &after);
        }
        return;
    };

    let settings = &resolved.settings;
    assert_eq!(&Settings::decode(&settings.encode().unwrap()).unwrap(), settings);
    assert!(settings.redacted().is_object());
    if let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains(['\r', '\u{feff}'])) {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let windows: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(load(&windows, None), Ok(resolved));
    }
}

fn adds_no_key(before: &Settings, after: &Resolved) {
    assert!(after.invalid.is_some());
    let tenants = &before.policy.as_ref().unwrap().tenants;
    for tenant in after.settings.policy.iter().flat_map(|policy| &policy.tenants) {
        let known = tenants.iter().find(|known| known.name == tenant.name).expect("an invalid edit added a tenant");
        assert!(tenant.keys.iter().all(|key| known.keys.contains(key)), "an invalid edit added a key");
    }
}
