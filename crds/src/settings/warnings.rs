//! What is valid in settings, and probably not what their author meant.

use super::{Amount, Budget, DEFAULT_POOL_BYTES, Device, KvDtype, Model, Settings};
use crate::Problem;

/// Ends each warning about a model that has no policy.
pub const OPEN_TO_ANYONE: &str = "anyone who can reach the model is served, with no key";
/// In bf16. Published models take ten times as much and more.
const FEWEST_TOKEN_BYTES: u64 = 1 << 10;
/// More than a GPU has.
const MOST_CUDA_POOL_BYTES: u64 = 1 << 40;

#[derive(Clone, Copy)]
pub struct PoolShape {
    pub blocks: u64,
    pub block_bytes: u64,
}

impl PoolShape {
    /// The smallest blocks that the model may turn out to have. A budget that holds none of these holds none at all.
    fn finest(model: &Model) -> Self {
        let default_bytes = if model.device == Device::Cpu { DEFAULT_POOL_BYTES } else { MOST_CUDA_POOL_BYTES };
        let token_bytes = match model.kv_dtype {
            KvDtype::Bf16 => FEWEST_TOKEN_BYTES,
            KvDtype::Int8 => FEWEST_TOKEN_BYTES / 2,
        };
        let block_bytes = token_bytes * model.block_size.max(1) as u64;
        Self { blocks: model.pool_bytes.unwrap_or(default_bytes) / block_bytes, block_bytes }
    }

    /// What the amount is and how to mend it, if it is more than 0 and less than a block.
    fn describe_if_empty(self, amount: Amount) -> Option<(String, String)> {
        if amount.units(self.blocks, self.block_bytes) > 0 {
            return None;
        }
        match amount {
            Amount::Bytes(0) | Amount::Millionths(0 | Amount::WHOLE) => None,
            Amount::Bytes(bytes @ ..=100) => Some((format!("{bytes} bytes"), format!("write {bytes}% or {bytes}Mi"))),
            Amount::Bytes(bytes) => Some((format!("{bytes} bytes"), "raise it".into())),
            Amount::Millionths(share) => Some((format!("{}%", f64::from(share) / 1e4), "raise it".into())),
        }
    }
}

impl Settings {
    /// Whether no key is asked for.
    pub fn is_open(&self) -> bool {
        self.policy.as_ref().is_some_and(|policy| policy.open)
    }

    /// The budgets that round down to no block. Without a replica's pool, only those that do so for any model.
    pub fn empty_budgets(&self, pool: Option<PoolShape>) -> Vec<Problem> {
        let Some(policy) = &self.policy else { return Vec::new() };
        let pool = pool.unwrap_or_else(|| PoolShape::finest(&self.model));
        let mut problems = Vec::new();
        let mut check = |field: &str, owner: &str, budget: Budget| {
            let parts = [
                ("guaranteed", budget.guaranteed, "nothing is guaranteed"),
                ("limit", budget.limit, "every request is refused"),
            ];
            for (name, amount, result) in parts {
                if let Some((amount, advice)) = pool.describe_if_empty(amount) {
                    let message =
                        format!("for {owner}, {name} is {amount}, less than one block, so {result}: {advice}");
                    problems.push(Problem::at(format!("{field}.memory.{name}"), message));
                }
            }
        };
        for (index, tenant) in policy.tenants.iter().enumerate() {
            check(&format!("spec.tenants[{index}]"), &format!("tenant {}", tenant.name), tenant.terms.budget);
        }
        if let Some(terms) = &policy.unlisted {
            check("spec.unlistedTenants", "unlisted tenants", terms.budget);
        }
        problems
    }
}
