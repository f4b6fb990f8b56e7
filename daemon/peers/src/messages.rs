//! The JSON that replicas send each other.

use std::time::Duration;

use kvlodge_backend::{Digest, Token};
use kvlodge_cache::{Content, HandoverChain, Tenant};
use kvlodge_routing::Load;
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Tells a replica its own address from the others.
    pub instance: u64,
    #[serde(with = "hex")]
    pub numerics: Digest,
    pub agreement: Option<String>,
    pub is_draining: bool,
    #[serde(deserialize_with = "count")]
    pub pool_blocks: usize,
    #[serde(deserialize_with = "count")]
    pub free_blocks: usize,
    #[serde(deserialize_with = "count")]
    pub queued_tokens: usize,
    #[serde(deserialize_with = "count")]
    pub streams: usize,
    /// In tenths, so that its fading is not news at every tick.
    pub recent_requests: u64,
}

/// Capped, so that no sum of what peers tell overflows.
fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    Ok(usize::deserialize(deserializer)?.min(u32::MAX as usize))
}

impl Status {
    pub fn load(&self) -> Load {
        Load {
            queued_tokens: self.queued_tokens,
            streams: self.streams,
            recent_requests: self.recent_requests as f64 / 10.0,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Update {
    pub status: Status,
    pub gained: Vec<u64>,
    pub lost: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct HandoverMessage {
    tenant: String,
    is_listed: bool,
    salt_mark: Digest,
    owner: Digest,
    tokens: Vec<Token>,
    adapter: Option<(usize, Digest)>,
    image_starts: Vec<(usize, Digest)>,
    idle: Duration,
}

impl From<HandoverChain> for HandoverMessage {
    fn from(HandoverChain { tenant, salt_mark, owner, content, idle, .. }: HandoverChain) -> Self {
        let is_listed = matches!(tenant, Tenant::Listed(_));
        let (Tenant::Listed(tenant) | Tenant::Unlisted(tenant)) = tenant;
        let image_starts = content.images.into_iter().map(|(span, identity)| (span.start, identity)).collect();
        Self {
            tenant,
            is_listed,
            salt_mark,
            owner,
            tokens: content.tokens,
            adapter: content.adapter,
            image_starts,
            idle,
        }
    }
}

impl From<HandoverMessage> for HandoverChain {
    fn from(message: HandoverMessage) -> Self {
        let tenant = if message.is_listed { Tenant::Listed(message.tenant) } else { Tenant::Unlisted(message.tenant) };
        let images =
            message.image_starts.into_iter().map(|(start, identity)| (start..start.saturating_add(1), identity));
        let content = Content { tokens: message.tokens, adapter: message.adapter, images: images.collect() };
        Self { tenant, salt_mark: message.salt_mark, owner: message.owner, content, idle: message.idle, new_blocks: 0 }
    }
}
