use kvlodge_text::{Conversation, Message, Role, Stops, ToolCall, ToolChoice};

use crate::families::{Reply, SCOPE, ask, ask_with_tools, load, read, refusal, spell};

const WEATHER: (&str, &str) = ("weather", r#"{"city": "Bern }"}"#);
const TIME: (&str, &str) = ("time", "{}");
const TAGGED: &str = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Bern }\"}}\n</tool_call>\n\
                      <tool_call>\n{\"name\": \"time\", \"arguments\": {}}\n</tool_call>";
const BARE: &str = r#"{"name": "weather", "parameters": {"city": "Bern }"}}"#;
const LISTED: &str =
    r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Bern }"}}, {"name": "time", "arguments": {}}]"#;
const NAMED: &str = r#"[TOOL_CALLS]weather[ARGS]{"city": "Bern }"}[TOOL_CALLS]time[ARGS]{}"#;

#[test]
fn each_family_s_calls_are_read() {
    let both = || Reply::new("", "", &[WEATHER, TIME]);
    let cases = [
        ("qwen2.5", format!("I will look.\n{TAGGED}<|im_end|>"), Reply::new("", "I will look.", &[WEATHER, TIME])),
        ("qwen3", format!("<think>\nHm.\n</think>\n\n{TAGGED}"), Reply::new("Hm.", "", &[WEATHER, TIME])),
        (
            "qwen3",
            r#"<tool_call>{"arguments": {"a":1}, "name": "f"}"#.into(),
            Reply::new("", "", &[("f", r#"{"a": 1}"#)]),
        ),
        ("plain", TAGGED.into(), both()),
        // As granite-3.1-1b-a400m-instruct writes it.
        (
            "granite3",
            r#"<tool_call>[{"arguments": {"city": "Bern }"}, "name": "weather"}]"#.into(),
            Reply::new("", "", &[WEATHER]),
        ),
        ("llama3", format!("{BARE}<|eot_id|>"), Reply::new("", "", &[WEATHER])),
        ("llama3", format!(r#"<|python_tag|>{BARE}; {{"name": "time"}}"#), both()),
        ("mistral-listed", LISTED.into(), both()),
        ("mistral-named", NAMED.into(), both()),
    ];
    for (family, generated, expected) in cases {
        assert_eq!(read(family, &ask_with_tools(), &generated), expected, "{family}");
    }
}

#[test]
fn what_is_no_call_stays_content() {
    let cases = [
        ("llama3", r#"{"name": "Ada", "parameters": {"age": 36}}"#),
        ("llama3", "Write {\"name\": \"time\", \"parameters\": {}}\n"),
        ("qwen2.5", "a < b, <tool_call> is a tag, and <tool_"),
        ("qwen2.5", "<tool_call>\n{broken}\n</tool_call>"),
        ("qwen3", "Say <think> or </think>. "),
    ];
    for (family, generated) in cases {
        assert_eq!(read(family, &ask_with_tools(), generated), Reply::new("", generated, &[]));
    }
    for conversation in [ask("Hi"), Conversation { tool_choice: ToolChoice::None, ..ask_with_tools() }] {
        assert_eq!(read("qwen2.5", &conversation, TAGGED), Reply::new("", TAGGED, &[]));
    }
}

#[test]
fn a_call_that_is_cut_shows_nothing_until_its_arguments_begin_and_a_part_of_them_after() {
    for (family, generated) in
        [("qwen2.5", TAGGED), ("plain", TAGGED), ("llama3", BARE), ("mistral-listed", LISTED), ("mistral-named", NAMED)]
    {
        let processor = load(family);
        let prompt = processor.chat(&ask_with_tools(), SCOPE).unwrap();
        let (tokens, start) = (spell(&processor, generated), generated.find(WEATHER.1).unwrap());
        for cut in 0..tokens.len() {
            let text = processor.decode(&tokens[..cut]).text;
            let reply = Reply::cut_short(&prompt, &tokens[..cut]);
            match text.get(start..).filter(|arguments| !arguments.is_empty()) {
                None => assert_eq!(reply, Reply::default(), "{text}"),
                Some(arguments) => assert_eq!(reply.calls[0].1, arguments[..arguments.len().min(WEATHER.1.len())]),
            }
        }
    }
}

#[test]
fn a_cut_takes_nothing_but_the_call() {
    for (family, generated, content) in [
        ("qwen2.5", "I will look.\n<tool_call>\n{\"arguments\": {\"a\": 1", "I will look."),
        ("qwen2.5", "a <b ", "a <b "),
        ("llama3", r#"{"type": "function", "name": "time", "para"#, ""),
        ("llama3", r#"{"name": "Ada", "age": 3"#, r#"{"name": "Ada", "age": 3"#),
    ] {
        let processor = load(family);
        let prompt = processor.chat(&ask_with_tools(), SCOPE).unwrap();
        assert_eq!(Reply::cut_short(&prompt, &spell(&processor, generated)), Reply::new("", content, &[]));
    }
    let processor = load("qwen2.5");
    let stops = Stops::new(vec!["weather".into()]).unwrap();
    let mut reader = processor.chat(&ask_with_tools(), SCOPE).unwrap().answer.reader(&stops);
    assert_eq!(Reply::read(&mut reader, &spell(&processor, TAGGED), false), Reply::default());
}

#[test]
fn half_a_surrogate_pair_does_not_spoil_a_call() {
    let generated = r#"<tool_call>{"arguments": {"city": "\ud83d"}, "name": "weather"}"#;
    let expected = Reply::new("", "", &[("weather", "{\"city\": \"\u{fffd}\"}")]);
    assert_eq!(read("qwen2.5", &ask_with_tools(), generated), expected);
}

#[test]
fn a_single_call_ends_the_answer() {
    let conversation = Conversation { single_tool_call: true, ..ask_with_tools() };
    for (family, generated) in [("qwen2.5", TAGGED), ("mistral-listed", LISTED), ("mistral-named", NAMED)] {
        assert_eq!(read(family, &conversation, generated), Reply::new("", "", &[WEATHER]), "{family}");
    }
}

#[test]
fn reasoning_that_is_cut_or_turned_off_is_not_mistaken() {
    assert_eq!(read("qwen3", &ask("Hi"), "<think>\nHm, </thi"), Reply::new("Hm, </thi", "", &[]));
    let mut off = ask("Hi");
    off.template_kwargs.insert("enable_thinking".into(), false.into());
    assert_eq!(read("qwen3", &off, "<think>Hello"), Reply::new("", "<think>Hello", &[]));
}

/// This is what keeps a reply in the cache for the next turn.
#[test]
fn a_reply_that_is_sent_back_renders_to_what_was_generated() {
    let thought = format!("<think>\nHm.\n</think>\n\nI will look.\n{TAGGED}");
    let cases = [
        ("qwen3", &*thought),
        ("qwen2.5", TAGGED),
        ("llama3", BARE),
        ("mistral-named", NAMED),
        ("mistral-listed", " No."),
    ];
    for (family, generated) in cases {
        let (processor, mut conversation) = (load(family), ask_with_tools());
        let text =
            |conversation: &Conversation| processor.decode(&processor.chat(conversation, SCOPE).unwrap().tokens).text;
        conversation.template_kwargs.insert("date_string".into(), "1 May 2031".into());
        let before = text(&conversation);
        let Reply { reasoning, content, calls } = read(family, &conversation, generated);
        let call = |(name, arguments)| ToolCall { id: "call_1".into(), name, arguments };
        let tool_calls = calls.into_iter().map(call).collect();
        conversation.messages.push(Message {
            reasoning: Some(reasoning),
            tool_calls,
            ..Message::text(Role::Assistant, content)
        });
        let after = text(&conversation);
        assert!(after.starts_with(&(before + generated)), "{family}: {after}");
    }
}

#[test]
fn tools_that_cannot_be_offered_are_named() {
    let processor = load("qwen2.5");
    let choosing = |tool_choice| refusal(&processor, &Conversation { tool_choice, ..ask("Hi") });
    assert!(choosing(ToolChoice::Required).contains("needs `tools`"));
    assert!(choosing(ToolChoice::Named("other".into())).contains("names `other`"));
    let mut quoted = ask_with_tools();
    quoted.tools[1].name = "a\"b".into();
    assert!(refusal(&processor, &quoted).contains("`tools[1]`"));
}
