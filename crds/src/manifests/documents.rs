//! Cuts a file into the objects that `kubectl apply` would send.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

const MOST_BYTES: usize = 4 << 20;

/// A file itself, or the manifests directly in a folder.
pub(super) fn files_at(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = path.read_dir() else { return vec![path.into()] };
    let is_manifest =
        |file: &PathBuf| file.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json");
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_manifest).collect();
    files.sort();
    files
}

pub(super) fn read_text(file: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? > MOST_BYTES {
        return Err("a manifest may be at most 4 MiB".into());
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        // Files that were joined into one keep their byte-order marks.
        (text, _, false) => Ok(text.replace("\n\u{feff}", "\n")),
        (_, encoding, true) => Err(format!("the file is not valid {}; save it as UTF-8", encoding.name())),
    }
}

/// The objects in `text`, and the first syntax error. One broken document does not hide the others.
pub(super) fn objects(text: &str) -> (Vec<Value>, Option<String>) {
    let json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let mut error = None;
    let documents = json.unwrap_or_else(|_| {
        let parsed = split(text).filter_map(|(start, document)| {
            let value = yaml(document).ok();
            if value.is_none() && error.is_none() {
                // Parsed again in its place, so that the message has the file's line numbers.
                error = yaml(&("\n".repeat(text[..start].lines().count()) + document)).err();
            }
            value
        });
        parsed.flatten().collect()
    });
    (documents.into_iter().flat_map(unlisted).filter(|object| !object.is_null()).collect(), error)
}

/// Each document with its offset.
fn split(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_marker = |at: usize| text[at + 3..].chars().next().is_none_or(char::is_whitespace);
    let markers = text.match_indices("\n---").map(|(at, _)| at + 1).filter(move |&at| is_marker(at));
    let mut start = 0;
    // A directive belongs to the document after it.
    markers
        .filter(|&at| !text[..at].lines().next_back().is_some_and(|line| line.starts_with('%')))
        .chain([text.len()])
        .map(move |end| {
            let start = std::mem::replace(&mut start, end);
            (start, &text[start..end])
        })
}

fn yaml(document: &str) -> Result<Vec<Value>, String> {
    let options = serde_saphyr::options! {
        // A snippet could show a key.
        with_snippet: false,
        // File modes such as 0440 are octal to kubectl.
        legacy_octal_numbers: true,
        budget: serde_saphyr::budget! {
            max_events: 2 * MOST_BYTES,
            max_nodes: MOST_BYTES,
            max_recorded_anchor_events: 100_000,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(document, options).map_err(|error| error.to_string())
}

fn unlisted(mut document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document.get_mut("items") {
        Some(Value::Array(items)) if is_list => std::mem::take(items).into_iter().flat_map(unlisted).collect(),
        _ => vec![document],
    }
}
