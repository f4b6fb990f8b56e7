//! Downloads from the Hugging Face Hub into the usual cache.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};
use kvlodge_crds::settings::{Source, Token};
use tokio::time::{sleep, timeout};

const LISTING_TIMEOUT: Duration = Duration::from_secs(20);
const STALL_TIMEOUT: Duration = Duration::from_secs(300);
const ATTEMPTS: usize = 3;

type Repo = HFRepository<RepoTypeModel>;

/// Picks the needed files from a repository's listing.
type Select = fn(&[String]) -> Vec<String>;

/// The folder that holds a source's files. When the Hub cannot be asked, that is the cached snapshot.
pub async fn folder(source: &Source, token: Option<&Token>, select: Select) -> Result<PathBuf> {
    match source {
        Source::Path(path) if path.is_dir() => Ok(path.clone()),
        Source::Path(path) => bail!("{} is not a folder", path.display()),
        Source::Hub { repo, revision } => {
            let download = Download { repo, revision, token: token.map(|token| token.0.as_str()), select };
            download.fetch().await.with_context(|| format!("cannot download {repo} at revision {revision}"))
        }
    }
}

struct Download<'a> {
    repo: &'a str,
    revision: &'a str,
    /// Takes the place of `HF_TOKEN`.
    token: Option<&'a str>,
    select: Select,
}

impl Download<'_> {
    async fn fetch(&self) -> Result<PathBuf> {
        let mut client = HFClient::builder().retry_max_attempts(3);
        if let Some(token) = self.token {
            client = client.token(token);
        }
        let client = client.build()?;
        let (owner, name) = hf_hub::split_id(self.repo);
        let repo = client.model(owner, name);
        let cached = repo.snapshot_download().revision(self.revision).local_files_only(true).send().await;
        if std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        {
            return cached.context("HF_HUB_OFFLINE is set");
        }
        let listing = timeout(LISTING_TIMEOUT, list(&repo, self.revision)).await.context("the Hub did not answer");
        let (commit, mut files) = match (listing.flatten(), cached) {
            (Ok(listing), _) => listing,
            (Err(error), Ok(folder)) => {
                tracing::warn!("using the cached copy of {}: {error:#}", self.repo);
                return Ok(folder);
            }
            (Err(error), Err(_)) => return Err(error),
        };

        let needed = (self.select)(&files.iter().map(|(file, _)| file.clone()).collect::<Vec<_>>());
        files.retain(|(file, _)| needed.contains(file));
        if files.is_empty() {
            bail!("the repository has none of the files that kvlodge reads");
        }
        // With the weights last, an interrupted download cannot load while it lacks an optional file.
        files.sort_by_key(|(file, _)| file.ends_with(".safetensors"));

        let home = client.cache_dir().join(format!("models--{}", self.repo.replace('/', "--")));
        let folder = home.join("snapshots").join(&commit);
        let is_whole = |file: &str, size: u64| fs::metadata(folder.join(file)).is_ok_and(|found| found.len() == size);
        if !files.iter().all(|(file, size)| is_whole(file, *size)) {
            let _turn = lock(home.clone()).await.with_context(|| format!("cannot write to {}", home.display()))?;
            for (file, size) in files.iter().filter(|(file, size)| !is_whole(file, *size)) {
                tracing::info!(repo = self.repo, file, bytes = size, "downloading");
                let is_damaged = folder.join(file).exists();
                download(&repo, &commit, file, *size, is_damaged).await.with_context(|| file.clone())?;
            }
        }
        let reference = home.join("refs").join(self.revision);
        if self.revision != commit && fs::read_to_string(&reference).ok().as_ref() != Some(&commit) {
            let parent = fs::create_dir_all(reference.parent().unwrap_or(&home));
            // A cache that is complete may be mounted read-only.
            if let Err(error) = parent.and_then(|()| fs::write(&reference, &commit)) {
                tracing::warn!("cannot write {}, which a start without the Hub needs: {error}", reference.display());
            }
        }
        Ok(folder)
    }
}

/// The revision's commit, and its files with their sizes.
async fn list(repo: &Repo, revision: &str) -> Result<(String, Vec<(String, u64)>)> {
    let info = repo.info().revision(revision).send().await.map_err(|error| match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            anyhow::Error::new(error).context("the repository was not found, or needs a token that can read it")
        }
        error => error.into(),
    })?;
    let commit = info.sha.context("the Hub named no commit")?;
    let entries: Vec<_> = repo.list_tree().revision(&commit).recursive(true).send()?.try_collect().await?;
    let files = entries.into_iter().filter_map(|entry| match entry {
        RepoTreeEntry::File { path, size, .. } => Some((path, size)),
        RepoTreeEntry::Directory { .. } => None,
    });
    Ok((commit, files.collect()))
}

/// Daemons that share a volume take turns: hf-hub gives up on its own locks after ten seconds.
async fn lock(home: PathBuf) -> Result<File> {
    tokio::task::spawn_blocking(move || {
        fs::create_dir_all(&home)?;
        let file = File::create(home.join(".kvlodge.lock"))?;
        file.lock()?;
        Ok(file)
    })
    .await?
}

async fn download(repo: &Repo, commit: &str, file: &str, size: u64, mut force: bool) -> Result<()> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let bar = ProgressBar::new(size).with_style(style).with_message(file.to_owned());
    let mut attempt = 1;
    loop {
        let request = repo.download_file().filename(file).revision(commit).force_download(force);
        let outcome = tokio::select! {
            path = request.progress(Bar(bar.clone())).send() => path.map_err(Into::into).and_then(|path| keep_if_whole(path, size)),
            () = stalled(&bar) => Err(anyhow::anyhow!("nothing arrived for {} s", STALL_TIMEOUT.as_secs())),
        };
        match outcome {
            Err(error) if attempt < ATTEMPTS => tracing::warn!(file, "the download starts again: {error:#}"),
            outcome => return outcome,
        }
        (attempt, force) = (attempt + 1, true);
    }
}

/// hf-hub stores whatever body it is sent, an error page too.
fn keep_if_whole(path: PathBuf, size: u64) -> Result<()> {
    let found = fs::metadata(&path)?.len();
    if found != size {
        fs::remove_file(fs::canonicalize(&path)?)?;
        bail!("{found} bytes arrived, but the file has {size}");
    }
    Ok(())
}

async fn stalled(bar: &ProgressBar) {
    let mut position = None;
    while position.replace(bar.position()) != Some(bar.position()) {
        sleep(STALL_TIMEOUT).await;
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                self.0.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.set_position(*bytes_completed);
            }
            _ => {}
        }
    }
}
