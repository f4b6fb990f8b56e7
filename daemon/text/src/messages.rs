//! A conversation as the values that a chat template expects.

use serde_json::{Value, json};

use crate::json::parse_json;
use crate::python::dumps;
use crate::style::{CallFormat, Style, TAG_CLOSE, TAG_OPEN};
use crate::{Conversation, Message, Part, Role, Tool, ToolCall};

pub struct Variables {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
}

impl Variables {
    pub fn new(conversation: &Conversation, style: &Style) -> Self {
        let tools: Vec<_> = conversation.tools.iter().map(tool).collect();
        let uses_tools = |message: &Message| message.role == Role::Tool || !message.tool_calls.is_empty();
        let messages = style.turns.arrange(&conversation.messages);
        let (messages, tools) = match style.calls {
            None if !tools.is_empty() || messages.iter().any(uses_tools) => {
                (with_tools_as_text(&messages, &tools), None)
            }
            _ => (messages, Some(tools).filter(|tools| !tools.is_empty())),
        };
        Self { messages: messages.iter().map(|each| message(each, style)).collect(), tools }
    }

    /// Adds text to the end of the last message.
    pub fn append(&mut self, text: &str) {
        let Some(last) = self.messages.last_mut() else { return };
        match &mut last["content"] {
            Value::Array(parts) => match parts.last_mut().and_then(|part| part.get_mut("text")) {
                Some(Value::String(own)) => own.push_str(text),
                _ => parts.push(json!({"type": "text", "text": text})),
            },
            Value::String(own) => own.push_str(text),
            _ => {}
        }
    }
}

fn tool(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = &tool.description {
        function["description"] = description.as_str().into();
    }
    if let Some(parameters) = &tool.parameters {
        function["parameters"] = parameters.clone();
    }
    json!({"type": "function", "function": function})
}

fn message(message: &Message, style: &Style) -> Value {
    let role = match message.role {
        Role::Developer if style.has_developer_role => "developer",
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut value = json!({"role": role});
    value["content"] = content(&message.content, style);
    let optional = [
        ("name", message.name.clone()),
        ("reasoning_content", message.reasoning.clone()),
        ("tool_call_id", message.tool_call_id.as_deref().map(|id| call_id(id, style))),
    ];
    for (key, text) in optional {
        if let Some(text) = text {
            value[key] = text.into();
        }
    }
    if !message.tool_calls.is_empty() {
        let call =
            |call: &ToolCall| json!({"id": call_id(&call.id, style), "type": "function", "function": function(call)});
        value["tool_calls"] = message.tool_calls.iter().map(call).collect();
    }
    value
}

fn content(parts: &[Part], style: &Style) -> Value {
    let texts: Option<Vec<&str>> =
        parts.iter().map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None }).collect();
    match texts.map(|texts| texts.join("\n")) {
        Some(text) if style.needs_parts => json!([{"type": "text", "text": text}]),
        Some(text) => text.into(),
        None => Value::from_iter(parts.iter().map(|part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image { .. } => json!({"type": "image"}),
        })),
    }
}

fn function(call: &ToolCall) -> Value {
    // A call that was cut short comes back as the text that it is.
    let arguments = match call.arguments.trim() {
        "" => json!({}),
        text => parse_json(text).unwrap_or_else(|| text.into()),
    };
    json!({"name": call.name, "arguments": arguments})
}

/// Mistral's templates raise unless an id is nine letters or digits.
fn call_id(id: &str, style: &Style) -> String {
    const LENGTH: usize = 9;
    let fits = id.len() == LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    match style.calls {
        Some(CallFormat::Listed | CallFormat::Named { .. }) if !fits => {
            blake3::hash(id.as_bytes()).to_hex()[..LENGTH].to_owned()
        }
        _ => id.to_owned(),
    }
}

/// For a template that knows no tools: they go into the system message, and calls and results into ordinary turns.
fn with_tools_as_text(messages: &[Message], tools: &[Value]) -> Vec<Message> {
    let mut plain: Vec<Message> = Vec::new();
    let mut after_result = false;
    for original in messages {
        let mut message = Message { tool_calls: Vec::new(), tool_call_id: None, ..original.clone() };
        message.content.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        let calls =
            original.tool_calls.iter().map(|call| format!("{TAG_OPEN}\n{}\n{TAG_CLOSE}", dumps(&function(call))));
        message.content.extend(calls.map(Part::Text));
        if original.role == Role::Tool {
            message.role = Role::User;
            message.content.insert(0, Part::Text("<tool_response>".into()));
            message.content.push(Part::Text("</tool_response>".into()));
        }
        // Many templates insist that users and the assistant take turns.
        match plain.last_mut() {
            Some(last) if after_result && message.role == Role::User => last.content.append(&mut message.content),
            _ => plain.push(message),
        }
        after_result = original.role == Role::Tool;
    }
    if !tools.is_empty() {
        if !plain.first().is_some_and(|first| first.role.is_system()) {
            plain.insert(0, Message { role: Role::System, ..Message::default() });
        }
        let list: String = tools.iter().map(|tool| dumps(&tool["function"]) + "\n").collect();
        plain[0].content.push(Part::Text(format!(
            "You can use these tools:\n{list}To use one, reply with its name and arguments in this form:\n\
             {TAG_OPEN}\n{{\"name\": \"tool name\", \"arguments\": {{\"argument name\": \"value\"}}}}\n{TAG_CLOSE}"
        )));
    }
    plain
}
