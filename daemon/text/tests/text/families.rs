//! Small models of each family's kind, from `../fixtures`, and ways to talk to them.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use kvlodge_backend::Token;
use kvlodge_text::{Conversation, Event, Message, Processor, Prompt, Reader, ResponseFormat, Role, Scope, Stops, Tool};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const FAMILIES: [&str; 12] = [
    "llama3",
    "qwen2.5",
    "qwen3",
    "mistral-listed",
    "mistral-named",
    "plain",
    "granite3",
    "function-tags",
    "glm",
    "gemma4",
    "harmony",
    "python-calls",
];
pub const SCOPE: Scope = Scope { owner: &[], context: 8192 };

pub static SMOLLM: LazyLock<Processor> =
    LazyLock::new(|| Processor::load(&kvlodge_tests::model("HuggingFaceTB/SmolLM2-135M-Instruct"), &[], None).unwrap());

pub fn fixture_text(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)).unwrap()
}

pub fn fixture(name: &str) -> Value {
    serde_json::from_str(&fixture_text(&format!("{name}.json"))).unwrap()
}

/// The family's tokenizer, with no template.
pub fn folder(family: &str) -> TempDir {
    let (folder, fixture) = (TempDir::new().unwrap(), fixture(family));
    let files = [
        ("tokenizer.json", &fixture["tokenizer"]),
        ("tokenizer_config.json", &fixture["config"]),
        ("config.json", &json!({})),
    ];
    for (name, content) in files {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

pub fn load(family: &str) -> Processor {
    load_with(&folder(family), &fixture_text(&format!("{family}.jinja")))
}

pub fn load_with(folder: &TempDir, template: &str) -> Processor {
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    Processor::load(folder.path(), &[], None).unwrap()
}

pub fn library_tokenizer(family: &str) -> tokenizers::Tokenizer {
    fixture(family)["tokenizer"].to_string().parse().unwrap()
}

pub fn ask(question: &str) -> Conversation {
    Conversation { messages: vec![Message::text(Role::User, question)], ..Conversation::default() }
}

pub fn ask_with_tools() -> Conversation {
    let city = json!({"properties": {"city": {"type": "string", "maxLength": 6}}, "required": ["city"]});
    let tool = |name: &str, parameters| Tool { name: name.into(), description: None, parameters, strict: false };
    Conversation { tools: vec![tool("weather", Some(city)), tool("time", None)], ..ask("Is it warm?") }
}

#[track_caller]
pub fn rendered(processor: &Processor, conversation: &Conversation) -> String {
    processor.decode(&processor.chat(conversation, SCOPE).unwrap().tokens).text
}

pub fn refusal(processor: &Processor, conversation: &Conversation) -> String {
    processor.chat(conversation, SCOPE).err().expect("it was accepted").to_string()
}

/// Every token with its bytes.
pub fn vocabulary(processor: &Processor) -> Vec<(Token, &[u8])> {
    (0..).map(|token| (token, processor.token_bytes(token))).take_while(|(_, bytes)| !bytes.is_empty()).collect()
}

/// Tokens with exactly these bytes, the longest first, as a model might generate them.
pub fn spell(processor: &Processor, text: &str) -> Vec<Token> {
    let (vocabulary, mut rest, mut tokens) = (vocabulary(processor), text.as_bytes(), Vec::new());
    while let Some((token, bytes)) =
        vocabulary.iter().filter(|(_, bytes)| rest.starts_with(bytes)).max_by_key(|(_, bytes)| bytes.len())
    {
        tokens.push(*token);
        rest = &rest[bytes.len()..];
    }
    assert!(rest.is_empty());
    tokens
}

pub fn read(family: &str, conversation: &Conversation, generated: &str) -> Reply {
    let processor = load(family);
    Reply::to(&processor.chat(conversation, SCOPE).unwrap(), &spell(&processor, generated))
}

/// The sum of a stream.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
}

impl Reply {
    pub fn new(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Self {
        let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
        Self { reasoning: reasoning.into(), content: content.into(), calls }
    }

    pub fn read(reader: &mut Reader, tokens: &[Token], is_out_of_tokens: bool) -> Self {
        let mut events: Vec<_> = tokens.iter().flat_map(|&token| reader.push(token)).collect();
        events.extend(reader.finish(is_out_of_tokens));
        let mut reply = Self::default();
        for event in events {
            match event {
                Event::Content(text) => reply.content += &text,
                Event::Reasoning(text) => reply.reasoning += &text,
                Event::ToolCall { index, name } => {
                    assert_eq!(index, reply.calls.len());
                    reply.calls.push((name, String::new()));
                }
                Event::Arguments { index, text } => {
                    assert_eq!(index + 1, reply.calls.len());
                    reply.calls[index].1 += &text;
                }
            }
        }
        reply
    }

    pub fn to(prompt: &Prompt, tokens: &[Token]) -> Self {
        Self::read(&mut prompt.answer.reader(&Stops::default()), tokens, false)
    }

    pub fn to_raw_prompt(processor: &Processor, tokens: &[Token]) -> Self {
        Self::read(&mut processor.completion(&ResponseFormat::Text).unwrap().reader(&Stops::default()), tokens, false)
    }

    /// An answer that `max_tokens` ended.
    pub fn cut_short(prompt: &Prompt, tokens: &[Token]) -> Self {
        Self::read(&mut prompt.answer.reader(&Stops::default()), tokens, true)
    }
}
