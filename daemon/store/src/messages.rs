//! What goes into a store and what is asked of it, from this replica or from a peer.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use kvlodge_cache::{Alias, Provenance, Tenant, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub type Salt = [u8; 32];
/// A hash that is keyed, in the end, with a tenant's salt.
pub type Key = u128;
/// One item of a conversation, or a response object.
pub type Json = Arc<RawValue>;
/// By the id of their response.
pub type Found = HashMap<String, Excerpt>;

/// The part of a response that was asked for.
#[derive(Serialize, Deserialize)]
pub struct Excerpt {
    pub items: Vec<Json>,
    /// From the response's provenance.
    pub arrived: Timestamp,
}

/// A tenant under one salt.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Account {
    pub(crate) tenant: String,
    pub(crate) is_listed: bool,
    pub(crate) salt_mark: Key,
}

impl Account {
    pub fn new(tenant: &Tenant, salt: &Salt) -> Self {
        let (Tenant::Listed(name) | Tenant::Unlisted(name)) = tenant;
        Self { tenant: name.clone(), is_listed: matches!(tenant, Tenant::Listed(_)), salt_mark: salt_mark(salt) }
    }
}

pub(crate) fn salt_mark(salt: &Salt) -> Key {
    key(blake3::keyed_hash(salt, b"stored responses' salt"))
}

fn key(hash: blake3::Hash) -> Key {
    Key::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// An item at its place in a conversation. Its key covers the owner and all that comes before.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Link {
    pub key: Key,
    pub before: Option<Key>,
    pub item: Json,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Response {
    pub id: String,
    #[serde(with = "SentProvenance")]
    pub provenance: Provenance,
    pub object: Json,
    /// Its conversation ends here, with its own `outputs` items.
    pub last: Option<Key>,
    pub outputs: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Provenance")]
struct SentProvenance {
    tenant: Alias,
    owner: Alias,
    arrived: Timestamp,
}

/// Responses of one account, with their conversations.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub(crate) account: Account,
    /// Each comes after the one before it.
    pub(crate) links: Vec<Link>,
    /// Each with the time since its last use.
    pub(crate) responses: Vec<(Response, Duration)>,
}

impl Batch {
    pub fn responses(&self) -> usize {
        self.responses.len()
    }

    /// When the last of their requests arrived.
    pub fn latest(&self) -> Timestamp {
        self.responses.iter().map(|(response, _)| response.provenance.arrived).max().unwrap_or_default()
    }
}

/// A response that is being generated.
pub struct Draft {
    id: String,
    account: Account,
    provenance: Provenance,
    links: Vec<Link>,
}

impl Draft {
    /// `input` is the whole conversation so far.
    pub fn new(id: String, account: Account, provenance: Provenance, input: impl IntoIterator<Item = Json>) -> Self {
        let mut draft = Self { id, account, provenance, links: Vec::new() };
        for item in input {
            draft.push(item);
        }
        draft
    }

    pub fn finish(mut self, output: Vec<Json>, object: Json) -> Batch {
        let outputs = output.len();
        for item in output {
            self.push(item);
        }
        let last = self.last();
        let response = Response { id: self.id, provenance: self.provenance, object, last, outputs };
        Batch { account: self.account, links: self.links, responses: vec![(response, Duration::ZERO)] }
    }

    fn last(&self) -> Option<Key> {
        self.links.last().map(|link| link.key)
    }

    fn push(&mut self, item: Json) {
        let before = self.last();
        let mut hasher = blake3::Hasher::new();
        hasher.update(&before.map_or(self.provenance.owner, Key::to_le_bytes)).update(item.get().as_bytes());
        self.links.push(Link { key: key(hasher.finalize()), before, item });
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Query {
    pub account: Account,
    pub ids: BTreeSet<String>,
    pub part: Part,
}

/// What is wanted of each response. The parts that go into a prompt are only for its owner, and count as a use.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Part {
    Object,
    /// Its conversation, less its output.
    Input,
    Conversation {
        owner: Alias,
    },
    Output {
        owner: Alias,
    },
}
