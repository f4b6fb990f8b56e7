//! The variables that `huggingface_hub` reads, with its defaults.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const PUBLIC_HUB: &str = "https://huggingface.co";
const STALL_SECONDS: u32 = 30;

pub struct Environment {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// A connection that is silent for this long is given up.
    pub stall_timeout: Duration,
}

impl Environment {
    pub fn read(token: Option<&str>) -> Self {
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = token.map(String::from).or_else(|| implicit_token(token_file));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let stall_seconds = seconds.filter(|seconds| *seconds > 0).unwrap_or(STALL_SECONDS);
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| PUBLIC_HUB.into()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            is_offline: is_on("HF_HUB_OFFLINE"),
            stall_timeout: Duration::from_secs(stall_seconds.into()),
        }
    }
}

fn implicit_token(file: PathBuf) -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| fs::read_to_string(file).ok())
}

fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(text(variable)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(user_home().join(rest)),
        Err(_) => Some(path),
    }
}

fn user_home() -> PathBuf {
    text("HOME").map_or_else(env::temp_dir, PathBuf::from)
}
