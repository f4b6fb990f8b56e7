//! Stored responses: reading their items back, listing them, and OpenAI's words for one that is lost.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::{ApiError, Fields, Result};

/// As much as a body may have. A few references could otherwise stand for gigabytes.
const MAX_RECALLED_MIB: usize = 32;
const DEFAULT_PAGE_ITEMS: usize = 20;
const MAX_PAGE_ITEMS: usize = 100;

pub fn not_found(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "response_not_found", format!("Response with id '{id:.200}' not found."))
}

pub fn previous_not_found(id: &str) -> ApiError {
    let message = format!("Previous response with id '{id:.200}' not found.");
    ApiError::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message).about("previous_response_id")
}

/// Parses all the stored items that one request uses, within the limits of a body. Also gives the size of their text.
pub fn recall<'a>(items: impl Iterator<Item = &'a Arc<RawValue>>) -> Result<(Vec<Value>, usize)> {
    let texts: Vec<_> = items.map(|item| item.get()).collect();
    let bytes = texts.iter().map(|text| text.len()).sum();
    if bytes > MAX_RECALLED_MIB << 20 {
        let problem = format!("the stored items that it uses are over the limit of {MAX_RECALLED_MIB} MiB");
        return Err(ApiError::invalid("input", problem));
    }
    let mut body = format!(r#"{{"input": [{}]}}"#, texts.join(",")).into_bytes();
    Ok((Fields::parse(&mut body)?.require("input")?, bytes))
}

/// One page of a response's `input`.
pub struct Page {
    /// Of the items that have no id of their own.
    id_prefix: String,
    limit: usize,
    is_descending: bool,
    after: Option<String>,
}

impl Page {
    /// The query's parameters are all strings.
    pub fn read(query: &Fields, response_id: &str) -> Result<Self> {
        let limit = match query.get::<String>("limit")? {
            Some(text) => text.parse().ok().filter(|limit| (1..=MAX_PAGE_ITEMS).contains(limit)),
            None => Some(DEFAULT_PAGE_ITEMS),
        };
        let limit =
            limit.ok_or_else(|| ApiError::invalid("limit", format!("it must be from 1 to {MAX_PAGE_ITEMS}")))?;
        let is_descending = match query.get::<String>("order")?.as_deref() {
            Some("asc") => false,
            Some("desc") | None => true,
            Some(_) => return Err(ApiError::invalid("order", "it must be `asc` or `desc`")),
        };
        Ok(Self {
            id_prefix: response_id.replacen("resp", "item", 1),
            limit,
            is_descending,
            after: query.get("after")?,
        })
    }

    pub fn of(self, input: &[Arc<RawValue>]) -> Result<Value> {
        let Self { id_prefix, limit, is_descending, after } = self;
        let (mut items, _) = recall(input.iter())?;
        for (position, item) in items.iter_mut().enumerate() {
            complete(item, format!("{id_prefix}_{position}"));
        }
        if is_descending {
            items.reverse();
        }
        if let Some(after) = after {
            // The last with that id, so that paging ends even if a client gave two items the same one.
            let position = items.iter().rposition(|item| item["id"] == after);
            items.drain(..=position.ok_or_else(|| ApiError::invalid("after", "no input item has this id"))?);
        }
        let has_more = items.len() > limit;
        items.truncate(limit);
        let [first_id, last_id] = [items.first(), items.last()].map(|item| item.map(|item| &item["id"]));
        Ok(json!({"object": "list", "data": items, "first_id": first_id, "last_id": last_id, "has_more": has_more}))
    }
}

/// Adds what a request may leave out of an item, and a listed one always has.
fn complete(item: &mut Value, id: String) {
    let Some(item) = item.as_object_mut() else { return };
    for (key, default) in [("id", id.as_str()), ("type", "message"), ("status", "completed")] {
        if !item.get(key).is_some_and(Value::is_string) {
            item.insert(key.into(), default.into());
        }
    }
    if let Some(Value::String(text)) = item.get("content") {
        let part = match item.get("role").and_then(Value::as_str) {
            Some("assistant") => json!({"type": "output_text", "text": text, "annotations": []}),
            _ => json!({"type": "input_text", "text": text}),
        };
        item.insert("content".into(), json!([part]));
    }
}
