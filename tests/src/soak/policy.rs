//! The soak's manifests, and the edits that they go through.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::weights::Sizes;
use crate::{Manifests, write_adapter};

pub const TENANTS: [&str; 3] = ["first", "second", "third"];
/// Fills its guarantee on the steady replica at the start, and asks nothing more.
pub const SLEEPER: &str = "sleeper";
pub const GATEWAY_KEY: &str = "sk-key-of-the-gateway";
pub const SHARED_TEXT: &str = "Hello there";
pub const INVOCATION: [u32; 2] = [40_001, 40_002];
pub const POOL_BLOCKS: u64 = 16;
pub const GUARANTEED_BLOCKS: u64 = 2;
pub const SPILL_BLOCKS: u64 = 64;
/// The least holds the largest case.
const LIMIT_BLOCKS: [u64; 4] = [10, 4, 6, 5];

pub struct Policy {
    pub manifests: Manifests,
    pub block_bytes: u64,
    folder: TempDir,
}

impl Policy {
    pub fn new(model: &Path) -> Self {
        let (block_bytes, folder) = (Sizes::of(model).block_bytes(), tempfile::tempdir().unwrap());
        let memory = json!({"guaranteed": GUARANTEED_BLOCKS * block_bytes, "limit": POOL_BLOCKS * block_bytes});
        let tenants =
            TENANTS.into_iter().chain([SLEEPER]).map(|name| (name, json!({"adapters": ["*"], "memory": memory})));
        let mut manifests = Manifests::of_model(model, POOL_BLOCKS, Value::from_iter(tenants));
        manifests.keys["gateway"] = GATEWAY_KEY.into();
        manifests.policy["trustedHeader"] = json!({"gatewayKeySecretRef": {"name": "keys", "key": "gateway"}});
        manifests.policy["unlistedTenants"] = json!({"memory": {"limit": 4 * block_bytes}});
        manifests.policy["sharedPrefixes"] = json!([{"name": "greeting", "text": SHARED_TEXT}]);

        let adapter = |name: &str, seed, invocation| {
            write_adapter(&folder.path().join(name), model, seed, invocation);
            json!({"name": name, "source": {"path": folder.path().join(name)}})
        };
        manifests.model["adapters"] =
            json!([adapter("tuned", 1, None), adapter("retuned", 2, None), adapter("activated", 3, Some(&INVOCATION))]);
        Self { manifests, block_bytes, folder }
    }

    pub fn volume(&self) -> PathBuf {
        self.folder.path().join("spill")
    }

    /// From here on `retuned` is no adapter of its own, only the other content that `tuned` can have.
    pub fn prepare_for_replicas(&mut self) {
        self.manifests.model["adapters"].as_array_mut().unwrap().remove(1);
        let spill = json!({"path": self.volume(), "size": SPILL_BLOCKS * self.block_bytes});
        self.manifests.model["kvCache"]["spill"] = spill;
    }

    pub fn load_adapter(&mut self, generation: u64, is_retuned: bool) {
        let path = self.folder.path().join(if is_retuned { "retuned" } else { "tuned" });
        self.manifests.model["adapters"][0] =
            json!({"name": "tuned", "source": {"path": path}, "generation": generation});
    }

    /// The bytes beyond whole blocks make every edit differ from the one before, as the rounds do in those below.
    pub fn change_limit(&mut self, round: u64) {
        let limit = LIMIT_BLOCKS[round as usize % LIMIT_BLOCKS.len()] * self.block_bytes + round % self.block_bytes;
        self.tenant_of(round)["memory"]["limit"] = limit.into();
    }

    pub fn change_salt(&mut self, round: u64) {
        self.tenant_of(round + 1)["salt"] = json!({"generation": round + 2});
    }

    /// Every other one is so short that blocks expire.
    pub fn change_ttl(&mut self, round: u64) {
        let milliseconds = [500, 3_600_000][round as usize % 2] + round;
        self.tenant_of(round + 2)["ttl"] = format!("{milliseconds}ms").into();
    }

    pub fn change_shared_prefix(&mut self, round: u64) {
        self.manifests.policy["sharedPrefixes"][0]["text"] = format!("{SHARED_TEXT} {}", round % 2).into();
    }

    /// Leaves no block that anyone could match.
    pub fn forget_everything(&mut self) {
        for name in TENANTS.into_iter().chain([SLEEPER]) {
            self.manifests.tenant(name)["salt"] = json!({"generation": 1 << 30});
        }
        self.manifests.policy["sharedPrefixes"] = json!([]);
        self.manifests.policy.as_object_mut().unwrap().remove("unlistedTenants");
    }

    fn tenant_of(&mut self, round: u64) -> &mut Value {
        self.manifests.tenant(TENANTS[round as usize % TENANTS.len()])
    }
}
