//! What a replica reports once it has some settings. One of an older release knows fewer of their fields.

use std::collections::HashMap;

use kvlodge_crds::settings::LaterField;
use kvlodge_crds::{ReplicaReport, Settings};

use super::replicas::Replica;

/// By default, nothing that a replica reports.
#[derive(Default)]
pub struct Expected {
    /// From a replica that ignores nothing.
    pub hash: String,
    /// Those that are set.
    later_fields: Vec<LaterField>,
    /// From the others, by the fields that they ignore.
    partial_hashes: HashMap<Vec<LaterField>, String>,
}

impl Expected {
    pub fn new(settings: &Settings, replicas: &[Replica]) -> Self {
        let mut expected = Self { hash: settings.hash(), later_fields: settings.later_fields(), ..Self::default() };
        for report in replicas.iter().filter_map(|replica| replica.report.as_ref()) {
            let ignored = expected.ignored_by(report);
            if !ignored.is_empty() {
                expected.partial_hashes.entry(ignored).or_insert_with_key(|ignored| settings.hash_without(ignored));
            }
        }
        expected
    }

    /// The fields that are set, and that this replica's release does not know.
    pub fn ignored_by(&self, report: &ReplicaReport) -> Vec<LaterField> {
        let is_known = |field: &LaterField| report.known_fields.iter().any(|path| path == field.path);
        self.later_fields.iter().copied().filter(|field| !is_known(field)).collect()
    }

    /// Whether the replica has acted on all that it knows of the settings.
    pub fn is_met_by(&self, report: &ReplicaReport) -> bool {
        let hash = self.partial_hashes.get(&self.ignored_by(report)).unwrap_or(&self.hash);
        report.settings_hash == *hash
    }
}
