//! Downloads from the Hugging Face Hub, over plain HTTP, into the cache that Python's `huggingface_hub` uses.
//!
//! [`Repo::snapshot`] lists a revision's files with their sizes, and [`Snapshot::fetch`] gets any of them.

mod cache;
mod client;
mod environment;
mod hash;
mod listing;
mod progress;
mod retry;
mod terminal;
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use self::cache::Cache;
use self::client::Client;
use self::environment::Environment;
pub use self::listing::File;
use self::listing::{Listing, is_inside};
use self::progress::Progress;
use self::retry::Retries;

/// One connection seldom fills a link, nor one hash a disk.
const FILES_AT_ONCE: usize = 4;

/// The cache's own folder, which need not exist.
pub fn cache_folder() -> PathBuf {
    Environment::read(None).cache
}

/// A model's or an adapter's repository, at a branch, tag or commit.
pub struct Repo {
    name: String,
    revision: String,
    environment: Environment,
    cache: Cache,
}

impl Repo {
    /// `token` takes the place of `HF_TOKEN`.
    pub fn new(name: &str, revision: &str, token: Option<&str>) -> Result<Self> {
        ensure!(is_inside(name) && name.split('/').count() <= 2, "a repository is named as `owner/name`");
        ensure!(is_inside(revision), "the revision is no branch, tag or commit");
        let environment = Environment::read(token);
        let cache = Cache::new(&environment.cache, name);
        Ok(Self { name: name.into(), revision: revision.into(), environment, cache })
    }

    /// The folder of the cached copy, if it has its weights. Nothing in it has been checked.
    pub fn cached_folder(&self) -> Option<PathBuf> {
        self.cache.listing(&self.revision).map(|listing| self.cache.snapshot(&listing.commit))
    }

    /// The revision as the Hub lists it, or else as it is cached. It writes nothing.
    pub async fn snapshot(self) -> Result<Snapshot> {
        let cached = self.cache.listing(&self.revision);
        if self.environment.is_offline {
            let listing = cached.context("HF_HUB_OFFLINE is set, and the cache has no copy with all its weights")?;
            return Ok(Snapshot { repo: self, listing, client: None });
        }
        let client = Client::new(&self.environment, &self.name)?;
        let mut retries = Retries::default();
        loop {
            let failure = match listing::ask(&client, &self.revision).await {
                Ok(listing) => return Ok(Snapshot { repo: self, listing, client: Some(client) }),
                Err(failure) => failure,
            };
            if let Some(listing) = cached {
                tracing::warn!("using the cached copy of {}: {:#}", self.name, failure.error);
                return Ok(Snapshot { repo: self, listing, client: None });
            }
            retries.wait(failure, &self.name).await?;
        }
    }
}

/// The files of one commit.
pub struct Snapshot {
    repo: Repo,
    listing: Listing,
    /// `None` if the listing is the cache's.
    client: Option<Client>,
}

impl Snapshot {
    pub fn files(&self) -> &[File] {
        &self.listing.files
    }

    /// What the cache has for all commits of the repository.
    pub fn repo_folder(&self) -> &Path {
        self.repo.cache.home()
    }

    pub fn names(&self) -> Vec<String> {
        self.files().iter().map(|file| file.name.clone()).collect()
    }

    /// The folder that has those of these files that are listed, each checked against its size and hash.
    pub async fn fetch(&self, names: &[String]) -> Result<PathBuf> {
        let wanted: Vec<_> = self.files().iter().filter(|file| names.contains(&file.name)).cloned().collect();
        let missing = self.missing(wanted).await?;
        if !missing.is_empty() {
            self.download(missing).await?;
        }
        let Repo { cache, revision, .. } = &self.repo;
        // A cache that is complete may be mounted read-only.
        if let Err(error) = cache.set_revision(revision, &self.listing.commit) {
            tracing::warn!("a start without the Hub will not find this copy: {error:#}");
        }
        Ok(cache.snapshot(&self.listing.commit))
    }

    /// Those that the cache lacks, or has with other content.
    async fn missing(&self, files: Vec<File>) -> Result<Vec<File>> {
        let folder = self.repo.cache.snapshot(&self.listing.commit);
        let checks = stream::iter(files).map(|file| {
            let path = folder.join(&file.name);
            async move {
                let is_intact = self.repo.cache.is_intact(&path, &file).await?;
                anyhow::Ok(if is_intact { None } else { Some(file) })
            }
        });
        let missing: Vec<_> = checks.buffered(FILES_AT_ONCE).try_collect().await?;
        Ok(missing.into_iter().flatten().collect())
    }

    async fn download(&self, files: Vec<File>) -> Result<()> {
        let Some(client) = &self.client else {
            bail!("the cached {} is damaged, and the Hub is needed to replace it", files[0].name);
        };
        let _turn = self.repo.cache.lock().await?;
        // The daemon that had the lock may have fetched them.
        let files = self.missing(files).await?;
        let progress = Progress::new(&self.repo.name, &files)?;
        // With the weights last, an interrupted download cannot load while it lacks an optional file.
        let (weights, others): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_weights());
        for file in others {
            self.download_file(client, file, &progress).await?;
        }
        let downloads: Vec<_> = weights.into_iter().map(|file| self.download_file(client, file, &progress)).collect();
        stream::iter(downloads).buffer_unordered(FILES_AT_ONCE).try_collect().await
    }

    async fn download_file(&self, client: &Client, file: &File, progress: &Progress) -> Result<()> {
        let Repo { cache, name: repo, .. } = &self.repo;
        let commit = &self.listing.commit;
        let blob = cache.blob(commit, file);
        // Another commit can have the same file.
        if cache.is_intact(&blob, file).await? {
            progress.set(file, file.size);
        } else {
            if cache.snapshot(commit).join(&file.name).exists() {
                tracing::warn!(repo, file = file.name, "the cached file is damaged");
            }
            tracing::info!(repo, file = file.name, bytes = file.size, "downloading");
            transfer::download(client, commit, file, &blob, progress).await.with_context(|| file.name.clone())?;
            cache.note_checked(&blob, file);
        }
        cache.link(&blob, commit, file)
    }
}
