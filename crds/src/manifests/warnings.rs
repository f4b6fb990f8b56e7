//! What in the files has no effect, though its author probably meant it to.

use kube::ResourceExt;
use serde_json::Value;

use super::objects::{API_VERSION, Objects, SECRET_KIND};
use crate::Problem;
use crate::resources::{InferenceModel, MODEL_KIND, POLICY_KIND};
use crate::settings::OPEN_TO_ANYONE;

const GROUP: &str = "kvlodge.dev";
/// The kinds that are read, each with its `apiVersion`.
const READ: [(&str, &str); 4] =
    [(MODEL_KIND, API_VERSION), (POLICY_KIND, API_VERSION), (SECRET_KIND, "v1"), ("List", "v1")];

/// A warning for a document that is skipped, if it looks like one that is read.
pub(super) fn near_miss(document: &Value) -> Option<Problem> {
    let version = document["apiVersion"].as_str()?;
    let kind = document["kind"].as_str()?;
    let group = version.split('/').next()?;
    // Other projects have kinds with the same names.
    let is_of_another_project = group.contains('.') && !resembles(group, GROUP);
    if is_of_another_project {
        return None;
    }
    let (meant_kind, meant_version) = READ.into_iter().find(|(known, _)| resembles(kind, known))?;
    // An empty list is read, and has nothing in it.
    if kind == "List" {
        return None;
    }
    let name = document["metadata"]["name"].as_str().map(|name| format!(" {name}")).unwrap_or_default();
    let advice = format!("write kind: {meant_kind} and apiVersion: {meant_version}");
    Some(Problem::at("", format!("the {kind}{name} of {version} is skipped; to have it read, {advice}")))
}

/// Whether, but for case, at most a third of the letters differ.
fn resembles(word: &str, known: &str) -> bool {
    let most_edits = known.len() / 3;
    let has_like_length = word.len().abs_diff(known.len()) <= most_edits;
    has_like_length && strsim::osa_distance(&word.to_lowercase(), &known.to_lowercase()) <= most_edits
}

pub(super) fn unused_policies(objects: &Objects, model: &InferenceModel) -> Vec<Problem> {
    let named = model.spec.cache_policy_ref.as_ref().map(|reference| &reference.name);
    let message = match named {
        Some(other) => format!("no model names it: {} uses {other}", model.name_any()),
        None => format!("no model names it: {} has no cachePolicyRef, so {OPEN_TO_ANYONE}", model.name_any()),
    };
    let unused = objects.0.iter().filter(|(id, _)| id.kind == POLICY_KIND && Some(&id.name) != named);
    let warnings = unused.map(|(id, (file, _))| Problem {
        file: Some(file.clone()),
        ..Problem::at("", &message).of(POLICY_KIND, &id.name)
    });
    warnings.collect()
}
