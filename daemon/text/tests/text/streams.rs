use kvlodge_backend::Token;
use kvlodge_text::{Event, Processor, ResponseFormat, Stops};
use rand::prelude::*;

use crate::families::{FAMILIES, Reply, SCOPE, ask_with_tools, load, spell, vocabulary};

/// One of the many ways to write these bytes.
pub fn spell_at_random(vocabulary: &[(Token, &[u8])], mut bytes: &[u8], rng: &mut StdRng) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let Some((token, taken)) = vocabulary.iter().filter(|(_, token)| bytes.starts_with(token)).choose(rng) {
        tokens.push(*token);
        bytes = &bytes[taken.len()..];
    }
    tokens
}

/// The stop string that ends first, and then the longest.
fn cut_at_stop<'a>(text: &'a str, stops: &'a [String]) -> (&'a str, Option<&'a str>) {
    let found = stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start, stop))).min();
    found.map_or((text, None), |(_, start, stop)| (&text[..start], Some(stop)))
}

#[test]
fn a_stream_is_the_whole_text_up_to_its_first_stop_string() {
    let pieces: [&[u8]; 9] =
        [b"the", b" ", b"t", b"he", "東".as_bytes(), "🥶".as_bytes(), b"\xff", b"\xf0\x9f", b"\x80"];
    let stop_pieces = ["the", " ", "t", "h", "e", "東", "🥶", "\u{fffd}"];
    let mut rng = StdRng::seed_from_u64(2);
    let mut stopped = 0;
    for processor in ["llama3", "mistral-listed"].map(load) {
        let (answer, vocabulary) = (processor.completion(&ResponseFormat::Text).unwrap(), vocabulary(&processor));
        for _ in 0..500 {
            let bytes: Vec<u8> = (0..12).flat_map(|_| pieces.choose(&mut rng).unwrap().to_vec()).collect();
            let stops: Vec<String> = (0..rng.random_range(0..6))
                .map(|_| (0..rng.random_range(1..4)).map(|_| *stop_pieces.choose(&mut rng).unwrap()).collect())
                .collect();
            let mut reader = answer.reader(&Stops::new(stops.clone()).unwrap());
            let reply = Reply::read(&mut reader, &spell_at_random(&vocabulary, &bytes, &mut rng), false);
            let whole = String::from_utf8_lossy(&bytes);
            assert_eq!((&*reply.content, reader.stop_string()), cut_at_stop(&whole, &stops), "{whole:?}, {stops:?}");
            stopped += usize::from(reader.stop_string().is_some());
        }
    }
    assert!((200..800).contains(&stopped), "{stopped}");
}

#[test]
fn reasoning_and_calls_do_not_depend_on_how_the_text_is_cut_into_tokens() {
    let text = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<tool",
        "\n",
        " ",
        "the",
        "東",
        "{",
        "}",
        "[",
        "]",
        ",",
        ";",
        "\"",
        "\\",
        "weather",
        r#"{"name": "weather", "arguments": {"city": "}\""#,
        r#"{"name": "time", "parameters": {}}"#,
        r#"{"arguments": {"a": {}}, "name": "time"}"#,
    ];
    let mut rng = StdRng::seed_from_u64(3);
    // These are the families that the pieces above make calls in.
    for &family in &FAMILIES[..6] {
        let processor = load(family);
        let (prompt, vocabulary) = (processor.chat(&ask_with_tools(), SCOPE).unwrap(), vocabulary(&processor));
        let control = |text: &str| vocabulary.iter().find(|(_, bytes)| *bytes == text.as_bytes()).map(|(id, _)| *id);
        let controls: Vec<_> = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"].into_iter().filter_map(control).collect();
        let mut calls = 0;
        for _ in 0..300 {
            let mut spellings = [Vec::new(), Vec::new()];
            for _ in 0..3 {
                let run: String = (0..rng.random_range(0..5)).map(|_| *text.choose(&mut rng).unwrap()).collect();
                let control = controls.choose(&mut rng);
                for tokens in &mut spellings {
                    tokens.extend(spell_at_random(&vocabulary, run.as_bytes(), &mut rng).iter().chain(control));
                }
            }
            let [one, other] = spellings.each_ref().map(|tokens| Reply::to(&prompt, tokens));
            assert_eq!(one, other, "{family}, {:?}", processor.decode(&spellings[0]).text);
            calls += one.calls.len();
        }
        assert!(calls > 0, "{family}");
    }
}

fn released(processor: &Processor, stops: Vec<String>, text: &str) -> String {
    let mut reader = processor.completion(&ResponseFormat::Text).unwrap().reader(&Stops::new(stops).unwrap());
    let events = spell(processor, text).into_iter().flat_map(|token| reader.push(token));
    events.map(|event| if let Event::Content(text) = event { text } else { panic!("{event:?}") }).collect()
}

#[test]
fn only_what_may_begin_a_stop_string_is_held_back() {
    let processor = load("llama3");
    assert_eq!(released(&processor, vec!["END".into(), String::new()], "EN the EN"), "EN the ");
    let many = (0..10_000).map(|number| format!("{}{number}.", "a".repeat(1000))).collect();
    assert_eq!(released(&processor, many, &format!("{}777.b", "a".repeat(1005))), "aaaaa");
}

#[test]
fn a_stop_list_past_its_limits_is_refused() {
    let refusal = |stops| Stops::new(stops).unwrap_err().to_string();
    assert!(refusal(vec!["a".into(); 10_001]).contains("limit of 10000"));
    assert!(refusal(vec!["a".repeat(1025)]).contains("limit of 1024 bytes"));
}
