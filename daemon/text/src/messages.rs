//! A conversation as the values that a chat template expects.

use serde_json::{Value, json};

use crate::json::parse_json;
use crate::python::dumps;
use crate::reasoning::Place;
use crate::style::Style;
use crate::syntax::{Call, SAMPLE_ID};
use crate::{Conversation, Message, Part, Role, Tool, ToolCall};

pub struct Variables {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
}

impl Variables {
    pub fn new(conversation: &Conversation, style: &Style) -> Self {
        let tools: Vec<_> = conversation.tools.iter().map(|each| tool(each, style)).collect();
        let uses_tools = |message: &Message| message.role == Role::Tool || !message.tool_calls.is_empty();
        let messages = style.turns.arrange(&conversation.messages);
        let (messages, tools) = match style.calls {
            None if !tools.is_empty() || messages.iter().any(uses_tools) => {
                (with_tools_as_text(&messages, &tools, style), None)
            }
            _ => (messages, Some(tools).filter(|tools| !tools.is_empty())),
        };
        Self { messages: messages.iter().map(|each| message(each, style)).collect(), tools }
    }

    /// Adds text to the end of the last message.
    pub fn append(&mut self, text: &str) {
        if let Some(last) = self.messages.last_mut() {
            append(last, text);
        }
    }
}

fn tool(tool: &Tool, style: &Style) -> Value {
    let mut function = json!({"name": tool.name});
    let is_needed = style.calls.is_some() && style.needs_description;
    if let Some(description) = tool.description.as_deref().or(is_needed.then_some("")) {
        function["description"] = description.into();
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
        ("tool_call_id", message.tool_call_id.as_deref().map(|id| call_id(id, style))),
    ];
    for (key, text) in optional {
        if let Some(text) = text {
            value[key] = text.into();
        }
    }
    let has_calls = !message.tool_calls.is_empty();
    if has_calls && style.call_syntax().is_written_by_template {
        let call = |call: &ToolCall| {
            let function = json!({"name": call.name, "arguments": arguments(call, style)});
            json!({"id": call_id(&call.id, style), "type": "function", "function": function})
        };
        value["tool_calls"] = message.tool_calls.iter().map(call).collect();
    } else if has_calls {
        append(&mut value, &calls_as_text(message, style));
    }
    if let Some(reasoning) = &message.reasoning {
        let mut reasoning = reasoning.clone();
        if let Value::String(text) = &mut value["content"]
            && has_calls
            && style.has_one_text_before_calls
            && !(text.is_empty() || reasoning.is_empty())
        {
            reasoning.extend(["\n\n", &std::mem::take(text)]);
        }
        add_reasoning(&mut value, &reasoning, style.reasoning_place);
    }
    value
}

pub fn add_reasoning(message: &mut Value, reasoning: &str, place: Place) {
    match place {
        Place::Field(key) => message[key] = reasoning.into(),
        Place::Part if reasoning.is_empty() || message["role"] != "assistant" => {}
        Place::Part => {
            let mut parts = match message["content"].take() {
                Value::Array(parts) => parts,
                text => vec![json!({"type": "text", "text": text})],
            };
            parts.insert(0, json!({"type": "thinking", "thinking": reasoning}));
            message["content"] = parts.into();
        }
    }
}

fn append(message: &mut Value, text: &str) {
    match &mut message["content"] {
        Value::Array(parts) => match parts.last_mut().and_then(|part| part.get_mut("text")) {
            Some(Value::String(own)) => own.push_str(text),
            _ => parts.push(json!({"type": "text", "text": text})),
        },
        Value::String(own) => own.push_str(text),
        _ => {}
    }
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

/// A call that was cut short comes back as the text that it is, unless the template goes through its keys.
fn arguments(call: &ToolCall, style: &Style) -> Value {
    let arguments = match call.arguments.trim() {
        "" => json!({}),
        text => parse_json(text).unwrap_or_else(|| text.into()),
    };
    let needs_object = matches!(style.call_syntax().call, Call::Pairs(_));
    if needs_object && !arguments.is_object() { json!({}) } else { arguments }
}

fn calls_as_text(message: &Message, style: &Style) -> String {
    let calls: Vec<_> = message.tool_calls.iter().map(|call| (call.name.as_str(), arguments(call, style))).collect();
    style.call_syntax().write(&style.marked_opener, &calls)
}

fn call_id(id: &str, style: &Style) -> String {
    let fits = id.len() == SAMPLE_ID.len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if style.call_syntax().needs_short_ids && !fits {
        blake3::hash(id.as_bytes()).to_hex()[..SAMPLE_ID.len()].to_owned()
    } else {
        id.to_owned()
    }
}

/// For a template that knows no tools: they go into the system message, and calls and results into ordinary turns.
fn with_tools_as_text(messages: &[Message], tools: &[Value], style: &Style) -> Vec<Message> {
    let mut plain: Vec<Message> = Vec::new();
    let mut after_result = false;
    for original in messages {
        let mut message = Message { tool_calls: Vec::new(), tool_call_id: None, ..original.clone() };
        message.content.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        if !original.tool_calls.is_empty() {
            message.content.push(Part::Text(calls_as_text(original, style)));
        }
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
        let form = style.call_syntax().write(&style.marked_opener, &[("tool name", json!({"argument name": "value"}))]);
        plain[0].content.push(Part::Text(format!(
            "You can use these tools:\n{list}To use one, reply with its name and arguments in this form:\n{form}"
        )));
    }
    plain
}
