//! One caller's stored responses, on this replica and on its peers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use kvlodge_api::responses::Keep;
use kvlodge_cache::{Provenance, Timestamp};
use kvlodge_engine::Engine;
use kvlodge_store::{Account, Draft, Found, Holdings, Json, Part, Query, is_id_of, new_id};
use serde_json::Value;
use serde_json::value::to_raw_value;

use super::{ApiError, Call, Result};
use crate::replica::Replica;

pub struct Stored {
    replica: Arc<Replica>,
    engine: Engine,
    account: Account,
    provenance: Provenance,
    /// The earliest arrival behind all that has been found. A response that draws on it is forgotten with it.
    earliest: Timestamp,
}

impl Stored {
    pub fn of(call: &Call) -> Self {
        let caller = call.caller();
        let account = Account::new(caller.tenant(), &caller.member().terms.salt.0);
        let provenance = call.provenance();
        Self {
            replica: call.replica().clone(),
            engine: call.model().engine.clone(),
            account,
            provenance,
            earliest: provenance.arrived,
        }
    }

    pub fn new_id(&self) -> String {
        new_id(&self.replica.model_name)
    }

    /// The time that the request's blocks carry. It is not before a forgetting whose owner is no longer known, which
    /// would keep every old conversation out of the cache.
    pub fn time_of_blocks(&self) -> Timestamp {
        let Provenance { tenant, arrived, .. } = self.provenance;
        let dropped = self.engine.with_forgettings(|known| known.get(&tenant).map_or(0, |record| record.dropped));
        self.earliest.max(dropped).min(arrived)
    }

    /// `input` is the whole conversation so far.
    pub fn keeper<'v>(&self, id: &str, input: impl Iterator<Item = &'v Value>) -> Keep {
        let own = self.provenance;
        let inherited = Provenance { arrived: self.earliest, ..own };
        let draft = Draft::new(id.to_owned(), self.account.clone(), inherited, input.map(text));
        let engine = self.engine.clone();
        let store = self.replica.responses.clone();
        Box::new(move |response| {
            let output = response["output"].as_array().into_iter().flatten().map(text).collect();
            let is_forgotten = |made: &Provenance| engine.is_forgotten(&own) || engine.is_surely_forgotten(made);
            store.insert(draft.finish(output, text(response)), Instant::now(), is_forgotten);
        })
    }

    pub async fn object(&mut self, id: &str) -> Result<Option<Json>> {
        Ok(self.find_one(id, Part::Object).await?.and_then(|mut found| found.pop()))
    }

    pub async fn input(&mut self, id: &str) -> Result<Option<Vec<Json>>> {
        self.find_one(id, Part::Input).await
    }

    pub async fn conversation(&mut self, id: &str) -> Result<Option<Vec<Json>>> {
        self.find_one(id, Part::Conversation { owner: self.provenance.owner }).await
    }

    pub async fn outputs(&mut self, ids: BTreeSet<String>) -> Result<Found> {
        self.find(ids, Part::Output { owner: self.provenance.owner }).await
    }

    /// Says whether any replica had it.
    pub async fn delete(&self, id: &str) -> Result<bool> {
        if !is_id_of(&self.replica.model_name, id) {
            return Ok(false);
        }
        let was_here = self.replica.responses.delete(&self.account, id, Instant::now());
        let Some(peers) = self.replica.peers.get() else { return Ok(was_here) };
        let was_elsewhere = peers.delete_response(&self.account, id).await.map_err(unanswered)?;
        Ok(was_here || was_elsewhere)
    }

    /// On this replica alone.
    pub fn holdings(&self) -> Holdings {
        self.replica.responses.holdings(&self.account)
    }

    async fn find_one(&mut self, id: &str, part: Part) -> Result<Option<Vec<Json>>> {
        Ok(self.find([id.to_owned()].into(), part).await?.remove(id).map(|excerpt| excerpt.items))
    }

    async fn find(&mut self, ids: BTreeSet<String>, part: Part) -> Result<Found> {
        let found = self.search(ids, part).await?;
        self.earliest = found.values().map(|excerpt| excerpt.arrived).fold(self.earliest, Timestamp::min);
        Ok(found)
    }

    async fn search(&self, mut ids: BTreeSet<String>, part: Part) -> Result<Found> {
        ids.retain(|id| is_id_of(&self.replica.model_name, id));
        let mut query = Query { account: self.account.clone(), ids, part };
        let mut found = self.replica.responses.find(&query, Instant::now());
        query.ids.retain(|id| !found.contains_key(id));
        let Some(peers) = self.replica.peers.get().filter(|_| !query.ids.is_empty()) else { return Ok(found) };
        found.extend(peers.find_responses(&query).await.map_err(unanswered)?);
        // A peer may have handed them over to this replica, and left, since the first look.
        query.ids.retain(|id| !found.contains_key(id));
        found.extend(self.replica.responses.find(&query, Instant::now()));
        Ok(found)
    }
}

fn text(value: &Value) -> Json {
    to_raw_value(value).expect("a value has only strings as keys").into()
}

fn unanswered(error: anyhow::Error) -> ApiError {
    tracing::warn!("a peer did not answer about a stored response: {error}");
    ApiError::unavailable("a replica that may hold the response did not answer")
}
