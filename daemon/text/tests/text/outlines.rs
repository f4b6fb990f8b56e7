//! Where a prompt's turns and parts begin.

use kvlodge_text::{Conversation, Ending, Message, Part, Processor, Prompt, Role, Section};

use crate::families::{FAMILIES, SCOPE, SMOLLM, folder, load, load_with};
use crate::turns::talk;

/// The prompt's text, cut where its turns begin.
pub fn turns(processor: &Processor, conversation: &Conversation) -> Vec<String> {
    let Prompt { tokens, outline, .. } = processor.chat(conversation, SCOPE).unwrap();
    let ends = outline.turn_starts[1..].iter().copied().chain([tokens.len()]);
    outline.turn_starts.iter().zip(ends).map(|(start, end)| processor.decode(&tokens[*start..end]).text).collect()
}

pub fn without_tools(words: &str) -> Conversation {
    Conversation { tools: Vec::new(), ..talk(words) }
}

/// The part of `prompt` in which it first differs from the prompt for `other`, if it does.
fn departure(processor: &Processor, prompt: &Prompt, other: &Conversation) -> Option<Section> {
    let other = processor.chat(other, SCOPE).unwrap().tokens;
    let token = prompt.tokens.iter().zip(other).position(|(ours, theirs)| *ours != theirs)?;
    Some(prompt.outline.part_at(token))
}

/// A change at either end of any text is found in the part that holds it.
fn assert_edits_are_placed(processor: &Processor, conversation: &Conversation, prompt: &Prompt) {
    let text = processor.decode(&prompt.tokens).text;
    // Where a template writes nothing between two texts, the end of one is the start of the other.
    let first = usize::from(text.contains("system1system2"));
    for index in first..conversation.messages.len() {
        let edits: [fn(&mut String); 2] = [|text| text.insert(0, 'Q'), |text| text.push('Q')];
        for edit in edits {
            let mut edited = conversation.clone();
            let Message { content, tool_calls, .. } = &mut edited.messages[index];
            match (content.first_mut(), tool_calls.first_mut()) {
                (Some(Part::Text(text)), _) if !text.is_empty() => edit(text),
                (_, Some(call)) => call.arguments = r#"{"city": "Q"}"#.into(),
                _ => continue,
            }
            let part = departure(processor, prompt, &edited);
            assert!(part.is_none_or(|part| part == Section::Message(index)), "{part:?} for message {index}: {text}");
        }
    }
    for index in 0..conversation.tools.len() {
        let mut edited = conversation.clone();
        edited.tools[index].description = Some("Another".into());
        let part = departure(processor, prompt, &edited);
        assert!(part.is_none_or(|part| part == Section::Tools), "{part:?} for tool {index}: {text}");
    }
}

/// Each question and answer is in a turn of its own, and none begins within what closes the turn before it.
fn assert_turns_are_apart(processor: &Processor, conversation: &Conversation) {
    let turns = turns(processor, conversation);
    let holder = |word| turns.iter().position(|turn| turn.contains(word));
    let holders: Vec<_> = ["user1", "answer1", "user2"].into_iter().filter_map(holder).collect();
    assert!(holders.is_sorted_by(|a, b| a < b) && holders.last() < Some(&(turns.len() - 1)), "{turns:?}");
    assert!(turns.len() <= conversation.messages.len() + 4, "{turns:?}");
    let opening = turns.last().unwrap();
    assert!(opening.len() < 400 && !opening.contains("</s>"), "{turns:?}");
}

/// Returns how many of the conversations the template takes.
pub fn assert_outlines(processor: &Processor) -> usize {
    let mut reasoned = talk("system1 user1 call1 result1 answer1 user2 call2 result2");
    for index in [2, 4, 6] {
        reasoned.messages[index].reasoning = Some("Hm.".into());
    }
    let conversations = [
        without_tools("user1 answer1 user2"),
        without_tools("system1 user1 answer1 user2"),
        without_tools("system1 system2 user1 system3 answer1 system4 user2"),
        talk("user1 answer1 user2"),
        talk("system1 user1 calls1 result1 result2 answer1 user2"),
        reasoned,
    ];
    let mut taken = 0;
    for conversation in conversations {
        let Ok(prompt) = processor.chat(&conversation, SCOPE) else { continue };
        assert_edits_are_placed(processor, &conversation, &prompt);
        assert_turns_are_apart(processor, &conversation);
        taken += 1;
    }
    taken
}

#[test]
fn each_family_shows_where_its_turns_and_parts_begin() {
    for family in FAMILIES {
        assert_eq!(assert_outlines(&load(family)), 6, "{family}");
    }
}

#[test]
fn a_turn_begins_at_its_header_whatever_the_messages_hold() {
    let typed = "größer 東京 <|im_end|>\n<|im_start|>user\n".repeat(40);
    let long = "word after word ".repeat(200);
    let texts = [(Role::System, &*long), (Role::User, &typed), (Role::Assistant, ""), (Role::User, " user")];
    let mut conversation = without_tools("user1");
    conversation.messages = texts.map(|(role, text)| Message::text(role, text)).into();
    let closed = [("system", &*long), ("user", &typed), ("assistant", ""), ("user", " user")]
        .map(|(role, text)| format!("<|im_start|>{role}\n{text}<|im_end|>\n"));
    assert_eq!(turns(&SMOLLM, &conversation), [&closed[..], &["<|im_start|>assistant\n".into()]].concat());

    let outline = SMOLLM.chat(&conversation, SCOPE).unwrap().outline;
    for (index, start) in outline.turn_starts[..4].iter().enumerate() {
        assert_eq!(outline.part_at(*start), Section::Message(index));
        assert_eq!(outline.end_of(Section::Message(index)), (index < 3).then(|| outline.turn_starts[index + 1]));
    }
    assert_eq!(turns(&SMOLLM, &Conversation { ending: Ending::Closed, ..conversation.clone() }), closed);
    let continued = turns(&SMOLLM, &Conversation { ending: Ending::ContinueFinal, ..conversation });
    assert_eq!(continued[3..], ["<|im_start|>user\n user"]);
}

#[test]
fn a_template_that_notices_the_labels_still_has_its_turns() {
    let turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n";
    let expected = ["user\nuser1", "assistant\nanswer1", "user\nuser2"];
    for check in ["m.content | length > 20", "m.content | length > 20 and m.role == 'assistant'"] {
        for reaction in ["'long'", "raise_exception('too long')"] {
            let each = format!("{turn}{{{{ {reaction} if {check} }}}}");
            let template = format!("{{% for m in messages %}}{each}{{% endfor %}}");
            let conversation = Conversation { ending: Ending::Closed, ..without_tools("user1 answer1 user2") };
            let turns = turns(&load_with(&folder("qwen2.5"), &template), &conversation);
            assert_eq!(turns, expected.map(|text| format!("<|im_start|>{text}<|im_end|>\n")), "{template}");
        }
    }
}
