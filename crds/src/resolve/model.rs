//! Validates an InferenceModel and fills in its defaults.

use std::sync::LazyLock;
use std::time::Duration;

use kube::ResourceExt;
use regex::Regex;

use super::{Inputs, Secrets, require};
use crate::Problem;
use crate::resources::{
    self, Device, Forwarding, InferenceModelSpec, KvDtype, MODEL_NAME, MODEL_NAME_RULE, Period, Placement,
    Quantization, Size,
};
use crate::settings::{
    Adapter, DEFAULT_BLOCK_SIZE, DEFAULT_PRESSURE_WINDOW, Digest, Location, Model, Settings, Spill, Token,
    allowed_origin,
};

const SHORTEST_INTER_TOKEN_TARGET: Duration = Duration::from_millis(1);

static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(MODEL_NAME).expect("the pattern is valid"));

/// The model's settings, with no policy yet.
pub(super) fn settings(
    &Inputs { model: resource, secrets, root_secret, .. }: &Inputs,
    degraded: &mut Vec<Problem>,
) -> Result<Settings, Problem> {
    let name = resource.name_any();
    let spec = &resource.spec;
    require(NAME.is_match(&name), "metadata.name", MODEL_NAME_RULE)?;
    let has_kernels = spec.device != Device::Cuda || spec.quantization == Quantization::None;
    require(has_kernels, "spec.quantization", "int8 and int4 cannot be used with device: cuda")?;
    if let Some(autoscaling) = &spec.autoscaling {
        let field = "spec.autoscaling";
        require(spec.placement != Placement::PerNode, field, "autoscaling cannot be used with placement: PerNode")?;
        require(autoscaling.min_replicas <= autoscaling.max_replicas, field, "minReplicas cannot exceed maxReplicas")?;
        duration(&autoscaling.scale_down_delay, "spec.autoscaling.scaleDownDelay")?;
    }
    duration(&spec.rollout.surge_timeout, "spec.rollout.surgeTimeout")?;
    let pressure_window = duration(&spec.pressure_window, "spec.pressureWindow")?.unwrap_or(DEFAULT_PRESSURE_WINDOW);
    require(pressure_window.as_secs() >= 1, "spec.pressureWindow", "must be at least 1s")?;
    let inter_token_target = inter_token_target(spec)?;

    let cache = &spec.kv_cache;
    let has_dtype = spec.device != Device::Cuda || cache.dtype != KvDtype::Int8;
    require(has_dtype, "spec.kvCache.dtype", "int8 cannot be used with device: cuda, whose pool is always bf16")?;
    let pool_bytes = cache.memory.as_ref().map(|size| bytes(size, "spec.kvCache.memory")).transpose()?;
    require(pool_bytes != Some(0), "spec.kvCache.memory", "must be more than 0")?;
    fits_container(spec, pool_bytes)?;
    let spill = cache.spill.as_ref().map(|spill| {
        bytes(&spill.size, "spec.kvCache.spill.size").map(|bytes| Spill { path: spill.path.clone().into(), bytes })
    });
    let model = Model {
        name,
        source: source(&spec.source, "spec.source")?,
        device: spec.device,
        quantization: spec.quantization,
        max_context: spec.max_context.map(|tokens| tokens as usize),
        pool_bytes,
        block_size: cache.block_size.map_or(DEFAULT_BLOCK_SIZE, |tokens| tokens as usize),
        spill: spill.transpose()?,
        adapter_bytes: spec.adapter_memory.as_ref().map(|size| bytes(size, "spec.adapterMemory")).transpose()?,
        pressure_window,
        kv_dtype: cache.dtype,
    };
    let hub_token = token(&spec.source, secrets).unwrap_or_else(|message| {
        degraded.push(Problem::at("spec.source.huggingFace.tokenSecretRef", message));
        None
    });

    let mut adapters = Vec::new();
    for (index, adapter) in spec.adapters.iter().enumerate() {
        let name = adapter.name.clone();
        let field = |rest| format!("spec.adapters[{index}].{rest}");
        let distinct = name != model.name && !spec.served_names.contains(&name);
        require(distinct, &field("name"), "an adapter cannot have the model's name or one of its servedNames")?;
        let source = source(&adapter.source, &field("source"))?;
        match token(&adapter.source, secrets) {
            Ok(hub_token) => adapters.push(Adapter { name, source, hub_token, generation: adapter.generation }),
            Err(message) => degraded.push(Problem::at(
                field("source.huggingFace.tokenSecretRef"),
                format!("adapter {name} is not served: {message}"),
            )),
        }
    }
    let served_names = spec.served_names.clone();
    let forwarding = spec.routing.forwarding == Forwarding::Enabled;
    let peer_key = Digest::peer_key(root_secret);
    Ok(Settings {
        model,
        hub_token,
        served_names,
        adapters,
        forwarding,
        peer_key,
        policy: None,
        fallback: None,
        inter_token_target,
        allowed_origins: allowed_origins(spec)?,
    })
}

fn allowed_origins(spec: &InferenceModelSpec) -> Result<Vec<String>, Problem> {
    let origins = spec.cors.allowed_origins.iter().map(|origin| allowed_origin(origin));
    origins.collect::<Result<_, _>>().map_err(|message| Problem::at("spec.cors.allowedOrigins", message))
}

fn inter_token_target(spec: &InferenceModelSpec) -> Result<Option<Duration>, Problem> {
    let field = "spec.scheduling.interTokenTarget";
    let target = duration(&spec.scheduling.inter_token_target, field)?;
    require(target.is_none_or(|target| target >= SHORTEST_INTER_TOKEN_TARGET), field, "must be at least 1ms")?;
    Ok(target)
}

/// Only a replica knows the size of the weights, so this catches only a pool that can never fit.
fn fits_container(spec: &InferenceModelSpec, pool_bytes: Option<u64>) -> Result<(), Problem> {
    let limit = spec.pod.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get("memory"));
    let limit = limit.map(|limit| bytes(&Size(limit.clone()), "spec.pod.resources.limits.memory")).transpose()?;
    let Some((pool, limit)) = pool_bytes.zip(limit).filter(|_| spec.device == Device::Cpu) else { return Ok(()) };
    let message = format!("a pool of {pool} bytes does not fit the container's memory limit of {limit}");
    require(pool < limit, "spec.kvCache.memory", &message)
}

fn source(source: &resources::SourceSpec, field: &str) -> Result<Location, Problem> {
    match (&source.hugging_face, &source.path) {
        (Some(hub), None) => Ok(Location::Hub { repo: hub.repo.clone(), revision: hub.revision.clone() }),
        (None, Some(path)) => Ok(Location::Path(path.into())),
        _ => Err(Problem::at(field, "set exactly one of huggingFace and path")),
    }
}

fn token(source: &resources::SourceSpec, secrets: &Secrets) -> Result<Option<Token>, String> {
    let reference = source.hugging_face.as_ref().and_then(|hub| hub.token_secret_ref.as_ref());
    reference.map(|reference| Ok(Token(String::from_utf8_lossy(secrets.value(reference)?).into()))).transpose()
}

fn bytes(size: &Size, field: &str) -> Result<u64, Problem> {
    size.bytes().map_err(|message| Problem::at(field, message))
}

pub(super) fn duration(period: &Option<Period>, field: &str) -> Result<Option<Duration>, Problem> {
    period.as_ref().map(Period::duration).transpose().map_err(|message| Problem::at(field, message))
}
