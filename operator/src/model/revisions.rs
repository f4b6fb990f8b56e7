//! Resolves each hub source to one commit, so that all replicas load the same files.

use std::collections::HashMap;

use futures::future::join_all;
use kvlodge_crds::Secrets;
use kvlodge_crds::resources::{HuggingFace, InferenceModel, ResolvedRevision, SourceSpec};

use crate::hub::Hub;

/// Seconds before the hub is asked again about a source that failed.
const RETRY: i64 = 20;

/// When and why the hub last failed, by [`ResolvedRevision::source`].
pub type HubFailures = HashMap<String, (i64, String)>;

pub struct ResolvedModel {
    /// With commits for revisions, and without the adapters that could not be resolved.
    pub model: InferenceModel,
    pub revisions: Vec<ResolvedRevision>,
    /// Why the model's own source has no commit.
    pub failure: Option<String>,
    pub broken_adapters: Vec<String>,
}

/// The hub source of the model or of one adapter.
struct Lookup<'a> {
    adapter: Option<&'a String>,
    repository: &'a HuggingFace,
    /// As in [`ResolvedRevision::source`].
    source: String,
}

struct Failure {
    message: String,
    /// Whether the hub was asked just now.
    is_from_hub: bool,
}

pub async fn resolve(
    hub: &Hub,
    model: &InferenceModel,
    secrets: &Secrets,
    known: &[ResolvedRevision],
    failures: &mut HubFailures,
    now: i64,
) -> ResolvedModel {
    failures.retain(|_, (time, _)| now - *time < RETRY);
    let mut lookups = Vec::from_iter(Lookup::new(None, &model.spec.source, 0));
    for adapter in &model.spec.adapters {
        lookups.extend(Lookup::new(Some(&adapter.name), &adapter.source, adapter.generation));
    }
    let commits: Vec<_> = lookups.iter().map(|lookup| lookup.commit(hub, secrets, known, failures)).collect();
    let commits = join_all(commits).await;

    let mut resolved =
        ResolvedModel { model: model.clone(), revisions: Vec::new(), failure: None, broken_adapters: Vec::new() };
    let spec = &mut resolved.model.spec;
    for (Lookup { adapter, source, .. }, commit) in lookups.into_iter().zip(commits) {
        match commit {
            Ok(commit) => {
                let own = spec.adapters.iter_mut().find(|found| Some(&found.name) == adapter);
                set_revision(own.map_or(&mut spec.source, |adapter| &mut adapter.source), &commit);
                resolved.revisions.push(ResolvedRevision { adapter: adapter.cloned(), source, commit });
            }
            Err(Failure { message, is_from_hub }) => {
                if is_from_hub {
                    failures.insert(source, (now, message.clone()));
                }
                if let Some(name) = adapter {
                    spec.adapters.retain(|adapter| adapter.name != *name);
                    resolved.broken_adapters.push(format!("adapter {name} is not served: {message}"));
                } else {
                    // The old pods still run the old commit, and an edit that is taken back finds it again.
                    resolved.revisions.extend(known.iter().find(|revision| revision.adapter.is_none()).cloned());
                    resolved.failure = Some(message);
                }
            }
        }
    }
    resolved
}

impl<'a> Lookup<'a> {
    fn new(adapter: Option<&'a String>, source: &'a SourceSpec, generation: i64) -> Option<Self> {
        let repository = source.hugging_face.as_ref()?;
        let mut source = format!("{}@{}", repository.repo, repository.revision);
        if generation != 0 {
            source += &format!("#{generation}");
        }
        Some(Self { adapter, repository, source })
    }

    async fn commit(
        &self,
        hub: &Hub,
        secrets: &Secrets,
        known: &[ResolvedRevision],
        failures: &HubFailures,
    ) -> Result<String, Failure> {
        let is_this = |known: &&ResolvedRevision| known.adapter.as_ref() == self.adapter && known.source == self.source;
        if let Some(revision) = known.iter().find(is_this) {
            return Ok(revision.commit.clone());
        }
        let HuggingFace { repo, revision, token_secret_ref } = self.repository;
        let token = token_secret_ref.as_ref().map(|reference| secrets.value(reference)).transpose();
        let token = token.map_err(|message| Failure { message, is_from_hub: false })?.map(String::from_utf8_lossy);
        if let Some((_, message)) = failures.get(&self.source) {
            return Err(Failure { message: message.clone(), is_from_hub: false });
        }
        hub.commit(repo, revision, token.as_deref()).await.map_err(|message| Failure { message, is_from_hub: true })
    }
}

fn set_revision(source: &mut SourceSpec, commit: &str) {
    if let Some(repository) = &mut source.hugging_face {
        repository.revision = commit.into();
    }
}
