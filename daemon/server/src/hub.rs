//! Where a model's or an adapter's files are.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kvlodge_crds::settings::{Location, Token};
use kvlodge_hub::Repo;

/// Picks the needed files from a repository's listing.
type Select = fn(&[String]) -> Vec<String>;

/// The folder that holds a source's files. When the Hub cannot be asked, that is the cached snapshot.
pub async fn folder(source: &Location, token: Option<&Token>, select: Select) -> Result<PathBuf> {
    match source {
        Location::Path(path) if path.is_dir() => Ok(path.clone()),
        Location::Path(path) => bail!("{} is not a folder", path.display()),
        Location::Hub { repo, revision } => {
            let folder = download(repo, revision, token, select).await;
            folder.with_context(|| format!("cannot download {repo} at revision {revision}"))
        }
    }
}

async fn download(repo: &str, revision: &str, token: Option<&Token>, select: Select) -> Result<PathBuf> {
    let snapshot = Repo::new(repo, revision, token.map(|token| token.0.as_str()))?.snapshot().await?;
    let listed = snapshot.names();
    let needed = select(&listed);
    ensure!(needed.iter().any(|name| listed.contains(name)), "the repository has none of the files that kvlodge reads");
    snapshot.fetch(&needed).await
}
