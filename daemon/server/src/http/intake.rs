//! Bounds the memory and the threads that requests take before the engine sees them, for each tenant and in all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures::TryStreamExt;
use kvlodge_cache::Tenant;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{ApiError, Result};

const MAX_BODY_MIB: usize = 32;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// The bodies of requests in progress. A waiting request still holds its images.
const TENANT_MIB: usize = 128;
const TOTAL_MIB: usize = 512;
/// Others' large bodies never turn away one below this size. The limit on connections bounds those.
const SMALL_BYTES: usize = 64 << 10;
/// Requests that are being tokenized at once.
const TENANT_TURNS: usize = 2;
const TOTAL_TURNS: usize = 8;

pub struct Intake {
    held: Mutex<Held>,
    turns: Arc<Semaphore>,
}

#[derive(Default)]
struct Held {
    bytes: usize,
    tenants: HashMap<Tenant, Share>,
}

struct Share {
    requests: usize,
    bytes: usize,
    turns: Arc<Semaphore>,
}

/// One request's part of its tenant's share.
pub struct Pass {
    intake: Arc<Intake>,
    tenant: Tenant,
    turns: Arc<Semaphore>,
    bytes: usize,
}

impl Default for Intake {
    fn default() -> Self {
        Self { held: Mutex::default(), turns: Arc::new(Semaphore::new(TOTAL_TURNS)) }
    }
}

impl Intake {
    pub fn enter(self: &Arc<Self>, tenant: &Tenant) -> Pass {
        let mut held = self.held.lock();
        let fresh = || Share { requests: 0, bytes: 0, turns: Arc::new(Semaphore::new(TENANT_TURNS)) };
        let share = held.tenants.entry(tenant.clone()).or_insert_with(fresh);
        share.requests += 1;
        Pass { intake: self.clone(), tenant: tenant.clone(), turns: share.turns.clone(), bytes: 0 }
    }
}

impl Pass {
    /// Memory is taken as bytes arrive, never on the word of `Content-Length`.
    pub async fn read(&mut self, body: Body) -> Result<Vec<u8>> {
        check_length(body.size_hint().lower())?;
        let reading = async {
            let (mut chunks, mut whole) = (body.into_data_stream(), Vec::new());
            while let Some(chunk) = chunks.try_next().await.map_err(ApiError::bad_request)? {
                check_length((whole.len() + chunk.len()) as u64)?;
                self.charge(chunk.len())?;
                whole.extend_from_slice(&chunk);
            }
            Ok(whole)
        };
        tokio::time::timeout(BODY_TIMEOUT, reading).await.map_err(|_| {
            let message = format!("the body did not arrive within the limit of {} s", BODY_TIMEOUT.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        })?
    }

    /// A tenant queues for its own turns first, so its backlog is never ahead of another's request.
    pub async fn turn(&self) -> Result<[OwnedSemaphorePermit; 2]> {
        let own = self.turns.clone().acquire_owned().await.map_err(ApiError::internal)?;
        Ok([own, self.intake.turns.clone().acquire_owned().await.map_err(ApiError::internal)?])
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        let held = &mut *self.intake.held.lock();
        let share = held.tenants.get_mut(&self.tenant).expect("a share lasts as long as its passes");
        let refuse =
            |whose, limit| Err(ApiError::busy(format!("{whose} requests in progress hold the limit of {limit} MiB")));
        if share.bytes + bytes > TENANT_MIB << 20 {
            return refuse("this tenant's", TENANT_MIB);
        }
        if held.bytes + bytes > TOTAL_MIB << 20 && self.bytes + bytes > SMALL_BYTES {
            return refuse("this replica's", TOTAL_MIB);
        }
        for count in [&mut share.bytes, &mut held.bytes, &mut self.bytes] {
            *count += bytes;
        }
        Ok(())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let held = &mut *self.intake.held.lock();
        let Some(share) = held.tenants.get_mut(&self.tenant) else { return };
        held.bytes -= self.bytes;
        share.bytes -= self.bytes;
        share.requests -= 1;
        if share.requests == 0 {
            held.tenants.remove(&self.tenant);
        }
    }
}

fn check_length(bytes: u64) -> Result<()> {
    if bytes <= (MAX_BODY_MIB << 20) as u64 {
        return Ok(());
    }
    let message = format!("the body is over the limit of {MAX_BODY_MIB} MiB");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_turn_away_only_large_bodies_and_only_while_they_are_held() {
        let intake = Arc::new(Intake::default());
        let hold = |name: &str, bytes| {
            let mut pass = intake.enter(&Tenant::Listed(name.into()));
            pass.charge(bytes).map(|()| pass)
        };
        let first = hold("a", TENANT_MIB << 20).unwrap();
        assert!(hold("a", 1).is_err());
        let others = ["b", "c", "d"].map(|name| hold(name, TENANT_MIB << 20).unwrap());
        assert!(hold("e", SMALL_BYTES).is_ok());
        assert!(hold("e", SMALL_BYTES + 1).is_err());
        drop(first);
        assert!(hold("e", SMALL_BYTES + 1).is_ok());
        drop(others);
        let held = intake.held.lock();
        assert_eq!((held.bytes, held.tenants.len()), (0, 0));
    }
}
