//! How to generate: the fields that every generating route shares.

use std::collections::BTreeMap;

use kvlodge_backend::Token;
use kvlodge_engine::{Minimum, Sampling};
use kvlodge_text::{Prompt, Stops};
use serde_json::{Number, Value, json};

use crate::fields::{TextOrList, whole_bits};
use crate::{ApiError, Fields, Result, Steering};

const MAX_BIASED_TOKENS: usize = 16_384;
const MAX_STOP_TOKENS: usize = 256;
/// Admits one answer of 128K tokens with the most `top_logprobs`.
const MAX_SCORES: usize = 3_000_000;

pub struct Options {
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub stops: Stops,
    pub stop_tokens: Vec<Token>,
    pub ignore_eos: bool,
    pub min_tokens: usize,
    pub stream: bool,
    pub steering: Steering,
    /// The routes differ in the fields from here on, and set them.
    pub max_tokens: Option<usize>,
    pub choices: usize,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
}

impl Options {
    pub fn read(fields: &Fields, defaults: &Sampling, stop_field: &str) -> Result<Self> {
        fields.refuse(&[("structured_outputs", json!({}))])?;
        Self::read_beside_structured_outputs(fields, defaults, stop_field)
    }

    /// For the routes that read that field themselves.
    pub(crate) fn read_beside_structured_outputs(
        fields: &Fields,
        defaults: &Sampling,
        stop_field: &str,
    ) -> Result<Self> {
        fields.refuse(&other_servers_fields())?;
        let stops = match fields.get(stop_field)? {
            Some(TextOrList::Text(stop)) => vec![stop],
            Some(TextOrList::List(stops)) => stops,
            None => Vec::new(),
        };
        let stop_tokens: Vec<Token> = fields.get("stop_token_ids")?.unwrap_or_default();
        if stop_tokens.len() > MAX_STOP_TOKENS {
            return Err(ApiError::invalid("stop_token_ids", format!("it is over the limit of {MAX_STOP_TOKENS} ids")));
        }
        let ignore_eos = fields.flag("ignore_eos")?;
        let runs_to_its_length = ignore_eos && stops.is_empty() && stop_tokens.is_empty();
        let min_tokens = match fields.count("min_tokens", 0..=usize::MAX) {
            // Load generators send it beside `ignore_eos`, where no value can make the answer longer.
            Err(_) if runs_to_its_length || fields.is_neutral("min_tokens", &json!(0))? => 0,
            count => count?.unwrap_or(0),
        };
        Ok(Self {
            sampling: sampling(fields, defaults)?,
            seed: seed(fields)?,
            stops: Stops::new(stops).map_err(|error| ApiError::invalid(stop_field, error))?,
            stop_tokens,
            ignore_eos,
            min_tokens,
            stream: fields.flag("stream")?,
            steering: Steering::read(fields),
            max_tokens: None,
            choices: 1,
            logprobs: None,
            prompt_logprobs: None,
        })
    }

    /// As in vLLM, the model's `end_tokens` are held back with `ignore_eos` too.
    pub fn minimum(&self, end_tokens: &[Token]) -> Minimum {
        let tokens = self.min_tokens.min(self.max_tokens.unwrap_or(usize::MAX));
        Minimum { tokens, end_tokens: [end_tokens, &self.stop_tokens].concat() }
    }

    /// Every choice repeats its prompt's scores, so a small request can ask for gigabytes of them.
    pub fn check_scores(&self, prompts: &[Prompt], largest_request: usize) -> Result<()> {
        let Some(top) = self.logprobs else { return Ok(()) };
        let tokens = prompts.iter().map(|prompt| {
            let room = largest_request.saturating_sub(prompt.tokens.len());
            let echoed = if self.prompt_logprobs.is_some() { prompt.tokens.len() } else { 0 };
            echoed + self.max_tokens.map_or(room, |most| most.min(room))
        });
        let scores = tokens.sum::<usize>() * self.choices * (top + 1);
        if scores > MAX_SCORES {
            let problem = format!("the answer could hold {scores} log-probabilities, over the limit of {MAX_SCORES}");
            return Err(ApiError::invalid("logprobs", problem));
        }
        Ok(())
    }
}

/// Fields of vLLM and llama.cpp that would change the answer, each with the value that does not.
fn other_servers_fields() -> [(&'static str, Value); 20] {
    [
        ("allowed_token_ids", Value::Null),
        ("bad_words", Value::Null),
        ("chat_template", Value::Null),
        ("documents", Value::Null),
        ("grammar", Value::Null),
        ("guided_choice", Value::Null),
        ("guided_grammar", Value::Null),
        ("guided_json", Value::Null),
        ("guided_regex", Value::Null),
        ("include_stop_str_in_output", json!(false)),
        ("json_schema", Value::Null),
        ("logits_processors", Value::Null),
        ("mirostat", json!(0)),
        ("mm_processor_kwargs", json!({})),
        ("prompt_embeds", Value::Null),
        ("prompt_logprobs", Value::Null),
        ("skip_special_tokens", json!(true)),
        ("truncate_prompt_tokens", Value::Null),
        ("typical_p", json!(1)),
        ("use_beam_search", json!(false)),
    ]
}

fn sampling(fields: &Fields, defaults: &Sampling) -> Result<Sampling> {
    // Both 0 and -1 are written for "keep all".
    let top_k = if fields.get("top_k")? == Some(-1.0) { Some(0) } else { fields.count("top_k", 0..=usize::MAX)? };
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=2.0)?.unwrap_or(defaults.temperature),
        top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p),
        top_k: top_k.unwrap_or(defaults.top_k),
        min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        repetition_penalty: fields.number("repetition_penalty", 0.01..=100.0)?.unwrap_or(defaults.repetition_penalty),
        logit_bias: logit_bias(fields)?,
        ..Sampling::default()
    })
}

fn logit_bias(fields: &Fields) -> Result<Vec<(Token, f32)>> {
    let biases: BTreeMap<String, f32> = fields.get("logit_bias")?.unwrap_or_default();
    let invalid = |problem: String| ApiError::invalid("logit_bias", problem);
    if biases.len() > MAX_BIASED_TOKENS {
        return Err(invalid(format!("it is over the limit of {MAX_BIASED_TOKENS} tokens")));
    }
    let checked = biases.into_iter().map(|(token, bias)| match token.parse() {
        Ok(token) if bias.abs() <= 100.0 => Ok((token, bias)),
        Ok(_) => Err(invalid(format!("{bias} is not between -100 and 100"))),
        Err(_) => Err(invalid(format!("`{token:.40}` is not a token id"))),
    });
    checked.collect()
}

/// As in vLLM and llama.cpp, -1 asks for a random one.
fn seed(fields: &Fields) -> Result<Option<u64>> {
    let Some(seed) = fields.get::<Number>("seed")?.filter(|seed| seed.as_f64() != Some(-1.0)) else { return Ok(None) };
    whole_bits(&seed).map(Some).ok_or_else(|| ApiError::invalid("seed", "it is not a whole number of 64 bits"))
}
