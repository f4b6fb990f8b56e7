//! Pins each hub source to one commit, so that all replicas load the same files.

use std::collections::HashMap;

use futures::future::join_all;
use kvlodge_crds::Secrets;
use kvlodge_crds::resources::{InferenceModel, Pin, Source};

use crate::hub::Hub;

/// Seconds before the hub is asked again about a source that failed.
const RETRY: i64 = 20;

pub struct Pinned {
    /// With commits for revisions, and without the adapters that could not be pinned.
    pub model: InferenceModel,
    pub pins: Vec<Pin>,
    /// Why the model's own source has no commit.
    pub failure: Option<String>,
    pub broken_adapters: Vec<String>,
}

pub async fn pin(
    hub: &Hub,
    model: &InferenceModel,
    secrets: &Secrets,
    known: &[Pin],
    failures: &mut HashMap<String, (i64, String)>,
    now: i64,
) -> Pinned {
    failures.retain(|_, (time, _)| now - *time < RETRY);
    let adapters = model.spec.adapters.iter().map(|adapter| (Some(&adapter.name), &adapter.source, adapter.generation));
    let sources = std::iter::once((None, &model.spec.source, 0)).chain(adapters);
    let recent_failures = &*failures;
    let lookups = sources.filter_map(|(adapter, source, generation)| {
        let repository = source.hugging_face.as_ref()?;
        let mut source = format!("{}@{}", repository.repo, repository.revision);
        if generation != 0 {
            source += &format!("#{generation}");
        }
        Some(async move {
            let pinned = known.iter().find(|pin| pin.adapter.as_ref() == adapter && pin.source == source);
            let token = repository.token_secret_ref.as_ref().map(|reference| secrets.value(reference)).transpose();
            let commit = match (pinned, token, recent_failures.get(&source)) {
                (Some(pin), _, _) => Ok(pin.commit.clone()),
                (None, Err(missing), _) => Err((missing, false)),
                (None, _, Some((_, failure))) => Err((failure.clone(), false)),
                (None, Ok(token), None) => {
                    let token = token.map(String::from_utf8_lossy);
                    let answer = hub.commit(&repository.repo, &repository.revision, token.as_deref()).await;
                    answer.map_err(|failure| (failure, true))
                }
            };
            (adapter.cloned(), source, commit)
        })
    });
    let lookups: Vec<_> = lookups.collect();

    let mut pinned = Pinned { model: model.clone(), pins: Vec::new(), failure: None, broken_adapters: Vec::new() };
    let spec = &mut pinned.model.spec;
    for (adapter, source, commit) in join_all(lookups).await {
        match commit {
            Ok(commit) => {
                let own = spec.adapters.iter_mut().find(|found| Some(&found.name) == adapter.as_ref());
                set_revision(own.map_or(&mut spec.source, |adapter| &mut adapter.source), &commit);
                pinned.pins.push(Pin { adapter, source, commit });
            }
            Err((failure, is_from_hub)) => {
                if is_from_hub {
                    failures.insert(source, (now, failure.clone()));
                }
                if let Some(name) = adapter {
                    spec.adapters.retain(|adapter| adapter.name != name);
                    pinned.broken_adapters.push(format!("adapter {name} is not served: {failure}"));
                } else {
                    // The old pods still run the old commit, and an edit that is taken back finds it again.
                    pinned.pins.extend(known.iter().find(|pin| pin.adapter.is_none()).cloned());
                    pinned.failure = Some(failure);
                }
            }
        }
    }
    pinned
}

fn set_revision(source: &mut Source, commit: &str) {
    if let Some(repository) = &mut source.hugging_face {
        repository.revision = commit.into();
    }
}
