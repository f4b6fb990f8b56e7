//! The chat templates that models are published with. `.ci/templates` downloads them, and runs these tests.

use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use kvlodge_text::{Conversation, Message, Processor, Role, Section, ToolCall};
use regex::Regex;
use serde_json::{Value, json};

use crate::families::{Reply, SCOPE, ask, fixture, folder, load_with, refusal, rendered, spell};
use crate::outlines::{assert_outlines, turns, without_tools};
use crate::syntaxes::{assert_forced_calls_fit_their_schema, assert_speaks_its_template_s_syntax};
use crate::templates::conversation;
use crate::turns::{assert_in_order, assert_serves_agents, talk};

const NEMO: &str = "llama.cpp/mistralai-Mistral-Nemo-Instruct-2407";

fn downloads() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/templates")
}

fn downloaded(name: &str) -> String {
    let path = downloads().join(name);
    fs::read_to_string(&path).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()))
}

/// `name` is such as `trl/qwen3`. The tokenizer has a control token for whatever looks like one in the template, and
/// its end token is `</s>`.
pub fn published(name: &str) -> Processor {
    let template = downloaded(&format!("{name}.jinja"));
    let control = Regex::new(r#"<[|｜][\w▁/]+[|｜]>|<\|\w+>|<\w+\|>|<\|"\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]"#).unwrap();
    let controls: BTreeSet<_> = control.find_iter(&template).map(|found| found.as_str()).collect();
    let mut tokenizer: tokenizers::Tokenizer = fixture("qwen3")["tokenizer"].to_string().parse().unwrap();
    tokenizer.with_normalizer(None::<tokenizers::NormalizerWrapper>).unwrap();
    let special = controls.into_iter().chain(["<s>", "</s>"]).map(|text| tokenizers::AddedToken::from(text, true));
    tokenizer.add_special_tokens(special).unwrap();

    let folder = folder("qwen3");
    tokenizer.save(folder.path().join("tokenizer.json"), false).unwrap();
    let config = json!({"bos_token": "<s>", "eos_token": "</s>"});
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    load_with(&folder, &template)
}

/// Checks all before it fails. What transformers renders comes from `render.py`.
fn for_each_template(is_wanted: fn(&str, &Value) -> bool, check: impl Fn(&str, &Value, &Value)) -> usize {
    let expected: Value = downloaded("expected.json").parse().unwrap();
    let templates = expected["templates"].as_object().unwrap().iter();
    let templates: Vec<_> = templates.filter(|(name, texts)| is_wanted(name, texts)).collect();
    let fails = |name, texts| catch_unwind(AssertUnwindSafe(|| check(name, texts, &expected["cases"]))).is_err();
    let failed: Vec<_> = templates.iter().filter(|(name, texts)| fails(name, texts)).map(|(name, _)| name).collect();
    assert!(failed.is_empty(), "{failed:?}");
    println!("{} templates", templates.len());
    templates.len()
}

/// TRL's own variants for training rewrite the turn that was generated.
fn has_calls(name: &str, texts: &Value) -> bool {
    texts["called"].is_string() && !name.contains("training")
}

#[test]
#[ignore = "needs .ci/templates"]
fn each_renders_as_in_transformers_and_refuses_what_it_refuses() {
    // The day may have changed since transformers ran.
    let date = Regex::new(r"\d{4}-\d{2}-\d{2}").unwrap();
    let check = |name: &str, texts: &Value, cases: &Value| {
        let processor = published(name);
        for (case, text) in texts.as_object().unwrap() {
            let conversation = conversation(&cases[case]);
            match text.as_str() {
                Some(text) => {
                    let own = rendered(&processor, &conversation);
                    assert_eq!(date.replace_all(&own, ""), date.replace_all(text, ""), "{name}, {case}");
                }
                None => assert!(refusal(&processor, &conversation).contains("template refused"), "{name}, {case}"),
            }
        }
    };
    assert!(for_each_template(|_, _| true, check) > 100);
}

#[test]
#[ignore = "needs .ci/templates"]
fn each_speaks_its_own_call_syntax() {
    let check = |name: &str, _: &Value, _: &Value| {
        let processor = published(name);
        assert_speaks_its_template_s_syntax(&processor);
        assert_forced_calls_fit_their_schema(&processor);
        assert_serves_agents(name, &processor);
    };
    assert!(for_each_template(has_calls, check) > 50);
    for name in
        [NEMO, "llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512", "llama.cpp/ibm-granite-granite-3.3-2B-Instruct"]
    {
        assert_speaks_its_template_s_syntax(&published(name));
    }
}

#[test]
#[ignore = "needs .ci/templates"]
fn a_string_in_which_nothing_is_escaped_ends_only_where_its_call_goes_on() {
    let processor = published("trl/lfm2_2_5");
    let generated = r"<|tool_call_start|>[weather(city='[f('a', 'b')]\n'', days=2), time(zone='')]<|tool_call_end|>";
    let reply = Reply::to(&processor.chat(&talk("user1"), SCOPE).unwrap(), &spell(&processor, generated));
    let calls = [("weather", r#"{"city": "[f('a', 'b')]\\n'", "days": 2}"#), ("time", r#"{"zone": ""}"#)];
    assert_eq!(reply, Reply::new("", "", &calls));
}

#[test]
#[ignore = "needs .ci/templates"]
fn a_template_that_takes_no_system_message_says_so() {
    let conversation = Conversation { tools: Vec::new(), ..talk("system1 user1") };
    for name in ["trl/gemma", "trl/mistral_v3"] {
        let message = refusal(&published(name), &conversation);
        assert!(message.contains("takes no system message"), "{message}");
    }
}

#[test]
#[ignore = "needs .ci/templates"]
fn each_serves_what_agents_send() {
    for name in [
        "trl/cohere2",
        "trl/llama3",
        "trl/llama3_1",
        "trl/llama3_2",
        "trl/mistral",
        "trl/mistral_v2",
        "trl/mistral_medium_3_5",
        "trl/qwen2",
        "trl/qwen2_5",
        "trl/qwen3",
        "trl/qwen3_instruct_2507",
        "trl/qwen3_thinking_2507",
        "trl/qwen3_5_think",
        "trl/smollm2",
        "trl/smolvlm",
        "llama.cpp/Mistral-Small-3.2-24B-Instruct-2506",
        "llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512",
        NEMO,
    ] {
        assert_serves_agents(name, &published(name));
    }
}

#[test]
#[ignore = "needs .ci/templates"]
fn nemo_keeps_the_system_prompt_where_it_was_while_it_uses_tools() {
    let processor = published(NEMO);
    let asked = rendered(&processor, &talk("system1 user1"));
    assert!(asked.ends_with("[INST]system1\n\nuser1[/INST]"), "{asked}");
    for more in ["call1 result1", "call1 result1 user2", "answer1"] {
        let text = rendered(&processor, &talk(&format!("system1 user1 {more}")));
        assert!(text.starts_with(&asked), "{text}");
        assert_in_order(&text, more);
    }
}

#[test]
#[ignore = "needs .ci/templates"]
fn llama_takes_back_the_two_calls_that_it_returned() {
    let call = |city: &str| format!(r#"{{"name": "weather", "parameters": {{"city": "{city}"}}}}"#);
    for name in ["trl/llama3_1", "trl/llama3_2"] {
        let (processor, mut conversation) = (published(name), talk("user1"));
        let generated = spell(&processor, &format!("{}; {}", call("Bern"), call("Oslo")));
        let reply = Reply::to(&processor.chat(&conversation, SCOPE).unwrap(), &generated);
        let asked = rendered(&processor, &conversation);

        let calls = reply.calls.into_iter().zip(["id1", "id2"]);
        let tool_calls = calls.map(|((name, arguments), id)| ToolCall { id: id.into(), name, arguments }).collect();
        conversation.messages.push(Message { tool_calls, ..Message::text(Role::Assistant, reply.content) });
        conversation.messages.extend(talk("result1 result2").messages);
        let text = rendered(&processor, &conversation);
        assert!(text.starts_with(&(asked + &call("Bern"))), "{text}");
        assert_in_order(&text, "Bern result1 Oslo result2");
    }
}

#[test]
#[ignore = "needs .ci/templates"]
fn qwen3_does_not_think_where_that_is_turned_off() {
    let template_kwargs = [("enable_thinking".to_owned(), false.into())].into_iter().collect();
    let text = rendered(&published("trl/qwen3"), &Conversation { template_kwargs, ..ask("Hi") });
    assert!(text.ends_with("assistant\n<think>\n\n</think>\n\n"), "{text}");
}

#[test]
#[ignore = "needs .ci/templates"]
fn each_ends_an_answer_at_its_own_token() {
    for (name, end) in [
        ("trl/llama3", "<|eot_id|>"),
        ("trl/llama3_1", "<|eot_id|>"),
        ("trl/qwen2_5_base", "<|im_end|>"),
        ("trl/qwen3", "<|im_end|>"),
        ("trl/gemma", "<end_of_turn>"),
        ("trl/phi3", "<|end|>"),
        ("trl/glm4moe", "<|user|><|observation|>"),
        ("trl/gptoss", "<|return|><|call|>"),
        ("trl/gemma4", "<turn|><|tool_response>"),
        (NEMO, ""),
    ] {
        let processor = published(name);
        assert_eq!(processor.decode(processor.end_tokens()).text, format!("</s>{end}"), "{name}");
    }
}

#[test]
#[ignore = "needs .ci/templates"]
fn llama_3_2_reads_the_clock_and_3_1_does_not() {
    assert!(published("trl/llama3_2").reads_clock());
    assert!(!published("trl/llama3_1").reads_clock());
}

#[test]
#[ignore = "needs .ci/templates"]
fn each_shows_where_its_turns_and_parts_begin() {
    let files = ["trl", "llama.cpp"].into_iter().flat_map(|folder| {
        let names = fs::read_dir(downloads().join(folder)).unwrap().map(|file| file.unwrap().file_name());
        names.map(move |name| format!("{folder}/{}", name.to_str().unwrap().trim_end_matches(".jinja")))
    });
    // Models for speech hold no conversation.
    let names = files.filter(|name| !["training", "-tts", "-ASR"].iter().any(|word| name.contains(word)));
    let mut checked = 0;
    let mut failed = Vec::new();
    for name in names {
        match catch_unwind(|| assert_outlines(&published(&name))) {
            Ok(taken) => checked += usize::from(taken > 0),
            Err(_) => failed.push(name),
        }
    }
    assert!(failed.is_empty() && checked > 150, "{checked} pass, and these fail: {failed:?}");
}

#[test]
#[ignore = "needs .ci/templates"]
fn qwen3_5_has_a_turn_for_each_header_and_the_system_text_after_its_tools() {
    let processor = published("trl/qwen3_5_think");
    let mut conversation = talk("system1 user1 calls1 result1 result2 answer1 user2");
    conversation.messages[5].reasoning = Some("Dropped.".into());
    let turns = turns(&processor, &conversation);
    assert!(turns[0].starts_with("<|im_start|>system\n# Tools") && turns[0].ends_with("system1<|im_end|>\n"));
    assert!(turns[2].starts_with("<|im_start|>assistant\n<tool_call>") && turns[2].contains("call2"));
    let results = "<tool_response>\nresult1\n</tool_response>\n<tool_response>\nresult2\n</tool_response>";
    let closed = [(1, "user", "user1"), (3, "user", results), (4, "assistant", "answer1"), (5, "user", "user2")];
    for (index, role, text) in closed {
        assert_eq!(turns[index], format!("<|im_start|>{role}\n{text}<|im_end|>\n"));
    }
    assert_eq!(turns[6..], ["<|im_start|>assistant\n<think>\n"]);

    let prompt = processor.chat(&conversation, SCOPE).unwrap();
    let system = &prompt.tokens[prompt.outline.end_of(Section::Tools).unwrap()..prompt.outline.turn_starts[1]];
    assert_eq!(processor.decode(system).text, "system1<|im_end|>\n");
}

#[test]
#[ignore = "needs .ci/templates"]
fn a_turn_begins_after_the_one_before_has_closed() {
    for (name, answer, question, opening) in [
        (
            "trl/gemma3",
            "<start_of_turn>model\nanswer1<end_of_turn>\n",
            "<start_of_turn>user\n",
            "<start_of_turn>model\n",
        ),
        ("trl/glm4moe", "<|assistant|>\n<think></think>\nanswer1", "<|user|>", "<|assistant|>"),
        (
            "trl/gptoss",
            "<|start|>assistant<|channel|>final<|message|>answer1<|end|>",
            "<|start|>user",
            "<|start|>assistant",
        ),
        ("trl/phi3", "<|assistant|>\nanswer1<|end|>\n", "<|user|>", "<|assistant|>\n"),
        (
            "llama.cpp/Apertus-8B-Instruct",
            "<|assistant_start|>answer1<|assistant_end|>",
            "<|user_start|>",
            "<|assistant_start|>",
        ),
        ("trl/deepseekv3", "<｜Assistant｜>answer1<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜><think>\n"),
        (NEMO, "answer1</s>", "[INST]", ""),
    ] {
        let turns = turns(&published(name), &without_tools("user1 answer1 user2"));
        let [.., second, third, last] = &turns[..] else { panic!("{name}: {turns:?}") };
        assert!(second == answer && third.starts_with(question) && last == opening, "{name}: {turns:?}");
    }
}
