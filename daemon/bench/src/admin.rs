//! A kvlodge replica's memory, from its metrics.

use anyhow::{Context, Result};
use reqwest::Url;

use crate::client::{base_url, http, send, successful};

pub struct Admin {
    http: reqwest::Client,
    metrics: Url,
}

/// Of all tenants together.
pub struct Reading {
    pub capacity_bytes: u64,
    pub retained_bytes: u64,
    pub evicted_blocks: u64,
}

impl Admin {
    pub fn new(address: &str) -> Result<Self> {
        Ok(Self { http: http(Default::default())?, metrics: base_url(address, "/metrics")?.join("metrics")? })
    }

    pub async fn read(&self) -> Result<Reading> {
        self.scrape().await.context("--admin must be the admin address of a kvlodge replica")
    }

    async fn scrape(&self) -> Result<Reading> {
        let text = successful(send(self.http.get(self.metrics.clone())).await?).await?.text().await?;
        let sum = |name: &str, label: &str| {
            let series = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
            let values = series.filter(|(labels, _)| labels.starts_with('{') && labels.contains(label));
            values.filter_map(|(_, value)| value.parse::<f64>().ok()).map(|value| value as u64).reduce(|a, b| a + b)
        };
        // A tenant's series may not exist before its first request.
        Ok(Reading {
            capacity_bytes: sum("kvlodge_cache_capacity_bytes", "")
                .context("it has no kvlodge_cache_capacity_bytes")?,
            retained_bytes: sum("kvlodge_cache_bytes", "state=\"retained\"").unwrap_or(0),
            evicted_blocks: sum("kvlodge_evicted_blocks_total", "").unwrap_or(0),
        })
    }
}
