use std::fs;

use kvlodge_backend::Token;
use kvlodge_text::{Conversation, Ending, Message, Processor, Role, Tool, ToolCall};
use serde_json::{Value, json};

use crate::families::{
    FAMILIES, SCOPE, SMOLLM, ask, ask_with_tools, fixture, folder, load, load_with, refusal, rendered,
};

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn list(value: &Value) -> impl Iterator<Item = Value> {
    value.as_array().cloned().unwrap_or_default().into_iter()
}

pub fn tools(sent: &Value) -> Vec<Tool> {
    let tool = |tool: Value| Tool {
        name: text(&tool["function"]["name"]).unwrap(),
        description: text(&tool["function"]["description"]),
        parameters: tool["function"].get("parameters").cloned(),
        strict: false,
    };
    list(sent).map(tool).collect()
}

/// From the form that transformers takes.
pub fn conversation(case: &Value) -> Conversation {
    let call = |call: Value| ToolCall {
        id: text(&call["id"]).unwrap(),
        name: text(&call["function"]["name"]).unwrap(),
        arguments: call["function"]["arguments"].to_string(),
    };
    let message = |message: Value| {
        let role = match message["role"].as_str().unwrap() {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => Role::Tool,
        };
        Message {
            reasoning: text(&message["reasoning_content"]),
            tool_calls: list(&message["tool_calls"]).map(call).collect(),
            tool_call_id: text(&message["tool_call_id"]),
            ..Message::text(role, text(&message["content"]).unwrap())
        }
    };
    let mut template_kwargs = case["kwargs"].as_object().cloned().unwrap_or_default();
    template_kwargs.insert("date_string".into(), "1 May 2031".into());
    Conversation {
        messages: list(&case["messages"]).map(message).collect(),
        tools: tools(&case["tools"]),
        ending: match case["ending"].as_str() {
            None => Ending::GenerationPrompt,
            Some("closed") => Ending::Closed,
            Some(_) => Ending::ContinueFinal,
        },
        template_kwargs,
        ..Conversation::default()
    }
}

fn assert_agrees(name: &str, processor: &Processor) {
    let (cases, expected) = (fixture("conversations"), fixture(name));
    let expected = expected["expected"].as_object().unwrap();
    assert!(expected.len() >= 4);
    for (case, tokens) in expected {
        let tokens: Vec<Token> = serde_json::from_value(tokens.clone()).unwrap();
        let conversation = conversation(&cases[case]);
        assert_eq!(rendered(processor, &conversation), processor.decode(&tokens).text, "{name}, {case}");
        assert_eq!(processor.chat(&conversation, SCOPE).unwrap().tokens, tokens, "{name}, {case}");
    }
}

#[test]
fn conversations_give_the_tokens_that_transformers_gives() {
    for family in FAMILIES {
        assert_agrees(family, &load(family));
    }
    assert_agrees("smollm2", &SMOLLM);
}

fn with_files(files: &[(&str, String)]) -> Result<Processor, kvlodge_text::Error> {
    let folder = folder("qwen2.5");
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    Processor::load(folder.path(), &[], None)
}

#[test]
fn a_template_is_found_wherever_transformers_keeps_it() {
    let keyed = |file, template: Value| (file, json!({"chat_template": template}).to_string());
    let listed = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "chat"}]);
    let own_file = ("chat_template.jinja", "\u{feff}chat\r\n".to_owned());
    let places = [
        (vec![keyed("tokenizer_config.json", "chat".into())], "chat"),
        (vec![keyed("tokenizer_config.json", listed)], "tools"),
        (vec![keyed("chat_template.json", "chat".into())], "chat"),
        (vec![own_file.clone(), keyed("tokenizer_config.json", "older".into())], "chat"),
        (vec![own_file, ("additional_chat_templates/tool_use.jinja", "tools".into())], "tools"),
    ];
    for (files, with_tools) in places {
        let processor = with_files(&files).unwrap();
        assert_eq!(rendered(&processor, &ask("")), "chat", "{files:?}");
        assert_eq!(rendered(&processor, &ask_with_tools()), with_tools, "{files:?}");
    }
}

