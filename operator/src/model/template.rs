//! Builds a model's pod template. It changes exactly when the pods must be replaced.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kvlodge_crds::resources::{Device, InferenceModel, Placement};
use kvlodge_crds::settings::{DEFAULT_POOL_BYTES, MODEL_VARIABLE, Model};
use serde_json::{Value, json};

use super::build::{self, SETTINGS_KEY};
use crate::cluster::{MODEL_LABEL, drop_nulls, fingerprint};
use crate::options::Options;

pub const HTTP_PORT: u16 = 8000;
pub const ADMIN_PORT: u16 = 8001;
pub const TEMPLATE_ANNOTATION: &str = "kvlodge.dev/template";
pub const DEFAULT_IMAGE_PART: &str = "the default image";

const SETTINGS_FOLDER: &str = "/etc/kvlodge";
const CACHE_FOLDER: &str = "/var/cache/kvlodge";
const GPU: &str = "nvidia.com/gpu";
const USER: u32 = 65532;
/// Memory requested besides a CPU pod's pool.
const CPU_OVERHEAD: u64 = 2 << 30;
const CUDA_HOST_MEMORY: u64 = 4 << 30;
const DEFAULT_CPU_REQUEST: &str = "1";
const GRACE_SECONDS: i64 = 600;
/// A stopping pod serves on for this long, until no node sends it new connections.
const UNROUTING_SECONDS: u32 = 5;

pub struct Template {
    pub value: Value,
    /// A fingerprint of each thing that a user can change, to say later which of them did.
    pub parts: BTreeMap<String, String>,
}

