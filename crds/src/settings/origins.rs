//! The origins of web pages that may call the API.

use std::sync::LazyLock;

use regex::Regex;

use crate::resources::{ORIGIN, ORIGIN_EXAMPLE};

static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(ORIGIN).expect("the pattern is valid"));

/// As a browser spells it, which is without its scheme's default port.
pub fn allowed_origin(stated: &str) -> Result<String, String> {
    if !PATTERN.is_match(stated) {
        return Err(format!("{stated:?} is not {ORIGIN_EXAMPLE}"));
    }
    let short = match stated.split_once("://") {
        Some(("http", _)) => stated.strip_suffix(":80"),
        Some(("https", _)) => stated.strip_suffix(":443"),
        _ => None,
    };
    Ok(short.unwrap_or(stated).to_owned())
}
