//! Turns documents into typed objects, refusing what the API server would refuse.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::schema::{Checker, nearest};
use crate::Problem;
use crate::definitions::{SCHEMA, definitions};
use crate::resources::{CachePolicy, InferenceModel, MODEL_KIND, OBJECT_NAME, POLICY_KIND, SecretRef};

const API_VERSION: &str = "kvlodge.dev/v1alpha1";
const SECRET_KIND: &str = "Secret";
const KINDS: [&str; 3] = [MODEL_KIND, POLICY_KIND, SECRET_KIND];

/// The whole schema of each of [`KINDS`].
static SCHEMAS: LazyLock<[Value; 3]> = LazyLock::new(|| {
    let strings = json!({"type": "object", "additionalProperties": {"type": "string"}});
    let secret = json!({"properties": {
        "data": strings, "stringData": strings, "type": {"type": "string"}, "immutable": {"type": "boolean"}
    }});
    let mut metadata = schemars::schema_for!(ObjectMeta).to_value();
    metadata["required"] = json!(["name"]);
    let [model, policy] = definitions().map(|definition| definition.pointer(SCHEMA).cloned().unwrap_or_default());
    let mut named = metadata.clone();
    named["properties"]["name"] = json!({"type": "string", "maxLength": 253, "pattern": OBJECT_NAME});
    // A model's name has a stricter rule of its own.
    [(model, &metadata), (policy, &named), (secret, &named)].map(|(mut schema, metadata)| {
        schema["properties"]["metadata"] = metadata.clone();
        schema["properties"]["apiVersion"] = json!({});
        schema["properties"]["kind"] = json!({});
        schema
    })
});

#[derive(Clone)]
pub(super) enum Content {
    Model(Box<InferenceModel>),
    Policy(Box<CachePolicy>),
    Secret(BTreeMap<String, Vec<u8>>),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id {
    pub kind: &'static str,
    pub name: String,
    pub namespace: Option<String>,
}

/// As with `kubectl apply`, a later object replaces an earlier one of the same name.
#[derive(Clone, Default)]
pub(super) struct Objects(pub BTreeMap<Id, (PathBuf, Content)>);

impl Objects {
    /// Adds a document unless it is of a kind that does not matter here.
    pub fn add(&mut self, file: &Path, mut document: Value, checker: &mut Checker) -> Result<(), Problem> {
        let Some(index) = kind_of(&document)? else { return Ok(()) };
        let text = |field: &str| document["metadata"][field].as_str().filter(|text| !text.is_empty()).map(String::from);
        let name = text("name");
        let id =
            Id { kind: KINDS[index], name: name.clone().unwrap_or("(unnamed)".into()), namespace: text("namespace") };
        if let Some(fields) = document.as_object_mut().filter(|_| id.kind != SECRET_KIND) {
            fields.shift_remove("status");
        }
        let checked = checker.check(&mut document, &SCHEMAS[index], "").and_then(|()| match name {
            Some(_) => content(id.kind, &document),
            None => Err(Problem::at("metadata.name", "is required")),
        });
        match checked {
            Ok(content) => _ = self.0.insert(id, (file.into(), content)),
            Err(problem) => {
                if let Some((_, Content::Policy(policy))) = self.0.get_mut(&id) {
                    follow_revocations(policy, &document);
                }
                return Err(problem.of(id.kind, &id.name));
            }
        }
        Ok(())
    }
}

/// An index into [`KINDS`].
fn kind_of(document: &Value) -> Result<Option<usize>, Problem> {
    let field = |name| document[name].as_str().ok_or_else(|| Problem::at(name, "every document needs one"));
    let (version, kind) = (field("apiVersion")?, field("kind")?);
    let index = KINDS.iter().position(|&known| known == kind);
    let ours = version.starts_with("kvlodge.");
    match index {
        Some(_) if kind == SECRET_KIND && !ours => Ok(index.filter(|_| version == "v1")),
        Some(_) if kind != SECRET_KIND && version == API_VERSION => Ok(index),
        // Other projects have kinds with the same names.
        _ if !ours && (index.is_none() || version.contains('/')) => Ok(None),
        Some(_) if kind != SECRET_KIND => Err(Problem::at("apiVersion", format!("must be {API_VERSION} for {kind}"))),
        _ => {
            let hint = nearest(kind, KINDS[..2].iter().copied());
            Err(Problem::at("kind", format!("{version} has no kind {kind}; the nearest is {hint}")))
        }
    }
}

fn content(kind: &str, document: &Value) -> Result<Content, Problem> {
    let fault = |error: serde_path_to_error::Error<serde_json::Error>| {
        Problem::at(error.path().to_string(), error.inner().to_string())
    };
    match kind {
        MODEL_KIND => serde_path_to_error::deserialize(document).map(Content::Model).map_err(fault),
        POLICY_KIND => serde_path_to_error::deserialize(document).map(Content::Policy).map_err(fault),
        _ => {
            let entries = |field: &str| {
                let entries = document[field].as_object().into_iter().flatten();
                entries.map(|(key, value)| (key.clone(), value.as_str().unwrap_or_default()))
            };
            let decoded = entries("data").map(|(key, text)| match STANDARD.decode(text.replace(['\r', '\n'], "")) {
                Ok(bytes) => Ok((key, bytes)),
                Err(_) => Err(Problem::at(format!("data.{key}"), "is not base64; plain text goes in stringData")),
            });
            decoded
                .chain(entries("stringData").map(|(key, text)| Ok((key, text.into()))))
                .collect::<Result<_, _>>()
                .map(Content::Secret)
        }
    }
}

/// Takes from a refused policy what is certain: the tenants and key references that it no longer names.
fn follow_revocations(last: &mut CachePolicy, refused: &Value) {
    let Some(tenants) = refused["spec"]["tenants"].as_array() else { return };
    let named: Option<BTreeMap<_, _>> = tenants.iter().map(|tenant| Some((tenant["name"].as_str()?, tenant))).collect();
    let Some(named) = named else { return };
    last.spec.tenants.retain_mut(|tenant| {
        let Some(edited) = named.get(tenant.name.as_str()) else { return false };
        if let Ok(reference) = SecretRef::deserialize(&edited["apiKeySecretRef"]) {
            tenant.api_key_secret_ref = Some(reference);
        }
        true
    });
}