impl Template {
    pub fn new(resource: &InferenceModel, model: &Model, options: &Options, gets_default_cpu: bool) -> Self {
        let (name, is_cuda) = (resource.name_any(), model.device == Device::Cuda);
        let namespace = resource.namespace().unwrap_or_default();
        let mut pod = json!(resource.spec.pod);
        drop_nulls(&mut pod);
        let default_image = options.cuda_image.as_ref().filter(|_| is_cuda).unwrap_or(&options.daemon_image);
        let (volumes, mounts) = volumes(resource, model, &pod);

        let container = json!({
            "name": "kvlodge",
            "image": resource.spec.pod.image.as_ref().unwrap_or(default_image),
            "command": ["kvlodge"],
            "args": [
                "serve", "--settings", format!("{SETTINGS_FOLDER}/{SETTINGS_KEY}"),
                "--listen", format!("0.0.0.0:{HTTP_PORT}"), "--admin-listen", format!("0.0.0.0:{ADMIN_PORT}"),
                "--peers", format!("{}.{namespace}.svc:{ADMIN_PORT}", build::peers_name(resource)),
            ],
            "ports": [{"name": "http", "containerPort": HTTP_PORT}, {"name": "admin", "containerPort": ADMIN_PORT}],
            "env": environment(model, &pod, options),
            "envFrom": pod["envFrom"],
            "resources": resources(resource, model, gets_default_cpu),
            "volumeMounts": mounts,
            "securityContext": overlaid(container_security(), &pod["containerSecurityContext"]),
            // `/healthz` answers during a download, however long, so there is no start-up probe to outlast.
            "livenessProbe": probe("/healthz", 10, 6),
            "readinessProbe": probe("/readyz", 2, 3),
            "lifecycle": {"preStop": {"sleep": {"seconds": UNROUTING_SECONDS}}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        let init_containers = items(&pod["initContainers"]).map(|mut container| {
            container["securityContext"] = overlaid(container_security(), &container["securityContext"]);
            overlaid(json!({"terminationMessagePolicy": "FallbackToLogsOnError"}), &container)
        });
        let gpu_toleration = is_cuda.then(|| json!({"key": GPU, "operator": "Exists", "effect": "NoSchedule"}));
        let pull_secrets = options.image_pull_secrets.iter().map(|name| json!({"name": name}));
        let spread = (resource.spec.placement == Placement::Replicated).then(|| {
            json!([{
                "topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": {MODEL_LABEL: name}}, "matchLabelKeys": ["pod-template-hash"],
            }])
        });
        let security = json!({
            "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"},
        });
        let mut spec = json!({
            "containers": [container],
            "initContainers": init_containers.collect::<Vec<_>>(),
            "volumes": volumes,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": overlaid(security, &pod["securityContext"]),
            "tolerations": items(&pod["tolerations"]).chain(gpu_toleration).collect::<Vec<_>>(),
            "imagePullSecrets": merged(pull_secrets, &pod["imagePullSecrets"], "name"),
            "topologySpreadConstraints": spread,
            "runtimeClassName": options.cuda_runtime_class.as_ref().filter(|_| is_cuda),
            "terminationGracePeriodSeconds": GRACE_SECONDS,
        });
        for field in [
            "nodeSelector",
            "affinity",
            "topologySpreadConstraints",
            "serviceAccountName",
            "priorityClassName",
            "runtimeClassName",
            "terminationGracePeriodSeconds",
        ] {
            if let Some(value) = pod.get(field) {
                spec[field] = value.clone();
            }
        }
        if spec["terminationGracePeriodSeconds"].as_u64().is_some_and(|grace| grace < UNROUTING_SECONDS.into()) {
            // The API server refuses a sleep that is longer than the grace period.
            spec["containers"][0]["lifecycle"] = Value::Null;
        }

        let labels = overlaid(overlaid(build::labels(resource), &pod["labels"]), &build::pod_selector(resource));
        let mut value = json!({"metadata": {"labels": labels, "annotations": pod["annotations"]}, "spec": spec});
        drop_nulls(&mut value);
        value["metadata"]["annotations"][TEMPLATE_ANNOTATION] = fingerprint(&value).into();
        Self { value, parts: parts(model, &pod, default_image) }
    }
}

fn parts(model: &Model, pod: &Value, default_image: &str) -> BTreeMap<String, String> {
    let Model {
        name: _,
        source,
        device,
        quantization,
        max_context,
        pool_bytes,
        block_size,
        spill,
        adapter_bytes,
        pressure_window,
    } = model;
    let own = json!({
        "source": source, "device": device, "quantization": quantization, "maxContext": max_context,
        "kvCache": [pool_bytes, block_size, spill], "adapterMemory": adapter_bytes, "pressureWindow": pressure_window,
    });
    let mut parts = BTreeMap::new();
    for (prefix, fields) in [("spec", &own), ("spec.pod", pod)] {
        let fields = fields.as_object().into_iter().flatten();
        parts.extend(fields.map(|(name, value)| (format!("{prefix}.{name}"), fingerprint(value))));
    }
    if pod.get("image").is_none() {
        parts.insert(DEFAULT_IMAGE_PART.into(), default_image.into());
    }
    parts
}

fn resources(resource: &InferenceModel, model: &Model, gets_default_cpu: bool) -> Value {
    let given = resource.spec.pod.resources.clone().unwrap_or_default();
    let mut resources = json!(given);
    let limit = given.limits.as_ref().and_then(|limits| limits.get("memory"));
    let wanted = match model.device {
        Device::Cpu => model.pool_bytes.unwrap_or(DEFAULT_POOL_BYTES).saturating_add(CPU_OVERHEAD),
        Device::Cuda => {
            let mut limits = given.limits.iter().flatten();
            // Another name under nvidia.com, such as a MIG slice, takes the whole GPU's place.
            if !limits.any(|(name, _)| name.starts_with("nvidia.com/")) {
                resources["limits"][GPU] = resources["requests"].get(GPU).cloned().unwrap_or("1".into());
            }
            CUDA_HOST_MEMORY
        }
    };
    // With a limit alone, Kubernetes requests the limit.
    if limit.is_none() && resources["requests"].get("memory").is_none() {
        resources["requests"]["memory"] = format!("{}Mi", wanted.div_ceil(1 << 20)).into();
    }
    let states_cpu = given.requests.iter().chain(&given.limits).any(|amounts| amounts.contains_key("cpu"));
    if model.device == Device::Cpu && gets_default_cpu && !states_cpu {
        resources["requests"]["cpu"] = DEFAULT_CPU_REQUEST.into();
    }
    resources
}

fn volumes(resource: &InferenceModel, model: &Model, pod: &Value) -> (Vec<Value>, Vec<Value>) {
    let secret = json!({"secret": {"secretName": build::settings_name(resource), "defaultMode": 0o440}});
    let empty = || json!({"emptyDir": {}});
    let spill = model.spill.as_ref().and_then(|spill| Some(("spill", spill.path.to_str()?, empty())));
    let own = [("settings", SETTINGS_FOLDER, secret), ("cache", CACHE_FOLDER, empty()), ("tmp", "/tmp", empty())];
    let (mut volumes, mut mounts): (Vec<_>, Vec<_>) =
        (items(&pod["volumes"]).collect(), items(&pod["volumeMounts"]).collect());
    for (name, folder, mut volume) in own.into_iter().chain(spill) {
        let is_taken = |mount: &Value| mount["mountPath"].as_str().map(std::path::Path::new) == Some(folder.as_ref());
        if !mounts.iter().any(is_taken) {
            volume["name"] = format!("kvlodge-{name}").into();
            mounts.push(json!({"name": volume["name"], "mountPath": folder}));
            volumes.push(volume);
        }
    }
    (volumes, mounts)
}

fn environment(model: &Model, pod: &Value, options: &Options) -> Vec<Value> {
    // Kubernetes would expand `$(NAME)` in a path.
    let model = json!(model).to_string().replace('$', "$$");
    let endpoint = options.hub_endpoint.as_ref().map(|url| ("HF_ENDPOINT", url.as_str().trim_end_matches('/')));
    let own = [(MODEL_VARIABLE, model.as_str()), ("HF_HOME", CACHE_FOLDER), ("HOME", CACHE_FOLDER)];
    merged(
        own.into_iter().chain(endpoint).map(|(name, value)| json!({"name": name, "value": value})),
        &pod["env"],
        "name",
    )
}

fn container_security() -> Value {
    json!({"readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}})
}

fn probe(path: &str, period: u32, failures: u32) -> Value {
    json!({"httpGet": {"path": path, "port": "admin"}, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
}

fn items(list: &Value) -> impl Iterator<Item = Value> {
    list.as_array().into_iter().flatten().cloned()
}

/// The defaults that `given` has no item for, then `given`.
fn merged(defaults: impl Iterator<Item = Value>, given: &Value, key: &str) -> Vec<Value> {
    defaults.filter(|default| !items(given).any(|item| item[key] == default[key])).chain(items(given)).collect()
}

fn overlaid(mut base: Value, top: &Value) -> Value {
    for (name, value) in top.as_object().into_iter().flatten() {
        base[name] = value.clone();
    }
    base
}
