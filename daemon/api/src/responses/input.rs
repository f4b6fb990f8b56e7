//! Reads the items of `input`, one at a time.

use axum::http::StatusCode;
use kvlodge_text::{Message, Part, Role, ToolCall};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::{SentTool, custom_arguments, joined_name};
use crate::fields::{TextOrList, read_as};
use crate::{ApiError, Fields, Result};

/// What an item adds to the conversation.
pub enum Input {
    Message(Message),
    Reasoning(String),
    Call(ToolCall),
    Tools(Vec<SentTool>),
}

#[derive(Deserialize)]
struct Typed {
    r#type: Option<String>,
}

#[derive(Deserialize)]
struct SentMessage {
    role: SentRole,
    content: TextOrList<SentPart>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SentRole {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize)]
struct SentPart {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<String>,
    detail: Option<String>,
}

#[derive(Deserialize)]
struct SentReasoning {
    content: Option<Vec<SentText>>,
    summary: Option<Vec<SentText>>,
}

#[derive(Deserialize)]
struct SentText {
    text: String,
}

#[derive(Deserialize)]
struct SentCall {
    call_id: String,
    name: String,
    namespace: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
}

#[derive(Deserialize)]
struct SentResult {
    call_id: Option<String>,
    output: TextOrList<SentPart>,
}

#[derive(Deserialize)]
struct SentTools {
    tools: Vec<SentTool>,
}

/// The request's own items, with their references unresolved.
pub fn input(fields: &Fields) -> Result<Vec<Value>> {
    Ok(match fields.get("input")? {
        Some(TextOrList::Text(text)) => vec![json!({"type": "message", "role": "user", "content": text})],
        Some(TextOrList::List(items)) => items,
        None => Vec::new(),
    })
}

/// The id that an item refers to. Like a message, a reference may leave out its type.
pub fn reference(item: &Value) -> Option<&str> {
    let is_bare = item["type"].is_null() && item["role"].is_null();
    item["id"].as_str().filter(|_| is_bare || item["type"] == "item_reference")
}

pub fn read_item(item: &Value, field: &str) -> Result<Input> {
    if let Some(id) = reference(item) {
        let message = format!("Item with id '{id:.200}' not found.");
        return Err(ApiError::new(StatusCode::NOT_FOUND, "item_not_found", message));
    }
    if !item.is_object() {
        return Err(ApiError::invalid(field, "it is not an object"));
    }
    let needs = |name: &str| ApiError::invalid(field, format!("it needs `{name}`"));
    let Typed { r#type } = read_as(item, field)?;
    match r#type.as_deref().unwrap_or("message") {
        "message" => message(read_as(item, field)?, field).map(Input::Message),
        "reasoning" => Ok(Input::Reasoning(reasoning(read_as(item, field)?))),
        kind @ ("function_call" | "custom_tool_call") => {
            let SentCall { call_id, name, namespace, arguments, input } = read_as(item, field)?;
            let arguments = match kind {
                "function_call" => arguments.ok_or_else(|| needs("arguments"))?,
                _ => custom_arguments(&input.ok_or_else(|| needs("input"))?),
            };
            Ok(Input::Call(ToolCall { id: call_id, name: joined_name(namespace.as_deref(), &name), arguments }))
        }
        "function_call_output" | "custom_tool_call_output" => {
            let SentResult { call_id, output } = read_as(item, field)?;
            let content = content(output, &format!("{field}.output"))?;
            Ok(Input::Message(Message { role: Role::Tool, content, tool_call_id: call_id, ..Message::default() }))
        }
        "additional_tools" => read_as(item, field).map(|SentTools { tools }| Input::Tools(tools)),
        "item_reference" => Err(needs("id")),
        other => Err(ApiError::unsupported(field, &format!("an item of type `{other}`"))),
    }
}

fn message(sent: SentMessage, field: &str) -> Result<Message> {
    let role = match sent.role {
        SentRole::System => Role::System,
        SentRole::Developer => Role::Developer,
        SentRole::User => Role::User,
        SentRole::Assistant => Role::Assistant,
    };
    Ok(Message { role, content: content(sent.content, &format!("{field}.content"))?, ..Message::default() })
}

/// Some clients keep only the summary. Only OpenAI can read `encrypted_content`.
fn reasoning(SentReasoning { content, summary }: SentReasoning) -> String {
    let parts = content.filter(|parts| !parts.is_empty()).or(summary).unwrap_or_default();
    Vec::from_iter(parts.into_iter().map(|part| part.text)).join("\n\n")
}

fn content(sent: TextOrList<SentPart>, field: &str) -> Result<Vec<Part>> {
    match sent {
        TextOrList::Text(text) => Ok(vec![Part::Text(text)]),
        TextOrList::List(parts) => {
            parts.into_iter().enumerate().map(|(index, sent)| part(sent, &format!("{field}[{index}]"))).collect()
        }
    }
}

fn part(sent: SentPart, field: &str) -> Result<Part> {
    let low_detail = sent.detail.as_deref() == Some("low");
    let (found, needed) = match sent.r#type.as_str() {
        "input_text" | "output_text" | "text" => (sent.text.map(Part::Text), "`text`"),
        "refusal" => (sent.refusal.map(Part::Text), "`refusal`"),
        "input_image" => (sent.image_url.map(|url| Part::Image { url, low_detail }), "a data URL as `image_url`"),
        other => return Err(ApiError::unsupported(field, &format!("content of type `{other}`"))),
    };
    found.ok_or_else(|| ApiError::invalid(field, format!("it needs {needed}")))
}
