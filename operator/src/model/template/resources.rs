//! What the daemon's container asks of its node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kvlodge_crds::settings::{DEFAULT_POOL_BYTES, Device, Model};

pub const GPU: &str = "nvidia.com/gpu";
/// Memory requested besides a CPU pod's pool.
const CPU_OVERHEAD: u64 = 2 << 30;
const CUDA_HOST_MEMORY: u64 = 4 << 30;
const DEFAULT_CPU_REQUEST: &str = "1";

pub fn with_defaults(
    given: Option<ResourceRequirements>,
    model: &Model,
    gets_default_cpu: bool,
) -> ResourceRequirements {
    let mut resources = given.unwrap_or_default();
    let memory_bytes = match model.device {
        Device::Cpu => model.pool_bytes.unwrap_or(DEFAULT_POOL_BYTES).saturating_add(CPU_OVERHEAD),
        Device::Cuda => CUDA_HOST_MEMORY,
    };
    request_unless_stated(&mut resources, "memory", format!("{}Mi", memory_bytes.div_ceil(1 << 20)));
    match model.device {
        Device::Cpu if gets_default_cpu => request_unless_stated(&mut resources, "cpu", DEFAULT_CPU_REQUEST.into()),
        Device::Cpu => {}
        Device::Cuda => ask_for_gpu(&mut resources),
    }
    resources
}

/// With a limit alone, Kubernetes requests the limit.
fn request_unless_stated(resources: &mut ResourceRequirements, name: &str, amount: String) {
    let is_stated = resources.requests.iter().chain(&resources.limits).any(|amounts| amounts.contains_key(name));
    if !is_stated {
        resources.requests.get_or_insert_default().insert(name.into(), Quantity(amount));
    }
}

fn ask_for_gpu(resources: &mut ResourceRequirements) {
    // Another name under nvidia.com, such as a MIG slice, takes the whole GPU's place.
    let has_limit = resources.limits.iter().flat_map(BTreeMap::keys).any(|name| name.starts_with("nvidia.com/"));
    if !has_limit {
        let requested = resources.requests.as_ref().and_then(|requests| requests.get(GPU));
        let count = requested.cloned().unwrap_or(Quantity("1".into()));
        resources.limits.get_or_insert_default().insert(GPU.into(), count);
    }
}
