//! The part of the `requests` target that only OpenAI's Responses have: an answer's items come back as input.

use std::sync::{Arc, mpsc};

use kvlodge_api::responses::{self, Identity, Request};
use kvlodge_api::{Fields, Output, Result, Spelling, Usage};
use kvlodge_backend::Token;
use kvlodge_engine::Sampling;
use kvlodge_text::{Decoded, Part, Prompt, Stops};
use serde_json::Value;

use crate::families::{Family, Reply};

impl Spelling for &'static Family {
    fn bytes(&self, token: Token) -> &[u8] {
        self.processor.token_bytes(token)
    }

    fn decode(&self, tokens: &[Token]) -> Decoded {
        self.processor.decode(tokens)
    }
}

/// Nothing is stored here, so references are left out.
pub fn read(fields: &Fields) -> Result<Request> {
    let mut input = responses::input(fields)?;
    input.retain(|item| responses::reference(item).is_none());
    responses::read(fields, &[], &input)
}

pub fn an_answer_reads_back(fields: &Fields, family: &'static Family, prompt: &Prompt, tokens: &[Token]) -> Result<()> {
    let options = responses::options(fields, &Sampling::default())?;
    let (sender, kept) = mpsc::channel();
    let keep = move |response: &Value| sender.send(response["output"].clone()).unwrap();
    let identity = Identity { id: "resp_1".into(), model: String::new(), keep: Some(Box::new(keep)) };
    let mut format = responses::format(fields, &read(fields)?, &options, identity, Arc::new(family))?;

    let mut reader = prompt.answer.reader(&Stops::default());
    let mut steps = Vec::from_iter(tokens.iter().map(|token| reader.push(*token)));
    steps.push(reader.finish(false));
    for events in steps {
        format.events(Output { events, ..Output::default() }, Usage::default());
    }
    format.last_events(Usage::default());

    let items = kept.try_recv().unwrap();
    let items = items.as_array().unwrap();
    let again = responses::read(&Fields::parse(&mut b"{}".to_vec())?, items, &[]).unwrap().conversation;
    let [turn] = &again.messages[..] else { panic!("{again:?}") };
    let reply = Reply::read(prompt.answer.reader(&Stops::default()), tokens, false);
    let texts = turn.content.iter().map(|part| if let Part::Text(text) = part { text.as_str() } else { "an image" });
    assert_eq!(String::from_iter(texts), reply.content);
    assert_eq!(turn.reasoning.as_deref().unwrap_or_default(), reply.reasoning);
    assert!(turn.tool_calls.iter().map(|call| &call.name).eq(reply.calls.iter().map(|(name, _)| name)), "{again:?}");
    Ok(())
}
