//! Orders of turns that agents send, and that some templates refuse, drop or move.

use kvlodge_text::{Conversation, Message, Processor, Role, ToolCall};

use crate::families::{FAMILIES, SCOPE, ask_with_tools, folder, load, load_with, rendered};

/// A message for each word, which is also its text: `system`, `user`, `answer`, `empty`, `call`, `calls` or `result`,
/// and a digit. `calls1` is `call1` and `call2` in one turn.
pub fn talk(words: &str) -> Conversation {
    let call = |number: &str| ToolCall {
        id: format!("id{number}"),
        name: "weather".into(),
        arguments: format!(r#"{{"city": "call{number}"}}"#),
    };
    let calling = |tool_calls| Message { role: Role::Assistant, tool_calls, ..Message::default() };
    let message = |word: &str| match word.split_at(word.len() - 1) {
        ("system", _) => Message::text(Role::System, word),
        ("user", _) => Message::text(Role::User, word),
        ("answer", _) => Message::text(Role::Assistant, word),
        ("empty", _) => Message::text(Role::Assistant, ""),
        ("call", number) => calling(vec![call(number)]),
        ("calls", _) => calling(vec![call("1"), call("2")]),
        ("result", number) => Message { tool_call_id: Some(format!("id{number}")), ..Message::text(Role::Tool, word) },
        _ => panic!("{word}"),
    };
    let mut conversation = Conversation { messages: words.split(' ').map(message).collect(), ..ask_with_tools() };
    // Some templates need both.
    for tool in &mut conversation.tools {
        tool.description = Some("A tool".into());
        tool.parameters = Some(serde_json::json!({"type": "object", "properties": {}}));
    }
    conversation.template_kwargs.insert("date_string".into(), "1 May 2031".into());
    conversation
}

#[track_caller]
pub fn assert_in_order(text: &str, words: &str) {
    let places: Vec<_> = words.split(' ').map(|word| text.find(word)).collect();
    assert!(places[0].is_some() && places.is_sorted(), "expected {words} in {text}");
}

/// Every text is written, and a later system message changes nothing before it.
pub fn assert_serves_agents(name: &str, processor: &Processor) {
    let render = |words: &str| match processor.chat(&talk(words), SCOPE) {
        Ok(prompt) => processor.decode(&prompt.tokens).text,
        Err(error) => panic!("{name}, {words}: {error}"),
    };
    for words in [
        "system1 user1 call1 result1",
        "system1 user1 call1 result1 user2",
        "system1 user1 call1 result1 user2 call2 result2 answer1 user3",
        "system1 user1 call1 result1 system2 system3 user2",
        "system1 user1 call1 system2 result1",
        "system1 system2 user1 system3 answer1 system4 user2",
        "system1 user1 answer1 system2",
        "system1 user1 system2 user2",
        "system1 user1 calls1 result1 result2",
        "system1 user1 empty1 user2",
    ] {
        let text = render(words);
        for word in words.replace("calls1", "call1 call2").replace(" empty1", "").split(' ') {
            assert_eq!(text.matches(word).count(), 1, "{name}, {word} of {words}: {text}");
        }
    }
    for start in ["system1 user1", "user1"] {
        let answered = render(&format!("{start} call1 result1"));
        let (history, _) = answered.split_once("result1").unwrap();
        for more in ["system2", "system2 call2 result2 system3"] {
            let text = render(&format!("{start} call1 result1 {more}"));
            assert!(text.starts_with(history), "{name}: {text} does not start with {history}");
            assert_in_order(&text, &format!("result1 {more}"));
        }
    }
}

#[test]
fn each_family_serves_what_agents_send() {
    for family in FAMILIES {
        assert_serves_agents(family, &load(family));
    }
}

#[test]
fn a_later_system_message_stays_a_turn_only_where_the_template_keeps_it_in_place() {
    let conversation = Conversation { tools: Vec::new(), ..talk("user1 system1 answer1 system2 user2") };
    let with = |check: &str| {
        let template = format!("{{% for m in messages %}}{check}[{{{{ m.role }}}} {{{{ m.content }}}}]{{% endfor %}}");
        rendered(&load_with(&folder("qwen2.5"), &template), &conversation)
    };
    assert_eq!(with(""), "[user user1][system system1][assistant answer1][system system2][user user2]");
    let joined = "[user user1\n\nsystem1][assistant answer1][user system2\n\nuser2]";
    assert_eq!(with("{{ raise_exception('no') if m.role == 'system' and not loop.first }}"), joined);
    assert_eq!(with("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"), joined);
}

#[test]
fn several_calls_get_a_turn_each_where_the_template_takes_one() {
    let processor = load("llama3");
    assert_in_order(&rendered(&processor, &talk("user1 calls1 result2 result1")), "call2 result2 call1 result1");
    assert_in_order(&rendered(&processor, &talk("user1 calls1 result1 user2")), "call1 result1 call2 user2");
    let mut without_ids = talk("user1 calls1 result1 result2");
    without_ids.messages[1].tool_calls.iter_mut().for_each(|call| call.id.clear());
    assert_in_order(&rendered(&processor, &without_ids), "call1 result1 call2 result2");
    assert_in_order(&rendered(&load("qwen2.5"), &without_ids), "call1 call2 result1 result2");
}
