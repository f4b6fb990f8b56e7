//! Keeps the stores current, and says which resources each change concerns.

use std::sync::Arc;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::DynamicObject;
use kube::core::PartialObjectMeta;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::{Cluster, Key, Kind, MODEL_LABEL, key, policy_name};
use crate::retry::{Backoff, LONGEST_FOR_WATCH};

pub struct Queue(UnboundedSender<Key>);

impl Queue {
    pub fn push(&self, key: Key) {
        // The receiver goes only when the operator stops.
        _ = self.0.unbounded_send(key);
    }
}

/// What must be driven for a [`Cluster`] to stay current.
pub struct Watches {
    pub running: futures::future::BoxFuture<'static, ()>,
    pub models: UnboundedReceiver<Key>,
    pub policies: UnboundedReceiver<Key>,
}

impl Cluster {
    pub fn new(client: Client, namespace: Option<&str>) -> (Arc<Self>, Watches) {
        let writers = Kind::ALL.map(|kind| (kind, Writer::new(kind.resource())));
        let (model_queue, models) = unbounded();
        let (policy_queue, policies) = unbounded();
        let cluster = Arc::new(Self {
            client,
            stores: writers.iter().map(|(kind, writer)| (*kind, writer.as_reader())).collect(),
            secrets: Default::default(),
            model_queue: Queue(model_queue),
            policy_queue: Queue(policy_queue),
            retries: Default::default(),
        });
        let watches = join_all(writers.map(|(kind, writer)| {
            let events = cluster.events(kind, namespace);
            cluster.clone().follow(kind, events, writer)
        }));
        (cluster, Watches { running: Box::pin(async move { _ = watches.await }), models, policies })
    }

    pub async fn synced(&self) {
        join_all(self.stores.values().map(|store| store.wait_until_ready())).await;
    }

    fn events(&self, kind: Kind, namespace: Option<&str>) -> BoxStream<'static, watcher::Result<Event<DynamicObject>>> {
        fn api<K: kube::Resource<DynamicType = kube::api::ApiResource, Scope = kube::core::DynamicResourceScope>>(
            client: Client,
            kind: Kind,
            namespace: Option<&str>,
        ) -> Api<K> {
            match namespace {
                Some(namespace) => Api::namespaced_with(client, namespace, &kind.resource()),
                None => Api::all_with(client, &kind.resource()),
            }
        }
        let client = self.client.clone();
        let config = watcher::Config::default();
        let config = match kind {
            Kind::InferenceModel | Kind::CachePolicy => config,
            Kind::Secret => {
                let api = api::<PartialObjectMeta<DynamicObject>>(client, kind, namespace);
                return watcher::watcher(api, config).map_ok(bare_event).boxed();
            }
            _ => config.labels(MODEL_LABEL),
        };
        watcher::watcher(api(client, kind, namespace), config).boxed()
    }

    async fn follow(
        self: Arc<Self>,
        kind: Kind,
        mut events: BoxStream<'static, watcher::Result<Event<DynamicObject>>>,
        mut writer: Writer<DynamicObject>,
    ) {
        let mut backoff = Backoff::up_to(LONGEST_FOR_WATCH);
        while let Some(event) = events.next().await {
            let event = match event {
                Ok(event) => event.modify(|object| object.metadata.managed_fields = None),
                Err(error) => {
                    tracing::warn!(?kind, %error, "a watch failed, and will be tried again");
                    tokio::time::sleep(backoff.next_delay()).await;
                    continue;
                }
            };
            // `Init` comes before each attempt to list, so it shows no success.
            if !matches!(event, Event::Init) {
                backoff = Backoff::up_to(LONGEST_FOR_WATCH);
            }
            writer.apply_watcher_event(&event);
            match event {
                Event::Apply(object) => self.notice(kind, &object, false),
                Event::Delete(object) => self.notice(kind, &object, true),
                // Any change may have been missed before a new list.
                Event::InitDone => self.notice_all(),
                Event::Init | Event::InitApply(_) => {}
            }
        }
    }

    fn notice(&self, kind: Kind, object: &DynamicObject, deleted: bool) {
        let namespace = object.namespace().unwrap_or_default();
        let name = object.name_any();
        let own = key(kind, &namespace, &name);
        if deleted {
            self.secrets.forget(&own);
            self.retries.forget(&own);
        }
        if let Some(model) = object.labels().get(MODEL_LABEL) {
            self.model_queue.push(key(Kind::InferenceModel, &namespace, model));
        }
        match kind {
            Kind::InferenceModel => {
                self.model_queue.push(own);
                let concerns = |policy: &DynamicObject| {
                    let counted =
                        policy.data["status"]["models"].as_array().is_some_and(|all| all.contains(&json!(name)));
                    let named = !deleted && policy_name(object) == policy.metadata.name.as_deref();
                    counted != named
                };
                for policy in self.list(Kind::CachePolicy, &namespace, concerns) {
                    self.policy_queue.push(key(Kind::CachePolicy, &namespace, &policy.name_any()));
                }
            }
            Kind::CachePolicy => {
                self.policy_queue.push(own);
                for model in self.models_using(&namespace, &name) {
                    self.model_queue.push(key(Kind::InferenceModel, &namespace, &model.name_any()));
                }
            }
            Kind::Secret => {
                for reader in self.secrets.readers_of(&own) {
                    let is_model = reader.dyntype == Kind::InferenceModel.resource();
                    let queue = if is_model { &self.model_queue } else { &self.policy_queue };
                    queue.push(reader);
                }
            }
            _ => {}
        }
    }

    fn notice_all(&self) {
        for (kind, queue) in [(Kind::InferenceModel, &self.model_queue), (Kind::CachePolicy, &self.policy_queue)] {
            for object in self.store(kind).state() {
                queue.push(key(kind, &object.namespace().unwrap_or_default(), &object.name_any()));
            }
        }
    }
}

fn bare_event(event: Event<PartialObjectMeta<DynamicObject>>) -> Event<DynamicObject> {
    let bare = |mut secret: PartialObjectMeta<DynamicObject>| {
        // `kubectl apply` copies a Secret's values into an annotation.
        secret.metadata.annotations = None;
        DynamicObject { types: None, metadata: secret.metadata, data: json!({}) }
    };
    match event {
        Event::Apply(secret) => Event::Apply(bare(secret)),
        Event::Delete(secret) => Event::Delete(bare(secret)),
        Event::InitApply(secret) => Event::InitApply(bare(secret)),
        Event::Init => Event::Init,
        Event::InitDone => Event::InitDone,
    }
}
