//! The input is a body, read as a request for a chat, a message and a response. Its `model` is a family's number.

use axum::http::StatusCode;
use kvlodge_api::{Fields, Options, Result, anthropic, openai};
use kvlodge_backend::Token;
use kvlodge_engine::Sampling;
use kvlodge_text::{Conversation, Ending, Message, Part, Prompt, ResponseFormat, Role, Stops, ToolChoice};
use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::families::{FAMILIES, Family, Reply, SCOPE};
use crate::responses;

const MOST_GENERATED: usize = 96;

pub fn check(body: &[u8]) {
    let mut copy = body.to_vec();
    let Some(fields) = accepted(Fields::parse(&mut copy)) else { return };
    let family = &FAMILIES[fields.get::<usize>("model").ok().flatten().unwrap_or(0) % FAMILIES.len()];
    for stop_field in ["stop", "stop_sequences"] {
        accepted(Options::read(&fields, &Sampling::default(), stop_field));
    }
    let of_response = responses::read(&fields).map(|request| request.conversation);
    for (conversation, is_response) in
        [(openai::conversation(&fields), false), (anthropic::conversation(&fields), false), (of_response, true)]
    {
        let Some(conversation) = accepted(conversation) else { continue };
        a_chat_request_says_the_same(&conversation);
        let Ok(prompt) = family.processor.chat(&conversation, SCOPE) else { continue };
        typed_control_tokens_stay_text(family, &conversation, &prompt);
        let tokens = constrained_answer(family, &prompt, body.len() as u64);
        let is_json = !matches!(conversation.response_format, ResponseFormat::Regex(_) | ResponseFormat::Choice(_));
        if is_json && let Some(tokens) = &tokens {
            a_constrained_answer_is_json(&prompt, tokens);
        }
        if is_response {
            accepted(responses::an_answer_reads_back(&fields, family, &prompt, &tokens.unwrap_or_default()));
        }
    }
}

fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_eq!(error.status, StatusCode::BAD_REQUEST)).ok()
}

fn a_chat_request_says_the_same(conversation: &Conversation) {
    let request = chat_request(conversation);
    let body = request.to_string();
    // serde_json may change a float's last digit, and the new spelling may be nested deeper.
    if body.parse::<Value>().is_ok_and(|parsed| parsed == request) {
        let again = openai::conversation(&Fields::parse(&mut body.into_bytes()).unwrap()).unwrap();
        let again = Conversation { sections: conversation.sections.clone(), ..again };
        assert_eq!(format!("{again:?}"), format!("{conversation:?}"));
    }
}

fn chat_request(conversation: &Conversation) -> Value {
    let tools = conversation.tools.iter().map(|tool| {
        let (name, description, parameters) = (&tool.name, &tool.description, &tool.parameters);
        json!({"function": {"name": name, "description": description, "parameters": parameters, "strict": tool.strict}})
    });
    let tool_choice = match &conversation.tool_choice {
        ToolChoice::Named(name) => json!({"function": {"name": name}}),
        other => format!("{other:?}").to_lowercase().into(),
    };
    let response_format = match &conversation.response_format {
        ResponseFormat::Text | ResponseFormat::Regex(_) | ResponseFormat::Choice(_) => json!({"type": "text"}),
        ResponseFormat::JsonObject => json!({"type": "json_object"}),
        ResponseFormat::JsonSchema(schema) => json!({"type": "json_schema", "json_schema": {"schema": schema}}),
    };
    let structured_outputs = match &conversation.response_format {
        ResponseFormat::Regex(pattern) => json!({"regex": pattern}),
        ResponseFormat::Choice(choices) => json!({"choice": choices}),
        _ => Value::Null,
    };
    json!({
        "structured_outputs": structured_outputs,
        "messages": Value::from_iter(conversation.messages.iter().map(chat_message)),
        "tools": Value::from_iter(tools),
        "tool_choice": tool_choice,
        "parallel_tool_calls": !conversation.single_tool_call,
        "response_format": response_format,
        "chat_template_kwargs": conversation.template_kwargs,
        "add_generation_prompt": conversation.ending == Ending::GenerationPrompt,
        "continue_final_message": conversation.ending == Ending::ContinueFinal,
    })
}

fn chat_message(message: &Message) -> Value {
    let parts = message.content.iter().map(|part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image { url, low_detail } => {
            json!({"type": "image_url", "image_url": {"url": url, "detail": low_detail.then_some("low")}})
        }
    });
    let calls = message.tool_calls.iter();
    let calls = calls.map(|call| json!({"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}));
    json!({
        "role": format!("{:?}", message.role).to_lowercase(),
        "content": Value::from_iter(parts),
        "name": message.name,
        "reasoning": message.reasoning,
        "tool_calls": Value::from_iter(calls),
        "tool_call_id": message.tool_call_id,
    })
}

/// Misspelling every control token in the messages leaves the prompt's control tokens as they were.
fn typed_control_tokens_stay_text(family: &Family, conversation: &Conversation, prompt: &Prompt) {
    let (mut misspelt, mut has_changed) = (conversation.clone(), false);
    let messages = misspelt.messages.iter_mut().filter(|message| message.role != Role::Assistant);
    for part in messages.flat_map(|message| &mut message.content) {
        let Part::Text(text) = part else { continue };
        let changed = text.replace(['|', '['], "!").replace("s>", "s!");
        has_changed |= changed != *text;
        *text = changed;
    }
    let controls = |prompt: &Prompt| -> Vec<Token> {
        prompt.tokens.iter().copied().filter(|token| family.controls.contains(token)).collect()
    };
    if has_changed && let Ok(other) = family.processor.chat(&misspelt, SCOPE) {
        assert_eq!(controls(prompt), controls(&other));
    }
}

/// Generates at random within the grammar, with a liking for what closes a value.
fn constrained_answer(family: &Family, prompt: &Prompt, seed: u64) -> Option<Vec<Token>> {
    let mut constraint = prompt.answer.constraint()?;
    let (mut dice, mut tokens) = (SmallRng::seed_from_u64(seed), Vec::new());
    let closers = [&family.byte_tokens(b"\"]}"), family.processor.end_tokens()].concat();
    loop {
        if tokens.len() == MOST_GENERATED {
            return None;
        }
        let mask = constraint.mask(family.vocabulary).ok()?;
        let is_allowed = |token: &Token| kvlodge_backend::is_allowed(&mask, *token);
        let closer = closers.iter().copied().filter(is_allowed).choose(&mut dice).filter(|_| dice.random());
        let token = closer.or_else(|| (0..).take(family.vocabulary).filter(is_allowed).choose(&mut dice));
        let token = token.expect("the grammar allows no token");
        tokens.push(token);
        match constraint.accept(token) {
            Ok(false) if !family.processor.end_tokens().contains(&token) => {}
            Ok(_) => return Some(tokens),
            Err(_) => return None,
        }
    }
}

fn a_constrained_answer_is_json(prompt: &Prompt, tokens: &[Token]) {
    let reply = Reply::read(prompt.answer.reader(&Stops::default()), tokens, false);
    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    let calls_are_whole = reply.content.is_empty() && reply.calls.iter().all(|(_, arguments)| is_json(arguments));
    assert!(if reply.calls.is_empty() { is_json(&reply.content) } else { calls_are_whole }, "{reply:?}");
}