#[test]
fn a_missing_broken_or_endless_template_is_named() {
    assert!(refusal(&with_files(&[]).unwrap(), &ask("")).contains("no chat template"));
    let with = |template: &str| with_files(&[("chat_template.jinja", template.into())]);
    assert!(with("{% if %}").err().unwrap().to_string().contains("chat_template.jinja: syntax error"));
    let repeating = with("{{ 'x' * times }}").unwrap();
    let template_kwargs = [("times".to_owned(), json!(1_u64 << 40))].into_iter().collect();
    assert!(refusal(&repeating, &Conversation { template_kwargs, ..ask("") }).contains("too large"));
}

#[test]
fn a_template_that_raises_gives_its_reason() {
    let mut twice = ask("One");
    twice.messages.push(Message::text(Role::User, "Two"));
    assert_eq!(
        refusal(&load("plain"), &twice),
        "the model's chat template refused the conversation: roles must take turns"
    );
}

#[test]
fn kwargs_cannot_replace_the_messages() {
    let template_kwargs = [("messages".to_owned(), json!([]))].into_iter().collect();
    assert!(refusal(&SMOLLM, &Conversation { template_kwargs, ..ask("") }).contains("may not set `messages`"));
}

#[test]
fn a_developer_message_is_a_system_message() {
    let [developer, system] = [Role::Developer, Role::System].map(|role| {
        let messages = vec![Message::text(role, "Be brief."), Message::text(Role::User, "Hi")];
        rendered(&SMOLLM, &Conversation { messages, ..Conversation::default() })
    });
    assert_eq!(developer, system);
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let mut conversation = conversation(&fixture("conversations")["tools"]);
    conversation.messages.push(Message::text(Role::User, "Thanks"));
    let text = rendered(&load("plain"), &conversation);
    for part in [
        "Use the tools.\nYou can use these tools:\n{\"name\": \"weather\", \"description\": \"A city's",
        "\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Zürich",
        "\n<tool_response>\n{\"degrees\": -3}\n</tool_response>\nThanks</s>",
    ] {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

#[test]
fn call_ids_are_shortened_for_mistral_and_still_pair_up() {
    let mut conversation = conversation(&fixture("conversations")["tools"]);
    conversation.messages[2].tool_calls[0].id = "call_0123456789".into();
    conversation.messages[3].tool_call_id = Some("call_0123456789".into());
    let text = rendered(&load("mistral-listed"), &conversation);
    let id = &text.split_once("\"id\": \"").unwrap().1[..9];
    assert!(text.contains(&format!("\"call_id\": \"{id}\"")));
}

#[test]
fn json_that_indentation_would_blow_up_is_refused() {
    let mut conversation = ask_with_tools();
    conversation.tools[0].parameters = Some((0..100).fold(json!(vec![0; 20_000]), |inner, _| json!([inner])));
    assert!(refusal(&load("llama3"), &conversation).contains("too large to render"));
}

#[test]
fn the_token_that_ends_a_turn_is_an_end_token_though_no_file_names_it() {
    let ends = |turn: &str| {
        let processor = load_with(&folder("llama3"), &format!("{{% for m in messages %}}{turn}{{% endfor %}}"));
        processor.decode(processor.end_tokens()).text
    };
    assert_eq!(ends("{{ m.content }} <|end_header_id|><|python_tag|>"), "<|eot_id|><|end_header_id|>");
    assert_eq!(ends("<|start_header_id|>{{ m.content }}"), "<|eot_id|><|start_header_id|>");
    assert_eq!(ends("{{ m.content }}<|end_header_id|><|eot_id|>"), "<|eot_id|>");
    assert_eq!(ends("{{ m.role }}: {{ m.content }}\n"), "<|eot_id|>");
}
