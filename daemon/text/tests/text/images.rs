use std::io::Cursor;
use std::sync::LazyLock;

use base64::prelude::*;
use kvlodge_text::{Conversation, Message, Part, Processor};
use kvlodge_vision::{Compute, Vision};

use crate::families::{SCOPE, SMOLLM, ask, fixture, refusal};
use crate::outlines::{turns, without_tools};

static SMOLVLM: LazyLock<Processor> = LazyLock::new(|| {
    let folder = kvlodge_tests::model("HuggingFaceTB/SmolVLM-256M-Instruct");
    let vision = Vision::load(&folder, Compute::default()).unwrap().unwrap();
    Processor::load(&folder, &[], Some(Box::new(vision))).unwrap()
});

fn png(width: u32, height: u32) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image::RgbImage::new(width, height).write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

fn show(text: &str, files: &[Vec<u8>], low_detail: bool) -> Conversation {
    let image =
        |file| Part::Image { url: format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file)), low_detail };
    let content = [Part::Text(text.into())].into_iter().chain(files.iter().map(image)).collect();
    Conversation { messages: vec![Message { content, ..Message::default() }], ..ask("") }
}

#[test]
fn images_take_the_tokens_that_transformers_gives_them() {
    for (detail, tiles) in [("high", 5 + 9), ("low", 2)] {
        let prompt = SMOLVLM.chat(&show("Compare", &[png(90, 20), png(30, 70)], detail == "low"), SCOPE).unwrap();
        assert_eq!(serde_json::json!(prompt.tokens), fixture("smolvlm")["expected"][detail]);
        assert_eq!(prompt.media.len(), tiles);
        for media in prompt.media {
            assert_eq!(SMOLVLM.decode(&prompt.tokens[media.start..][..media.len]).text, "<image>".repeat(64));
        }
    }
}

#[test]
fn a_typed_image_token_stands_for_no_image() {
    let image_token = SMOLVLM.encode("<image>", false, SCOPE).unwrap()[0];
    let prompt = SMOLVLM.chat(&show("<image><image>", &[png(9, 9)], true), SCOPE).unwrap();
    assert_eq!(prompt.tokens.iter().filter(|&&token| token == image_token).count(), 64);
    assert!(SMOLVLM.decode(&prompt.tokens).text.contains("User: <image><image><fake_token_around_image>"));
}

#[test]
fn a_refusal_says_which_image_and_why() {
    let mut cut = png(90, 90);
    cut.truncate(cut.len() - 30);
    assert!(refusal(&SMOLVLM, &show("", &[png(9, 9), cut], true)).starts_with("image 2 cannot be used: it is corrupt"));
    assert!(refusal(&SMOLVLM, &show("", &vec![png(9, 9); 17], true)).contains("over the limit of 16"));
    assert!(refusal(&SMOLLM, &show("", &[png(9, 9)], true)).contains("does not take images"));
}

#[test]
fn turns_are_found_around_images() {
    let mut conversation = without_tools("user1 answer1 user2 answer2 user3");
    conversation.messages[0] = show("Compare", &[png(90, 20), png(30, 70)], false).messages.remove(0);
    conversation.messages[2] = show("", &[png(9, 9)], true).messages.remove(0);
    let turns = turns(&SMOLVLM, &conversation);
    assert_eq!(turns.iter().map(|turn| turn.matches("<image>").count() / 64).collect::<Vec<_>>(), [14, 0, 1, 0, 0, 0]);
    assert!(turns[2].starts_with("User:"), "{turns:?}");
    assert_eq!(turns[3..], ["Assistant: answer2<end_of_utterance>\n", "User: user3<end_of_utterance>\n", "Assistant:"]);
}
