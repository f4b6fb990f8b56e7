//! `/tokenize` and `/detokenize`, as vLLM has them.

use kvlodge_api::openai;
use kvlodge_backend::Token;
use serde_json::json;

use super::{ApiError, Call, Fields, Reply, Result};

pub fn tokenize(call: &Call, fields: &Fields) -> Result<Reply> {
    let tokens = match fields.get::<String>("prompt")? {
        Some(text) => call.encode(&text, fields.get("add_special_tokens")?.unwrap_or(true))?,
        None if fields.raw("messages").is_empty() => return Err(ApiError::bad_request("send `prompt` or `messages`")),
        None => call.render(&openai::conversation(fields)?)?.tokens,
    };
    let spelling = call.spelling();
    let spell = |&token: &Token| openai::token_text(spelling.bytes(token));
    let texts = fields.flag("return_token_strs")?.then(|| tokens.iter().map(spell).collect::<Vec<_>>());
    let count = tokens.len();
    let largest = call.largest_request.tokens;
    Ok(Reply::Json(json!({"count": count, "max_model_len": largest, "tokens": tokens, "token_strs": texts})))
}

pub fn detokenize(call: &Call, fields: &Fields) -> Result<Reply> {
    let tokens: Vec<Token> = fields.require("tokens")?;
    let spelling = call.spelling();
    if tokens.len() > call.largest_request.tokens {
        return Err(ApiError::too_long(tokens.len(), 0, call.largest_request));
    }
    match tokens.iter().find(|token| spelling.bytes(**token).is_empty()) {
        Some(token) => Err(ApiError::invalid("tokens", format!("token id {token} is outside the vocabulary"))),
        None => Ok(Reply::Json(json!({"prompt": spelling.decode(&tokens).text}))),
    }
}
