//! Where a model's or an adapter's files are.

use std::fs::ReadDir;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kvlodge_crds::settings::{Location, Token};
use kvlodge_hub::{Repo, Snapshot};

/// Picks the needed files from a repository's listing.
type Select = fn(&[String]) -> Vec<String>;

/// The folder that holds a source's files.
pub async fn folder(source: &Location, token: Option<&Token>, select: Select) -> Result<PathBuf> {
    let files = Files::list(source, token).await?;
    files.fetch(&select(&files.names()?)).await
}

pub enum Files {
    Folder(PathBuf),
    Hub { snapshot: Box<Snapshot>, failure: String },
}

impl Files {
    /// Downloads nothing. When the Hub cannot be asked, they are those of the cached snapshot.
    pub async fn list(source: &Location, token: Option<&Token>) -> Result<Self> {
        match source {
            Location::Path(path) if path.is_dir() => Ok(Self::Folder(path.clone())),
            Location::Path(path) => bail!("{} is not a folder", path.display()),
            Location::Hub { repo, revision } => {
                let failure = format!("cannot download {repo} at revision {revision}");
                let token = token.map(|token| token.0.as_str());
                let repo = Repo::new(repo, revision, token).context(failure.clone())?;
                let snapshot = repo.snapshot().await.context(failure.clone())?;
                Ok(Self::Hub { snapshot: snapshot.into(), failure })
            }
        }
    }

    pub fn names(&self) -> Result<Vec<String>> {
        match self {
            Self::Folder(folder) => listing(folder),
            Self::Hub { snapshot, .. } => Ok(snapshot.names()),
        }
    }

    /// The size of these files together.
    pub fn bytes(&self, names: &[String]) -> u64 {
        match self {
            Self::Folder(folder) => {
                names.iter().filter_map(|name| Some(folder.join(name).metadata().ok()?.len())).sum()
            }
            Self::Hub { snapshot, .. } => {
                let named = snapshot.files().iter().filter(|file| names.contains(&file.name));
                named.map(|file| file.size).fold(0, u64::saturating_add)
            }
        }
    }

    /// The folder that holds these files.
    pub async fn fetch(&self, names: &[String]) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.clone()),
            Self::Hub { snapshot, failure } => {
                let is_any_listed = snapshot.files().iter().any(|file| names.contains(&file.name));
                ensure!(is_any_listed, "{failure}: the repository has none of the files that kvlodge reads");
                snapshot.fetch(names).await.context(failure.clone())
            }
        }
    }
}

/// As a hub lists a repository, down to the subfolders that hold templates.
pub fn listing(folder: &Path) -> Result<Vec<String>> {
    let names = |entries: ReadDir| entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let top: Vec<_> = names(folder.read_dir().with_context(|| folder.display().to_string())?).collect();
    let below = top.iter().flat_map(|parent| {
        folder.join(parent).read_dir().into_iter().flat_map(names).map(move |name| format!("{parent}/{name}"))
    });
    Ok(below.chain(top.clone()).collect())
}
