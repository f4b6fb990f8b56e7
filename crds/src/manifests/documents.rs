//! Cuts a file into the objects that `kubectl apply` would send.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::plain::Plain;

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
    let length = read.map_err(|error| error.to_string())?;
    if length > MOST_BYTES {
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
    let json: Result<Vec<Plain>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let (documents, error) = match json {
        Ok(documents) => (documents, None),
        Err(_) => yaml_documents(text),
    };
    let objects =
        documents.into_iter().flat_map(|Plain(document)| list_items(document)).filter(|object| !object.is_null());
    (objects.collect(), error)
}

fn yaml_documents(text: &str) -> (Vec<Plain>, Option<String>) {
    let mut documents = Vec::new();
    let mut first_error = None;
    for (start, document) in split(text) {
        match yaml(document) {
            Ok(values) => documents.extend(values),
            Err(_) if first_error.is_some() => {}
            Err(_) => {
                // Parsed again in its place, so that the message has the file's line numbers.
                let padding = "\n".repeat(text[..start].lines().count());
                first_error = yaml(&(padding + document)).err();
            }
        }
    }
    (documents, first_error)
}

/// Each document with its offset.
fn split(text: &str) -> Vec<(usize, &str)> {
    let mut documents = Vec::new();
    let mut start = 0;
    for (newline, _) in text.match_indices("\n---") {
        let at = newline + 1;
        let is_marker = text[at + 3..].chars().next().is_none_or(char::is_whitespace);
        // A directive belongs to the document after it.
        let follows_directive = text[..at].lines().next_back().is_some_and(|line| line.starts_with('%'));
        if is_marker && !follows_directive {
            documents.push((start, &text[start..at]));
            start = at;
        }
    }
    documents.push((start, &text[start..]));
    documents
}

fn yaml(document: &str) -> Result<Vec<Plain>, String> {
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

fn list_items(mut document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document.get_mut("items") {
        Some(Value::Array(items)) if is_list => std::mem::take(items).into_iter().flat_map(list_items).collect(),
        _ => vec![document],
    }
}
