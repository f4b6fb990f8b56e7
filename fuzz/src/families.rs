//! The small tokenizers and the templates that the text crate is tested with.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use kvlodge_backend::Token;
use kvlodge_text::{Event, Processor, Reader, Scope};
use serde_json::{Value, json};

pub const SCOPE: Scope = Scope { owner: &[], context: 8192 };

pub static FAMILIES: LazyLock<[Family; 12]> = LazyLock::new(|| {
    let tagged = [r#"<tool_call>{"name": "weather", "arguments": "#, "}</tool_call>"];
    [
        Family::load("qwen3", tagged),
        Family::load("qwen2.5", tagged),
        Family::load("plain", tagged),
        Family::load("llama3", [r#"{"name": "weather", "parameters": "#, "}"]),
        Family::load("mistral-listed", [r#"[TOOL_CALLS][{"name": "weather", "arguments": "#, "}]"]),
        Family::load("mistral-named", ["[TOOL_CALLS]weather[ARGS]", ""]),
        Family::load("granite3", [r#"<|tool_call|>[{"name": "weather", "arguments": "#, "}]"]),
        Family::load("harmony", ["<|channel|>commentary to=functions.weather <|constrain|>json<|message|>", ""]),
        Family {
            write: |city| (!city.contains("</parameter>")).then(|| city.to_owned()),
            ..Family::load(
                "function-tags",
                ["</think><function=weather><parameter=city>\n", "\n</parameter></function>"],
            )
        },
        Family {
            write: |city| (!city.contains("</arg_value>")).then(|| city.to_owned()),
            ..Family::load("glm", ["<tool_call>weather<arg_key>city</arg_key><arg_value>", "</arg_value></tool_call>"])
        },
        Family {
            write: |city| Some(city.to_owned()),
            ..Family::load("gemma4", [r#"<|tool_call>call:weather{city:<|"|>"#, r#"<|"|>}<tool_call|>"#])
        },
        Family {
            write: |city| Some(city.replace('\\', r"\\").replace('\'', r"\'")),
            ..Family::load("python-calls", ["<|tool_call_start|>[weather(city='", "')]<|tool_call_end|>"])
        },
    ]
});

pub struct Family {
    pub processor: Processor,
    pub vocabulary: usize,
    pub controls: Vec<Token>,
    /// What a model writes before and after the arguments of a call to `weather`.
    pub call: [&'static str; 2],
    /// What it writes between them for a `city`, if its syntax can hold that.
    pub write: fn(&str) -> Option<String>,
    /// By their first byte, the longest first.
    tokens: Vec<Vec<Token>>,
}

impl Family {
    fn load(name: &str, call: [&'static str; 2]) -> Self {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../daemon/text/tests/fixtures");
        let read = |extension| fs::read_to_string(fixtures.join(format!("{name}.{extension}"))).unwrap();
        let (fixture, folder) = (read("json").parse::<Value>().unwrap(), tempfile::tempdir().unwrap());
        for (file, text) in [
            ("tokenizer.json", fixture["tokenizer"].to_string()),
            ("tokenizer_config.json", fixture["config"].to_string()),
            ("config.json", json!({}).to_string()),
            ("chat_template.jinja", read("jinja")),
        ] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        let processor = Processor::load(folder.path(), &[], None).unwrap();
        let added = fixture["tokenizer"]["added_tokens"].as_array().unwrap().iter();
        let controls = added.filter(|token| token["special"] == true).map(|token| token["id"].as_u64().unwrap() as _);
        let vocabulary = (0..).take_while(|token| !processor.token_bytes(*token).is_empty()).count();
        let mut by_length: Vec<Token> = (0..).take(vocabulary).collect();
        by_length.sort_by_key(|token| std::cmp::Reverse(processor.token_bytes(*token).len()));
        let mut tokens = vec![Vec::new(); 256];
        by_length.into_iter().for_each(|token| tokens[usize::from(processor.token_bytes(token)[0])].push(token));
        let write = |city: &str| Some(json!({"city": city}).to_string());
        Self { processor, vocabulary, controls: controls.collect(), call, write, tokens }
    }

    pub fn longest_tokens(&self, mut text: &[u8]) -> Vec<Token> {
        let next = || {
            let candidates = &self.tokens[usize::from(*text.first()?)];
            let token = candidates.iter().find(|token| text.starts_with(self.processor.token_bytes(**token)))?;
            text = &text[self.processor.token_bytes(*token).len()..];
            Some(*token)
        };
        std::iter::from_fn(next).collect()
    }

    pub fn byte_tokens(&self, text: &[u8]) -> Vec<Token> {
        text.iter().map(|byte| *self.tokens[usize::from(*byte)].last().unwrap()).collect()
    }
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
    pub fn read(mut reader: Reader, tokens: &[Token], is_out_of_tokens: bool) -> Self {
        let mut events: Vec<_> = tokens.iter().flat_map(|token| reader.push(*token)).collect();
        events.extend(reader.finish(is_out_of_tokens));
        let mut reply = Self::default();
        for event in events {
            let (sum, text) = match event {
                Event::Content(text) => (&mut reply.content, text),
                Event::Reasoning(text) => (&mut reply.reasoning, text),
                Event::ToolCall { index, name } => {
                    reply.calls.push(Default::default());
                    assert_eq!(index + 1, reply.calls.len());
                    (&mut reply.calls[index].0, name)
                }
                Event::Arguments { index, text } => {
                    assert_eq!(index + 1, reply.calls.len());
                    (&mut reply.calls[index].1, text)
                }
            };
            assert!(!text.is_empty(), "an event is empty");
            *sum += &text;
        }
        assert_eq!(reader.tool_calls(), reply.calls.len());
        reply
    }
}
