//! `/v1/completions`.

use std::borrow::Cow;

use kvlodge_backend::Token;
use kvlodge_engine::Score;
use kvlodge_text::{Decoded, Event, Prompt};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::conversation::response_format;
use super::{Choices, Envelope, MAX_TOP_LOGPROBS, UNLIKELY, finish_reason, token_text};
use crate::http::call::Spelling;
use crate::http::options::Options;
use crate::http::run::Output;
use crate::http::{ApiError, Call, Fields, Reply, Result};

/// Prompts times `n`.
const MAX_ANSWERS: usize = 256;
/// About what a token and its log-probability take as JSON.
const SCORE_BYTES: usize = 32;

pub fn completions(call: &Call, fields: &Fields) -> Result<Reply> {
    fields.refuse(&[("suffix", Value::Null)])?;
    let echo = fields.flag("echo")?;
    let logprobs =
        if fields.raw("logprobs") == "false" { None } else { fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)? };
    let options = Options {
        max_tokens: fields.count("max_tokens", 0..=usize::MAX)?,
        logprobs,
        prompt_logprobs: logprobs.filter(|_| echo),
        ..super::options(call, fields)?
    };
    let inputs = inputs(fields)?;
    if inputs.len() * options.choices > MAX_ANSWERS {
        return Err(ApiError::invalid("prompt", format!("prompts times `n` is over the limit of {MAX_ANSWERS}")));
    }
    let (answer, spelling) = (call.raw_answer(&response_format(fields)?)?, call.spelling());
    let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
    let (mut prompts, mut echoes) = (Vec::new(), Vec::new());
    for input in inputs {
        let (tokens, text) = match input {
            Input::Text(text) => (call.encode(&text, add_special_tokens)?, Some(text)),
            Input::Tokens(tokens) => (tokens, None),
        };
        // The engine refuses a longer one.
        if echo && tokens.len() <= call.largest_request.tokens {
            echoes.push(Echo::new(&tokens, text, &spelling));
        }
        prompts.push(Prompt { tokens, media: Vec::new(), answer: answer.clone() });
    }
    // A stream writes one choice at a time, and a whole answer repeats each prompt for all of them.
    let copies = if options.stream { 1 } else { options.choices };
    let score_bytes = logprobs.map_or(0, |top| (top + 1) * SCORE_BYTES);
    let echoed: usize = echoes.iter().map(|echo| echo.text.len() + echo.tokens.len() * score_bytes).sum();
    let texts = Texts { spelling, echoes, choices: options.choices, is_scored: logprobs.is_some() };
    let format = Envelope::new(call, fields, texts)?;
    let mut run = call.submit(prompts, &options)?;
    run.held_bytes += copies * echoed;
    Ok(Reply::Generated { run, format, stream: options.stream })
}

enum Input {
    Text(String),
    Tokens(Vec<Token>),
}

fn inputs(fields: &Fields) -> Result<Vec<Input>> {
    let first_item = fields.raw("prompt").strip_prefix('[').map(|items| items.trim_start().chars().next());
    Ok(match first_item {
        None => vec![Input::Text(fields.require("prompt")?)],
        Some(Some('"')) => fields.require::<Vec<_>>("prompt")?.into_iter().map(Input::Text).collect(),
        Some(Some('[')) => fields.require::<Vec<_>>("prompt")?.into_iter().map(Input::Tokens).collect(),
        Some(_) => vec![Input::Tokens(fields.require("prompt")?)],
    })
}

struct Echo {
    text: String,
    characters: usize,
    /// Each token with its offset in `text`.
    tokens: Vec<(Token, usize)>,
}

impl Echo {
    fn new(tokens: &[Token], given: Option<String>, spelling: &Spelling) -> Self {
        let Decoded { text: decoded, offsets } = spelling.decode(tokens);
        // What the tokenizer put before the text, such as a start token, takes no room in it.
        let added = given.as_ref().and_then(|given| decoded.strip_suffix(given)).unwrap_or_default().chars().count();
        let offsets = offsets.into_iter().map(|offset| offset.saturating_sub(added));
        let text = given.unwrap_or(decoded);
        Self { characters: text.chars().count(), text, tokens: tokens.iter().copied().zip(offsets).collect() }
    }
}

struct Texts {
    spelling: Spelling,
    /// One for each prompt, or none.
    echoes: Vec<Echo>,
    choices: usize,
    is_scored: bool,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    text: String,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Logprobs<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top<'a>>>,
    text_offset: Vec<usize>,
}

/// A map, likeliest first.
struct Top<'a>(Vec<(Cow<'a, str>, f32)>);

impl Serialize for Top<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}

impl<'a> Logprobs<'a> {
    /// A prompt's first token has no score.
    fn push(&mut self, spelling: &'a Spelling, token: Token, score: Option<&Score>, offset: usize) {
        let top = score.map(|score| {
            let mut top: Vec<(Cow<str>, f32)> = Vec::new();
            for &(token, logprob) in score.top.iter().chain(&[(token, score.logprob)]) {
                let text = token_text(spelling.bytes(token));
                if top.iter().all(|(known, _)| *known != text) {
                    top.push((text, logprob.max(UNLIKELY)));
                }
            }
            Top(top)
        });
        self.tokens.push(token_text(spelling.bytes(token)));
        self.token_logprobs.push(score.map(|score| score.logprob.max(UNLIKELY)));
        self.top_logprobs.push(top);
        self.text_offset.push(offset);
    }
}

impl Choices for Texts {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;
    const OPENS_ALONE: bool = false;

    fn choice(&self, output: Output, _: bool) -> impl Serialize {
        let (mut text, mut logprobs) = (String::new(), Logprobs::default());
        let echo = self.echoes.get(output.index / self.choices);
        if let Some((echo, scores)) = echo.zip(output.opening) {
            text += &echo.text;
            let scores = [None].into_iter().chain(scores.iter().map(Some));
            for (&(token, offset), score) in echo.tokens.iter().zip(scores) {
                logprobs.push(&self.spelling, token, score, offset);
            }
        }
        for event in &output.events {
            if let Event::Content(more) = event {
                text += more;
            }
        }
        let start = echo.map_or(0, |echo| echo.characters);
        for scored in &output.scores {
            logprobs.push(&self.spelling, scored.token, Some(&scored.score), start + scored.offset);
        }
        let finish_reason = finish_reason(output.ending.as_ref());
        Choice { index: output.index, text, logprobs: self.is_scored.then_some(logprobs), finish_reason }
    }
}
