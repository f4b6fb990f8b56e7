//! One file's way from the Hub to the disk. What has arrived outlives a broken connection, and the process.

use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Response, StatusCode};
use tokio::fs;
use tokio::io::{AsyncWriteExt, BufWriter};

use crate::client::{Client, header};
use crate::listing::File;
use crate::progress::{LOG_INTERVAL, Progress};
use crate::retry::{Failure, Retries};

/// The Hub sends no larger file in one answer.
const MAX_ANSWER_BYTES: u64 = 50_000_000_000;
const PIECE_BYTES: u64 = 10_000_000_000;
/// How often a file may arrive with the wrong hash.
const ATTEMPTS: usize = 3;
/// Each write is handed to another thread, which costs more than copying a TLS record.
const BUFFER_BYTES: usize = 1 << 20;
/// After this much silence the buffer is written, so that a restart finds all that has arrived.
const PAUSE: Duration = Duration::from_millis(100);

/// Puts the file at `blob`, once it is whole and has its hash.
pub async fn download(client: &Client, commit: &str, file: &File, blob: &Path, progress: &Progress) -> Result<()> {
    // Python writes to `<blob>.incomplete`, under a lock of its own.
    let path = blob.with_extension("kvlodge.incomplete");
    let partial = fs::File::options().create(true).append(true).open(&path).await;
    let partial = partial.with_context(|| format!("cannot write {}", path.display()))?;
    let received = partial.metadata().await?.len();
    let partial = BufWriter::with_capacity(BUFFER_BYTES, partial);
    let mut transfer = Transfer { client, commit, file, progress, partial, received };
    if received > file.size {
        transfer.truncate(0).await?;
    }
    for _ in 0..ATTEMPTS {
        transfer.complete().await?;
        let is_intact = match &file.hash {
            Some(hash) => hash.matches(&path).await?,
            None => true,
        };
        if is_intact {
            // A large file is not hashed again, so a power cut must not leave holes in it.
            transfer.partial.get_ref().sync_all().await?;
            return Ok(fs::rename(&path, blob).await?);
        }
        tracing::warn!(file = file.name, "the file arrived damaged");
        transfer.truncate(0).await?;
    }
    fs::remove_file(&path).await?;
    bail!("it arrived damaged {ATTEMPTS} times: its checksum is not the hash that the Hub lists")
}

struct Transfer<'a> {
    client: &'a Client,
    commit: &'a str,
    file: &'a File,
    progress: &'a Progress,
    partial: BufWriter<fs::File>,
    received: u64,
}

impl Transfer<'_> {
    async fn complete(&mut self) -> Result<()> {
        let mut retries = Retries::default();
        let mut furthest = self.received;
        while self.received < self.file.size {
            let outcome = self.receive().await;
            self.partial.flush().await.context("cannot write to the cache")?;
            if self.received > furthest {
                furthest = self.received;
                retries = Retries::default();
            }
            if let Err(failure) = outcome {
                retries.wait(failure, &self.file.name).await?;
            }
        }
        Ok(())
    }

    /// Makes one request, and appends its answer.
    async fn receive(&mut self) -> Result<(), Failure> {
        let (range, mut end) = next_range(self.received, self.file.size);
        let url = self.client.file_url(self.commit, &self.file.name);
        let mut response = self.unless_stalled(self.client.get(url, range.as_deref())).await??;

        let mut start = self.received;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            // The server knows no ranges.
            start = 0;
            end = self.file.size;
        } else if range_start(&response) != Some(start) {
            return Err(Failure::passing(anyhow!("another part of the file arrived than was asked for")));
        }
        // A proxy's error page can come with a 200.
        let wrong_size = |found| Failure::passing(anyhow!("{found} bytes arrived, but {} were due", end - start));
        if let Some(announced) = response.content_length().filter(|announced| *announced != end - start) {
            return Err(wrong_size(announced));
        }

        self.truncate(start).await?;
        while self.received <= end {
            let chunk = match tokio::time::timeout(PAUSE, response.chunk()).await {
                Ok(chunk) => chunk?,
                Err(_) => {
                    self.partial.flush().await?;
                    self.unless_stalled(response.chunk()).await??
                }
            };
            let Some(chunk) = chunk else { break };
            self.partial.write_all(&chunk).await?;
            self.received += chunk.len() as u64;
            self.progress.set(self.file, self.received);
        }
        if self.received != end {
            let failure = wrong_size(self.received - start);
            self.truncate(start).await?;
            return Err(failure);
        }
        Ok(())
    }

    async fn truncate(&mut self, len: u64) -> std::io::Result<()> {
        self.received = len;
        self.partial.flush().await?;
        self.partial.get_ref().set_len(len).await
    }

    async fn unless_stalled<T>(&self, arrival: impl Future<Output = T>) -> Result<T, Failure> {
        let mut arrival = pin!(arrival);
        let mut silence = Duration::ZERO;
        while silence < self.client.stall_timeout {
            let interval = LOG_INTERVAL.min(self.client.stall_timeout - silence);
            let outcome = tokio::time::timeout(interval, &mut arrival).await;
            if let Ok(arrived) = outcome {
                return Ok(arrived);
            }
            silence += interval;
            let File { name: file, size: bytes, .. } = self.file;
            let seconds = silence.as_secs();
            tracing::warn!(file, received = self.received, bytes, seconds, "the download has stalled");
        }
        Err(Failure::passing(anyhow!("nothing arrived for {} s", silence.as_secs())))
    }
}

/// The `Range` to ask for after so many bytes, and where its answer ends.
fn next_range(received: u64, size: u64) -> (Option<String>, u64) {
    if size > MAX_ANSWER_BYTES {
        let end = size.min(received + PIECE_BYTES);
        return (Some(format!("bytes={received}-{}", end - 1)), end);
    }
    ((received > 0).then(|| format!("bytes={received}-")), size)
}

/// From `Content-Range: bytes 100-199/200`.
fn range_start(response: &Response) -> Option<u64> {
    let (start, _) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?;
    start.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_too_large_for_one_answer_is_asked_for_in_pieces() {
        const GB: u64 = 1_000_000_000;
        assert_eq!(next_range(0, 50 * GB), (None, 50 * GB));
        assert_eq!(next_range(0, 55 * GB), (Some("bytes=0-9999999999".into()), 10 * GB));
        assert_eq!(next_range(50 * GB, 55 * GB), (Some("bytes=50000000000-54999999999".into()), 55 * GB));
    }
}
