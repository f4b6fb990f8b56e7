//! `/v1/completions`.

use std::borrow::Cow;
use std::sync::Arc;

use kvlodge_backend::Token;
use kvlodge_engine::{Sampling, Score};
use kvlodge_text::{Decoded, Event};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::{Choices, Envelope, MAX_TOP_LOGPROBS, UNLIKELY, finish_reason, token_text};
use crate::{ApiError, Fields, Format, Options, Output, Result, Spelling};

/// Prompts times `n`.
const MAX_ANSWERS: usize = 256;
/// About what a token and its log-probability take as JSON.
const SCORE_BYTES: usize = 32;

pub struct Request {
    pub inputs: Vec<Input>,
    pub options: Options,
    /// Each answer begins with its prompt.
    pub echo: bool,
}

pub fn request(fields: &Fields, defaults: &Sampling) -> Result<Request> {
    fields.refuse(&[("suffix", Value::Null)])?;
    let echo = fields.flag("echo")?;
    let logprobs =
        if fields.raw("logprobs") == "false" { None } else { fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)? };
    let options = Options {
        max_tokens: fields.count("max_tokens", 0..=usize::MAX)?,
        logprobs,
        prompt_logprobs: logprobs.filter(|_| echo),
        ..super::options(fields, defaults)?
    };
    let inputs = inputs(fields)?;
    if inputs.len() * options.choices > MAX_ANSWERS {
        return Err(ApiError::invalid("prompt", format!("prompts times `n` is over the limit of {MAX_ANSWERS}")));
    }
    Ok(Request { inputs, options, echo })
}

/// `echoes` has one for each prompt, or none.
pub fn format(
    fields: &Fields,
    model: &str,
    options: &Options,
    spelling: Arc<dyn Spelling>,
    echoes: Vec<Echo>,
) -> Result<Box<dyn Format>> {
    let texts = Texts { spelling, echoes, choices: options.choices, is_scored: options.logprobs.is_some() };
    Ok(Box::new(Envelope::new(fields, model, texts)?))
}

/// About how much memory it takes to write the echoed prompts.
pub fn echoed_bytes(echoes: &[Echo], options: &Options) -> usize {
    // A stream writes one choice at a time, and a whole answer repeats each prompt for all of them.
    let copies = if options.stream { 1 } else { options.choices };
    let score_bytes = options.logprobs.map_or(0, |top| (top + 1) * SCORE_BYTES);
    let one_copy: usize = echoes.iter().map(|echo| echo.text.len() + echo.tokens.len() * score_bytes).sum();
    copies * one_copy
}

pub enum Input {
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

pub struct Echo {
    text: String,
    characters: usize,
    /// Each token with its offset in `text`.
    tokens: Vec<(Token, usize)>,
}

impl Echo {
    pub fn new(tokens: &[Token], given: Option<String>, spelling: &dyn Spelling) -> Self {
        let Decoded { text: decoded, offsets } = spelling.decode(tokens);
        // What the tokenizer put before the text, such as a start token, takes no room in it.
        let added = given.as_ref().and_then(|given| decoded.strip_suffix(given)).unwrap_or_default().chars().count();
        let offsets = offsets.into_iter().map(|offset| offset.saturating_sub(added));
        let text = given.unwrap_or(decoded);
        Self { characters: text.chars().count(), text, tokens: tokens.iter().copied().zip(offsets).collect() }
    }
}

struct Texts {
    spelling: Arc<dyn Spelling>,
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
    fn push(&mut self, spelling: &'a dyn Spelling, token: Token, score: Option<&Score>, offset: usize) {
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
        let mut text = String::new();
        let mut logprobs = Logprobs::default();
        let echo = self.echoes.get(output.index / self.choices);
        if let Some((echo, scores)) = echo.zip(output.opening) {
            text += &echo.text;
            let scores = [None].into_iter().chain(scores.iter().map(Some));
            for (&(token, offset), score) in echo.tokens.iter().zip(scores) {
                logprobs.push(&*self.spelling, token, score, offset);
            }
        }
        for event in &output.events {
            if let Event::Content(more) = event {
                text += more;
            }
        }
        let start = echo.map_or(0, |echo| echo.characters);
        for scored in &output.scores {
            logprobs.push(&*self.spelling, scored.token, Some(&scored.score), start + scored.offset);
        }
        let finish_reason = finish_reason(output.ending.as_ref());
        Choice { index: output.index, text, logprobs: self.is_scored.then_some(logprobs), finish_reason }
    }
}
