//! The input's first line is a family's number, a request's number and a stop string. The rest is what a model wrote.

use std::sync::LazyLock;

use kvlodge_text::{Answer, Conversation, Message, ResponseFormat, Role, Stops, Tool};
use serde_json::{Value, json};

use crate::families::{FAMILIES, Family, Reply, SCOPE};

static ANSWERS: LazyLock<[[Answer; 4]; 12]> = LazyLock::new(|| {
    let parameters = Some(json!({"properties": {"city": {"type": "string"}}}));
    let tool = Tool { name: "weather".into(), description: None, parameters, strict: false };
    let plain = Conversation { messages: vec![Message::text(Role::User, "Hi")], ..Conversation::default() };
    let tools = Conversation { tools: vec![tool], ..plain.clone() };
    let single = Conversation { single_tool_call: true, ..tools.clone() };
    let json = Conversation { response_format: ResponseFormat::JsonObject, ..tools.clone() };
    let requests = [&tools, &single, &json, &plain];
    FAMILIES.each_ref().map(|family| requests.map(|request| family.processor.chat(request, SCOPE).unwrap().answer))
});

pub fn check(input: &[u8]) {
    let mut lines = input.splitn(2, |byte| *byte == b'\n');
    let (Some([family, request, stop @ ..]), Some(generated)) = (lines.next(), lines.next()) else { return };
    let Ok(stops) = Stops::new(vec![String::from_utf8_lossy(stop).into()]) else { return };
    let family = usize::from(*family) % FAMILIES.len();
    let (family, answers) = (&FAMILIES[family], &ANSWERS[family]);
    cuts_do_not_matter(family, &answers[usize::from(*request) % answers.len()], &stops, generated);
    any_argument_comes_back(family, &answers[0], generated);
}

fn cuts_do_not_matter(family: &Family, answer: &Answer, stops: &Stops, generated: &[u8]) {
    let tokens = family.longest_tokens(generated);
    let cut = tokens.iter().flat_map(|token| match family.controls.contains(token) {
        true => vec![*token],
        false => family.byte_tokens(family.processor.token_bytes(*token)),
    });
    let cut: Vec<_> = cut.collect();
    for is_out_of_tokens in [false, true] {
        let read = |tokens| Reply::read(answer.reader(stops), tokens, is_out_of_tokens);
        assert_eq!(read(&tokens), read(&cut));
    }
}

fn any_argument_comes_back(family: &Family, answer: &Answer, argument: &[u8]) {
    let city = String::from_utf8_lossy(argument);
    let Some(written) = (family.write)(&city) else { return };
    let [before, after] = family.call.map(|text| family.longest_tokens(text.as_bytes()));
    let tokens = [before, family.byte_tokens(written.as_bytes()), after].concat();
    let reply = Reply::read(answer.reader(&Stops::default()), &tokens, false);
    let [(name, arguments)] = &reply.calls[..] else { panic!("{reply:?}") };
    assert_eq!([name, &reply.reasoning, &reply.content], ["weather", "", ""]);
    assert_eq!(arguments.parse::<Value>().unwrap(), json!({"city": city}));
}
