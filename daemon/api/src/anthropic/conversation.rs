//! Reads a Messages request into the conversation that the same chat request gives, so both hit the same blocks.

use kvlodge_text::{
    Conversation, Ending, Message, Part, Piece, ResponseFormat, Role, Section, Sections, Tool, ToolCall, ToolChoice,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fields::TextOrList;
use crate::{ApiError, Fields, Result};

/// Starts a system block that changes with every request, and would make every prompt miss.
const BILLING: &str = "x-anthropic-billing-header:";
const ERROR: &str = "Error:";

type Content = TextOrList<Block>;

#[derive(Deserialize)]
struct SentMessage {
    role: SentRole,
    content: Content,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SentRole {
    System,
    User,
    Assistant,
}

/// The fields of every supported type of block.
#[derive(Deserialize)]
struct Block {
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    source: Option<Value>,
    title: Option<String>,
    context: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    tool_name: Option<String>,
    content: Option<Content>,
    is_error: Option<bool>,
}

#[derive(Deserialize)]
struct SentTool {
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
struct SentChoice {
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
struct Thinking {
    r#type: String,
}

#[derive(Deserialize)]
struct OutputConfig {
    format: Option<OutputFormat>,
}

#[derive(Deserialize)]
struct OutputFormat {
    schema: Value,
}

pub fn conversation(fields: &Fields) -> Result<Conversation> {
    let mut messages = Vec::new();
    if let Some(mut system) = fields.get::<Content>("system")? {
        if let TextOrList::List(blocks) = &mut system
            && blocks.first().and_then(|block| block.text.as_ref()).is_some_and(|text| text.starts_with(BILLING))
        {
            blocks.remove(0);
        }
        add(&mut messages, Role::System, system, "system")?;
        let is_empty = |part: &Part| matches!(part, Part::Text(text) if text.is_empty());
        messages.retain(|system| !system.content.iter().all(is_empty));
    }
    let mut sources = vec![Section::System; messages.len()];
    let sent: Vec<SentMessage> = fields.require("messages")?;
    let ending = match sent.last().map(|last| &last.role) {
        None => return Err(ApiError::invalid("messages", "it is empty")),
        Some(SentRole::Assistant) => Ending::ContinueFinal,
        Some(_) => Ending::GenerationPrompt,
    };
    for (index, SentMessage { role, content }) in sent.into_iter().enumerate() {
        let role = match role {
            SentRole::System => Role::System,
            SentRole::User => Role::User,
            SentRole::Assistant => Role::Assistant,
        };
        add(&mut messages, role, content, &format!("messages[{index}].content"))?;
        sources.resize(messages.len(), Section::Message(index));
    }
    let (messages, sections) = join_turns(messages, sources);

    let tools = fields.get::<Vec<_>>("tools")?.unwrap_or_default().into_iter().enumerate();
    let choice: Option<SentChoice> = fields.get("tool_choice")?;
    let mut template_kwargs: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    let thinks = fields.get::<Thinking>("thinking")?.is_some_and(|thinking| thinking.r#type != "disabled");
    template_kwargs.entry("enable_thinking").or_insert(thinks.into());
    let format = fields.get::<OutputConfig>("output_config")?.and_then(|config| config.format);
    let format = format.or(fields.get("output_format")?);
    Ok(Conversation {
        messages,
        tools: tools.map(|(index, sent)| tool(index, sent)).collect::<Result<_>>()?,
        single_tool_call: choice.as_ref().is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
        tool_choice: choice.map_or(Ok(ToolChoice::Auto), tool_choice)?,
        response_format: format.map_or(ResponseFormat::Text, |format| ResponseFormat::JsonSchema(format.schema)),
        template_kwargs,
        ending,
        sections,
    })
}

/// Consecutive turns of the user, or of the assistant, are one turn.
fn join_turns(messages: Vec<Message>, sources: Vec<Section>) -> (Vec<Message>, Sections) {
    let mut turns: Vec<Message> = Vec::new();
    let mut sections = Sections::default();
    for (mut next, section) in messages.into_iter().zip(sources) {
        let count = turns.len();
        let is_same_turn =
            |turn: &&mut Message| turn.role == next.role && matches!(turn.role, Role::User | Role::Assistant);
        let Some(turn) = turns.last_mut().filter(is_same_turn) else {
            sections.set(count, Piece::FIRST, section);
            sections.set(count, Piece::Call(0), section);
            turns.push(next);
            continue;
        };
        if !next.content.is_empty() {
            sections.set(count - 1, Piece::Content(turn.content.len()), section);
        }
        sections.set(count - 1, Piece::Call(turn.tool_calls.len()), section);
        turn.content.append(&mut next.content);
        turn.tool_calls.append(&mut next.tool_calls);
        if let Some(reasoning) = &next.reasoning {
            *turn.reasoning.get_or_insert_default() += reasoning;
        }
    }
    (turns, sections)
}

/// Each tool result becomes a message of its own, ahead of whatever else the turn says.
fn add(messages: &mut Vec<Message>, role: Role, content: Content, field: &str) -> Result<()> {
    let blocks = match content {
        TextOrList::List(blocks) => blocks,
        TextOrList::Text(text) => {
            messages.push(Message::text(role, text));
            return Ok(());
        }
    };
    let mut message = Message { role, ..Message::default() };
    let before = messages.len();
    // The turn's system blocks, and what it said before each.
    let mut earlier = Vec::new();
    for (index, block) in blocks.into_iter().enumerate() {
        let field = format!("{field}[{index}]");
        let needs = |name| ApiError::invalid(&field, format!("it needs `{name}`"));
        match (block.r#type.as_str(), role) {
            ("text", _) => message.content.push(Part::Text(block.text.ok_or_else(|| needs("text"))?)),
            ("image", _) => message.content.push(image(&block.source.unwrap_or_default(), &field)?),
            ("document", _) => {
                let source = block.source.unwrap_or_default();
                let text = source["data"].as_str().filter(|_| source["type"] == "text");
                let text = text.ok_or_else(|| ApiError::unsupported(&field, "a document that is not plain text"))?;
                message
                    .content
                    .extend([block.title, block.context, Some(text.into())].into_iter().flatten().map(Part::Text));
            }
            // The prompt holds every tool's definition from the start, also one with `defer_loading`.
            ("tool_reference", _) => {
                let name = block.tool_name.ok_or_else(|| needs("tool_name"))?;
                message.content.push(Part::Text(format!("The tool `{name}` is available.")));
            }
            ("mid_conv_system", Role::System | Role::User | Role::Assistant) => {
                // An answer stays whole, as the model wrote it.
                if role != Role::Assistant && !message.content.is_empty() {
                    earlier.push(Message { role, content: std::mem::take(&mut message.content), ..Message::default() });
                }
                let content = block.content.ok_or_else(|| needs("content"))?;
                add(&mut earlier, Role::System, content, &format!("{field}.content"))?;
            }
            ("thinking", Role::Assistant) => {
                *message.reasoning.get_or_insert_default() += &block.thinking.ok_or_else(|| needs("thinking"))?;
            }
            // Only Anthropic can read it.
            ("redacted_thinking", Role::Assistant) => {}
            ("tool_use", Role::Assistant) => message.tool_calls.push(ToolCall {
                id: block.id.ok_or_else(|| needs("id"))?,
                name: block.name.ok_or_else(|| needs("name"))?,
                arguments: block.input.ok_or_else(|| needs("input"))?.to_string(),
            }),
            ("tool_result", Role::User) => {
                let id = block.tool_use_id.ok_or_else(|| needs("tool_use_id"))?;
                let content = block.content.unwrap_or(TextOrList::List(Vec::new()));
                add(messages, Role::Tool, content, &format!("{field}.content"))?;
                if let Some(result) = messages.last_mut() {
                    result.tool_call_id = Some(id);
                    if block.is_error == Some(true) {
                        mark_as_error(&mut result.content);
                    }
                }
            }
            (other, _) => return Err(ApiError::unsupported(&field, &format!("here, a block of type `{other}`"))),
        }
    }
    messages.append(&mut earlier);
    let has_added_nothing = messages.len() == before;
    if has_added_nothing || role == Role::Assistant || !message.content.is_empty() {
        messages.push(message);
    }
    Ok(())
}

/// Chat templates have no place for `is_error`, so the result's text says it.
fn mark_as_error(content: &mut Vec<Part>) {
    match content.first_mut() {
        Some(Part::Text(text)) if text.starts_with(ERROR) => {}
        Some(Part::Text(text)) => *text = format!("{ERROR} {text}"),
        _ => content.insert(0, Part::Text(ERROR.into())),
    }
}

/// The processor refuses a remote URL, in the same words for both APIs.
fn image(source: &Value, field: &str) -> Result<Part> {
    let url = match ["type", "media_type", "data", "url"].map(|name| source[name].as_str()) {
        [Some("base64"), Some(media_type), Some(data), _] => format!("data:{media_type};base64,{data}"),
        [Some("url"), _, _, Some(url)] => url.to_owned(),
        _ => {
            return Err(ApiError::invalid(field, "it needs a `source` of type `base64`, with `media_type` and `data`"));
        }
    };
    Ok(Part::Image { url, low_detail: false })
}

fn tool(index: usize, SentTool { r#type, name, description, input_schema, strict }: SentTool) -> Result<Tool> {
    match r#type.as_deref() {
        None | Some("custom") => {
            Ok(Tool { name, description, parameters: input_schema.map(Value::Object), strict: strict == Some(true) })
        }
        Some(other) => Err(ApiError::unsupported(&format!("tools[{index}].type"), &format!("`{other}`"))),
    }
}

fn tool_choice(sent: SentChoice) -> Result<ToolChoice> {
    match (sent.r#type.as_str(), sent.name) {
        ("auto", _) => Ok(ToolChoice::Auto),
        ("none", _) => Ok(ToolChoice::None),
        ("any", _) => Ok(ToolChoice::Required),
        ("tool", Some(name)) => Ok(ToolChoice::Named(name)),
        _ => Err(ApiError::invalid("tool_choice", "its type must be `auto`, `none`, `any`, or `tool` with a `name`")),
    }
}
