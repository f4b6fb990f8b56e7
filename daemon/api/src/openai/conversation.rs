//! Reads the messages, tools and response format of a chat request.

use kvlodge_text::{Conversation, Ending, Message, Part, ResponseFormat, Role, Sections, Tool, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fields::TextOrList;
use crate::{ApiError, Fields, Result};

#[derive(Deserialize)]
struct SentMessage {
    role: SentRole,
    content: Option<TextOrList<SentPart>>,
    name: Option<String>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<SentCall>>,
    tool_call_id: Option<String>,
    function_call: Option<Value>,
    audio: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SentRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct SentPart {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<Value>,
}

#[derive(Deserialize)]
struct SentCall {
    id: Option<String>,
    function: CalledFunction,
}

#[derive(Deserialize)]
struct CalledFunction {
    name: String,
    /// JSON text, or from some clients the object itself.
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize)]
struct SentTool {
    r#type: Option<String>,
    function: Option<Function>,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

pub fn conversation(fields: &Fields) -> Result<Conversation> {
    fields.refuse(&[("functions", Value::Null), ("function_call", "none".into())])?;
    let messages = fields.require::<Vec<_>>("messages")?.into_iter().enumerate();
    let tools = fields.get::<Vec<_>>("tools")?.unwrap_or_default().into_iter().enumerate();
    let template_kwargs = template_kwargs(fields, fields.get("reasoning_effort")?)?;
    let ending = match (fields.flag("continue_final_message")?, fields.get("add_generation_prompt")?) {
        (true, Some(true)) => {
            return Err(ApiError::invalid("continue_final_message", "it cannot go with `add_generation_prompt: true`"));
        }
        (true, _) => Ending::ContinueFinal,
        (false, Some(false)) => Ending::Closed,
        (false, _) => Ending::GenerationPrompt,
    };
    Ok(Conversation {
        messages: messages.map(|(index, sent)| message(index, sent)).collect::<Result<_>>()?,
        tools: tools.map(|(index, sent)| tool(index, sent)).collect::<Result<_>>()?,
        tool_choice: tool_choice(fields)?,
        single_tool_call: fields.get("parallel_tool_calls")? == Some(false),
        response_format: response_format(fields)?,
        template_kwargs,
        ending,
        sections: Sections::default(),
    })
}

pub fn template_kwargs(fields: &Fields, reasoning_effort: Option<String>) -> Result<Map<String, Value>> {
    let mut template_kwargs: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = reasoning_effort {
        template_kwargs.entry("enable_thinking").or_insert((effort != "none").into());
        template_kwargs.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(template_kwargs)
}

fn message(index: usize, sent: SentMessage) -> Result<Message> {
    let field = |name: &str| format!("messages[{index}].{name}");
    for (name, value) in [("function_call", &sent.function_call), ("audio", &sent.audio)] {
        if value.is_some() {
            return Err(ApiError::unsupported(&field(name), "this field"));
        }
    }
    let role = match sent.role {
        SentRole::System => Role::System,
        SentRole::Developer => Role::Developer,
        SentRole::User => Role::User,
        SentRole::Assistant => Role::Assistant,
        SentRole::Tool => Role::Tool,
    };
    let content = match sent.content {
        Some(TextOrList::Text(text)) => vec![Part::Text(text)],
        Some(TextOrList::List(parts)) => {
            let read =
                |(index, sent)| part(sent).map_err(|why| ApiError::invalid(&field(&format!("content[{index}]")), why));
            parts.into_iter().enumerate().map(read).collect::<Result<_>>()?
        }
        None if role == Role::Assistant => sent.refusal.into_iter().map(Part::Text).collect(),
        None => return Err(ApiError::invalid(&field("content"), "this field is required")),
    };
    let calls = sent.tool_calls.into_iter().flatten().map(|SentCall { id, function }| ToolCall {
        id: id.unwrap_or_default(),
        name: function.name,
        arguments: match function.arguments {
            Value::String(text) => text,
            Value::Null => String::new(),
            object => object.to_string(),
        },
    });
    let reasoning = sent.reasoning_content.or(sent.reasoning);
    let tool_calls = calls.collect();
    Ok(Message { role, content, name: sent.name, reasoning, tool_calls, tool_call_id: sent.tool_call_id })
}

fn part(sent: SentPart) -> std::result::Result<Part, String> {
    let found = match sent.r#type.as_str() {
        "text" => sent.text.map(Part::Text),
        "refusal" => sent.refusal.map(Part::Text),
        "image_url" => {
            let mut image = sent.image_url.unwrap_or_default();
            let low_detail = image["detail"] == "low";
            // Some clients send the URL without the object around it.
            let Value::String(url) = image.get_mut("url").map(Value::take).unwrap_or(image) else {
                return Err("it needs `image_url.url`".into());
            };
            Some(Part::Image { url, low_detail })
        }
        other => return Err(format!("content of type `{other}` is not supported")),
    };
    found.ok_or_else(|| format!("it needs `{}`", sent.r#type))
}

fn tool(index: usize, sent: SentTool) -> Result<Tool> {
    match (sent.r#type.as_deref(), sent.function) {
        (Some("function") | None, Some(Function { name, description, parameters, strict })) => {
            Ok(Tool { name, description, parameters: parameters.map(Value::Object), strict: strict == Some(true) })
        }
        (Some("function") | None, None) => {
            Err(ApiError::invalid(&format!("tools[{index}].function"), "this field is required"))
        }
        (Some(other), _) => Err(ApiError::unsupported(&format!("tools[{index}].type"), &format!("`{other}`"))),
    }
}

fn tool_choice(fields: &Fields) -> Result<ToolChoice> {
    let Some(choice) = fields.get::<Value>("tool_choice")? else { return Ok(ToolChoice::Auto) };
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.to_owned())),
        _ => Err(ApiError::unsupported("tool_choice", "a value other than `auto`, `none`, `required` or one function")),
    }
}

pub fn response_format(fields: &Fields) -> Result<ResponseFormat> {
    super::structured_outputs::or(fields, stated_format(fields)?)
}

fn stated_format(fields: &Fields) -> Result<ResponseFormat> {
    #[derive(Deserialize)]
    struct Wanted {
        r#type: String,
        json_schema: Option<Named>,
    }
    #[derive(Deserialize)]
    struct Named {
        schema: Option<Value>,
    }
    let Some(Wanted { r#type, json_schema }) = fields.get("response_format")? else { return Ok(ResponseFormat::Text) };
    match (r#type.as_str(), json_schema) {
        ("text", _) => Ok(ResponseFormat::Text),
        ("json_object", _) | ("json_schema", Some(Named { schema: None })) => Ok(ResponseFormat::JsonObject),
        ("json_schema", Some(Named { schema: Some(schema) })) => Ok(ResponseFormat::JsonSchema(schema)),
        ("json_schema", None) => Err(ApiError::invalid("response_format.json_schema", "this field is required")),
        (other, _) => Err(ApiError::unsupported("response_format.type", &format!("`{other}`"))),
    }
}
