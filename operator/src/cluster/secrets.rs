//! Reads Secrets. Only their metadata is watched, so only those that a resource names are ever in memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kvlodge_crds::Secrets;
use parking_lot::Mutex;

use super::{Cluster, Key, Kind, Object, key};

#[derive(Default)]
pub(super) struct SecretCache {
    /// Each Secret, with the version that the watch showed just before it was read.
    contents: Mutex<HashMap<Key, (Option<String>, Object)>>,
    /// The Secrets that each resource names.
    readers: Mutex<HashMap<Key, BTreeSet<String>>>,
}

#[derive(Default)]
pub struct SecretSet {
    pub values: Secrets,
    pub versions: BTreeMap<String, Option<String>>,
}

impl SecretSet {
    pub fn insert(&mut self, secret: &DynamicObject) {
        let entries = secret.data["data"].as_object().into_iter().flatten();
        let decoded = entries.filter_map(|(key, value)| Some((key.clone(), STANDARD.decode(value.as_str()?).ok()?)));
        self.values.0.insert(secret.name_any(), decoded.collect());
        self.versions.insert(secret.name_any(), secret.resource_version());
    }
}

impl Cluster {
    /// The Secrets that exist among `names`. From now on a change to any of them reconciles `reader`.
    pub async fn read_secrets(&self, reader: &Key, names: BTreeSet<String>) -> Result<SecretSet> {
        self.secrets.readers.lock().insert(reader.clone(), names.clone());
        let mut set = SecretSet::default();
        for name in names {
            if let Some(secret) = self.secret(reader.namespace.as_deref().unwrap_or_default(), &name).await? {
                set.insert(&secret);
            }
        }
        Ok(set)
    }

    pub async fn secret(&self, namespace: &str, name: &str) -> Result<Option<Object>> {
        let Some(watched) = self.get(Kind::Secret, namespace, name) else { return Ok(None) };
        let key = key(Kind::Secret, namespace, name);
        let version = watched.resource_version();
        if let Some((_, secret)) = self.secrets.contents.lock().get(&key).filter(|(seen, _)| *seen == version) {
            return Ok(Some(secret.clone()));
        }
        let Some(secret) = self.api(Kind::Secret, namespace).get_opt(name).await? else { return Ok(None) };
        let secret = Object::new(secret);
        self.secrets.contents.lock().insert(key, (version, secret.clone()));
        Ok(Some(secret))
    }
}

impl SecretCache {
    pub(super) fn readers_of(&self, secret: &Key) -> Vec<Key> {
        let readers = self.readers.lock();
        let found =
            readers.iter().filter(|(key, names)| key.namespace == secret.namespace && names.contains(&secret.name));
        found.map(|(key, _)| key.clone()).collect()
    }

    pub(super) fn forget(&self, deleted: &Key) {
        self.contents.lock().remove(deleted);
        self.readers.lock().remove(deleted);
    }
}
