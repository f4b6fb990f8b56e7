//! Where transformers keeps a tokenizer's settings and chat templates.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::Error;

pub const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// Picks the files that [`crate::Processor::load`] reads from a repository's listing, besides the model's own.
pub fn processor_files(listing: &[String]) -> Vec<String> {
    let own = [TOKENIZER, CONFIG, SPECIAL_TOKENS, TEMPLATE, PROCESSOR_TEMPLATE, TOOL_TEMPLATE];
    listing.iter().filter(|name| own.contains(&name.as_str())).cloned().collect()
}

/// A chat template's text, and the file that it came from.
pub struct TemplateFile {
    pub path: PathBuf,
    pub text: String,
}

pub struct Settings {
    folder: PathBuf,
    config: Map<String, Value>,
}

impl Settings {
    pub fn load(folder: &Path) -> Result<Self, Error> {
        let mut config = read_object(&folder.join(CONFIG))?;
        // transformers reads the older file only for tokenizers that were saved before `added_tokens_decoder`.
        if !config.contains_key("added_tokens_decoder") {
            config.extend(read_object(&folder.join(SPECIAL_TOKENS))?);
        }
        Ok(Self { folder: folder.to_owned(), config })
    }

    /// `bos_token`, `eos_token` and the like, with their text.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.config.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.as_str(), token_text(token)?)))
    }

    /// Every token that these settings call special, whatever the tokenizer's own file says.
    pub fn special_tokens(&self) -> impl Iterator<Item = &str> {
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| self.config.get(key));
        let listed = lists.into_iter().flatten().filter_map(Value::as_array).flatten().filter_map(token_text);
        listed.chain(self.named_tokens().map(|(_, text)| text))
    }

    /// In order of id, which is how tokens that the tokenizer's own file lacks get theirs.
    pub fn added_tokens(&self) -> Vec<tokenizers::AddedToken> {
        let entries = self.config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let mut tokens: Vec<(u32, _)> = entries
            .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?)))
            .collect();
        tokens.sort_by_key(|(id, _)| *id);
        tokens.into_iter().map(|(_, token)| token).collect()
    }

    /// The default template, and the one for requests with tools if there is a separate one.
    pub fn templates(&self, takes_images: bool) -> Result<[Option<TemplateFile>; 2], Error> {
        let file = |name| {
            let path = self.folder.join(name);
            Ok::<_, Error>(read_text(&path)?.map(|text| TemplateFile { path, text }))
        };
        let files = [file(TEMPLATE)?, file(TOOL_TEMPLATE)?];
        if files[0].is_some() {
            return Ok(files);
        }
        let mut path = self.folder.join(PROCESSOR_TEMPLATE);
        let processor = read_object(&path)?;
        let own = self.config.get("chat_template").filter(|template| !template.is_null());
        let templates = match processor.get("chat_template") {
            Some(templates) if takes_images || own.is_none() => Some(templates),
            _ => {
                path = self.folder.join(CONFIG);
                own
            }
        };
        Ok(["default", "tool_use"].map(|name| {
            let text = match templates? {
                Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
                Value::Object(map) => map.get(name)?,
                single => Some(single).filter(|_| name == "default")?,
            };
            Some(TemplateFile { path: path.clone(), text: text.as_str()?.to_owned() })
        }))
    }
}

fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// Gives `None` for a file that is not there.
pub fn read_text(path: &Path) -> Result<Option<String>, Error> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file(path, cause)),
    }
}

fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    read_text(path)?
        .map_or(Ok(Map::new()), |text| serde_json::from_str(&text).map_err(|cause| Error::file(path, cause)))
}
