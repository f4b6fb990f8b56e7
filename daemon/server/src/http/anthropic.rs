//! Anthropic's routes: `/v1/messages` and `/v1/messages/count_tokens`.

use kvlodge_api::anthropic;
use serde_json::json;

use super::{Call, Fields, Reply, Result};

pub fn messages(call: &Call, fields: &Fields) -> Result<Reply> {
    let options = anthropic::options(fields, call.default_sampling())?;
    let prompt = call.render(&anthropic::conversation(fields)?)?;
    let run = call.submit(vec![prompt], &options)?;
    Ok(Reply::Generated { run, format: anthropic::format(&call.name), stream: options.stream })
}

pub fn count_tokens(call: &Call, fields: &Fields) -> Result<Reply> {
    let prompt = call.render(&anthropic::conversation(fields)?)?;
    Ok(Reply::Json(json!({"input_tokens": prompt.tokens.len()})))
}
