//! Puts a request's items together as the conversation that the same chat request gives, so both hit the same blocks.

use kvlodge_text::{Conversation, Message, Part, Piece, ResponseFormat, Role, Section, Sections};
use serde::Deserialize;
use serde_json::Value;

use super::input::{Input, read_item};
use super::tools::{Callees, Tools};
use crate::openai::template_kwargs;
use crate::{ApiError, Fields, Result};

pub struct Request {
    pub conversation: Conversation,
    pub(super) callees: Callees,
}

#[derive(Default, Deserialize)]
pub struct Reasoning {
    pub effort: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct Text {
    pub format: Option<Value>,
}

/// `earlier` are the items of the responses that the request continues. `input` are its own, with references resolved.
pub fn read(fields: &Fields, earlier: &[Value], input: &[Value]) -> Result<Request> {
    let mut tools = Tools::default();
    tools.add(fields.get("tools")?.unwrap_or_default(), "tools")?;
    let instructions = fields.get::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::text(Role::System, text)));
    let mut sections = Sections::default();
    sections.set(0, Piece::FIRST, Section::Instructions);

    let earlier = earlier.iter().map(|item| (item, Section::Prompt));
    let input = input.iter().enumerate().map(|(index, item)| (item, Section::Input(index)));
    let mut follows_message = false;
    for (item, section) in earlier.chain(input) {
        let field = if section == Section::Prompt { "previous_response_id".to_owned() } else { section.to_string() };
        let item = read_item(item, &field)?;
        let is_message = matches!(item, Input::Message(_));
        let piece = match item {
            Input::Message(message) if message.role == Role::Assistant && !follows_message => {
                let content = &mut answer(&mut messages).content;
                let piece = Piece::Content(content.len());
                extend_text(content, message.content);
                Some(piece)
            }
            Input::Message(message) => {
                messages.push(message);
                Some(Piece::FIRST)
            }
            Input::Reasoning(text) if text.is_empty() => continue,
            Input::Reasoning(text) => {
                let answer = answer(&mut messages);
                let is_first = answer.content.is_empty() && answer.reasoning.is_none();
                *answer.reasoning.get_or_insert_default() += &text;
                is_first.then_some(Piece::Reasoning)
            }
            Input::Call(call) => {
                let calls = &mut answer(&mut messages).tool_calls;
                calls.push(call);
                Some(Piece::Call(calls.len() - 1))
            }
            Input::Tools(more) => {
                tools.add(more, &format!("{field}.tools"))?;
                None
            }
        };
        if let Some(piece) = piece {
            sections.set(messages.len() - 1, piece, section);
        }
        follows_message = is_message;
    }
    if messages.is_empty() {
        return Err(ApiError::invalid("input", "it is missing or empty"));
    }

    let tool_choice = tools.choose(fields)?;
    let (tools, callees) = tools.finish();
    let Reasoning { effort } = fields.get("reasoning")?.unwrap_or_default();
    let conversation = Conversation {
        messages,
        tools,
        tool_choice,
        single_tool_call: fields.get("parallel_tool_calls")? == Some(false),
        response_format: response_format(fields)?,
        template_kwargs: template_kwargs(fields, effort)?,
        sections,
        ..Conversation::default()
    };
    Ok(Request { conversation, callees })
}

/// The assistant's current turn. Its reasoning, text and calls are several items, but one message of a chat.
fn answer(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message { role: Role::Assistant, ..Message::default() });
    }
    messages.last_mut().expect("it is not empty")
}

/// The text after a call or a thought goes on where the text before it stopped.
fn extend_text(content: &mut Vec<Part>, more: Vec<Part>) {
    let mut more = more.into_iter();
    match (content.last_mut(), more.next()) {
        (Some(Part::Text(text)), Some(Part::Text(next))) => *text += &next,
        (_, next) => content.extend(next),
    }
    content.extend(more);
}

fn response_format(fields: &Fields) -> Result<ResponseFormat> {
    let Text { format } = fields.get("text")?.unwrap_or_default();
    let Some(mut format) = format else { return Ok(ResponseFormat::Text) };
    match format["type"].as_str() {
        Some("text") => Ok(ResponseFormat::Text),
        Some("json_object") => Ok(ResponseFormat::JsonObject),
        Some("json_schema") => match format["schema"].take() {
            Value::Null => Err(ApiError::invalid("text.format.schema", "this field is required")),
            schema => Ok(ResponseFormat::JsonSchema(schema)),
        },
        _ => Err(ApiError::invalid("text.format.type", "it must be `text`, `json_object` or `json_schema`")),
    }
}
