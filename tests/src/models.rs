//! Real models for tests, from the usual Hugging Face cache.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Result;
use hf_hub::HFClient;

/// The folder of an unsharded hub model such as `HuggingFaceTB/SmolLM2-135M-Instruct`. Only its first use on a machine
/// needs the network.
///
/// # Panics
///
/// When the model is neither cached nor downloadable.
pub fn model(repo: &str) -> PathBuf {
    // The caller may already be inside a runtime, so this one gets a thread of its own.
    let fetched =
        std::thread::scope(|scope| scope.spawn(|| tokio::runtime::Runtime::new()?.block_on(fetch(repo))).join());
    fetched.expect("the download panicked").unwrap_or_else(|error| panic!("cannot get {repo}: {error:#}"))
}

async fn fetch(repo: &str) -> Result<PathBuf> {
    let client = HFClient::new()?;
    // Test programs run side by side, and hf-hub gives up on its own locks within seconds.
    let locks = client.cache_dir().join(".locks");
    fs::create_dir_all(&locks)?;
    let lock = File::create(locks.join(format!("kvlodge-tests--{}", repo.replace('/', "--"))))?;
    lock.lock()?;

    let (owner, name) = hf_hub::split_id(repo);
    let repo = client.model(owner, name);
    if let Ok(folder) = repo.snapshot_download().local_files_only(true).send().await
        && ["model.safetensors", "config.json", "tokenizer.json"].iter().all(|file| folder.join(file).exists())
    {
        return Ok(folder);
    }
    let download = |patterns: &[&str]| {
        let patterns: Vec<String> = patterns.iter().map(|pattern| pattern.to_string()).collect();
        repo.snapshot_download().allow_patterns(patterns).ignore_patterns(vec!["*/*".to_owned()]).send()
    };
    // The weights come last, so a folder that has them is complete.
    download(&["*.json", "*.jinja"]).await?;
    Ok(download(&["model.safetensors"]).await?)
}
