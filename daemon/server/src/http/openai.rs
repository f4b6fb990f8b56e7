//! OpenAI's generating routes: `/v1/chat/completions` and `/v1/completions`.

use kvlodge_api::openai::completions::{self, Echo, Input};
use kvlodge_api::openai::{self, chat};
use kvlodge_text::{Outline, Prompt};

use super::{Call, Fields, Reply, Result};

pub fn chat(call: &Call, fields: &Fields) -> Result<Reply> {
    let options = chat::options(fields, call.default_sampling())?;
    let format = chat::format(fields, &call.name, &options, call.spelling())?;
    let prompt = call.render(&openai::conversation(fields)?)?;
    let run = call.submit(vec![prompt], &options)?;
    Ok(Reply::Generated { run, format, stream: options.stream })
}

pub fn completions(call: &Call, fields: &Fields) -> Result<Reply> {
    let completions::Request { inputs, options, echo } = completions::request(fields, call.default_sampling())?;
    let answer = call.raw_answer(&openai::response_format(fields)?)?;
    let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
    let spelling = call.spelling();
    let mut prompts = Vec::new();
    let mut echoes = Vec::new();
    for input in inputs {
        let (tokens, text) = match input {
            Input::Text(text) => (call.encode(&text, add_special_tokens)?, Some(text)),
            Input::Tokens(tokens) => (tokens, None),
        };
        // The engine refuses a longer one.
        if echo && tokens.len() <= call.largest_request.tokens {
            echoes.push(Echo::new(&tokens, text, &*spelling));
        }
        prompts.push(Prompt { tokens, media: Vec::new(), answer: answer.clone(), outline: Outline::default() });
    }
    let echoed_bytes = completions::echoed_bytes(&echoes, &options);
    let format = completions::format(fields, &call.name, &options, spelling, echoes)?;
    let mut run = call.submit(prompts, &options)?;
    run.held_bytes += echoed_bytes;
    Ok(Reply::Generated { run, format, stream: options.stream })
}
