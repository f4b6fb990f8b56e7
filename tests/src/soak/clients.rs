//! The soak's clients. Each answer must be the quiet daemon's, and each failure must have an upheaval as its cause.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use reqwest::Method;
use serde_json::{Value, json};

use super::cases::{Case, scored_tokens};
use super::fleet::Situation;
use super::policy::{GATEWAY_KEY, TENANTS};
use crate::response::events;
use crate::{Client, Manifests, merged};

/// A replica gives up on a peer that a busy machine has kept silent for a little longer than this.
const SILENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Right,
    /// After tokens that were right.
    HungUp,
    AdapterLoading,
    /// It went straight to a replica that was being replaced.
    Unanswered,
    /// A stream from a replica that was killed, after tokens that were right.
    BrokenOff,
}

pub type Tally = BTreeMap<Outcome, u64>;

struct Request<'a> {
    case: &'a Case,
    client: Client,
    body: Value,
    is_to_mortal: bool,
    /// Its tenant or its `cache_salt` has never been used.
    is_stranger: bool,
    /// After how many events the client of a stream hangs up.
    patience: Option<usize>,
}

/// All that came back.
#[derive(Debug, Default)]
struct Heard {
    whole: Option<Value>,
    tokens: Vec<Value>,
    usage: Option<Value>,
    error: Option<String>,
    has_begun: bool,
    lost_connection: Option<String>,
}

pub fn ask_until_over(situation: &Mutex<Situation>, cases: &[Case], seed: u64) -> Tally {
    let (mut random, mut tally) = (StdRng::seed_from_u64(seed), Tally::new());
    let now = || situation.lock().unwrap().clone();
    while let before @ Situation { is_over: false, .. } = now() {
        let (request, started) = (Request::random(cases, &before, &mut random), Instant::now());
        let heard = request.send();
        let outcome = request.judge(&heard, [&before, &now()], started.elapsed());
        let outcome = outcome.unwrap_or_else(|fault| panic!("{fault}: {} got {heard:?}", request.body));
        *tally.entry(outcome).or_default() += 1;
        if outcome == Outcome::AdapterLoading {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    tally
}

impl<'a> Request<'a> {
    fn random(cases: &'a [Case], now: &Situation, random: &mut StdRng) -> Self {
        // The first cases are the popular ones.
        let case = cases[..random.random_range(1..=cases.len())].choose(random).unwrap();
        let mortal = now.mortal_address.as_ref().filter(|_| random.random_bool(0.5));
        let (address, unused) = (mortal.unwrap_or(&now.steady_address), random.random::<u64>().to_string());
        let is_guest = case.body["model"] == "smol" && random.random_bool(0.1);
        let client = if is_guest {
            Client::new(address, &[("x-api-key", GATEWAY_KEY), ("x-tenant-id", &unused)])
        } else {
            Client::new(address, &[("x-api-key", &Manifests::key(TENANTS.choose(random).unwrap()))])
        };
        let salt = match random.random_range(0..10) {
            0 => Some(&*unused),
            1 => Some("a user"),
            _ => None,
        };
        let patience = match random.random_range(0..5) {
            0 => Some(random.random_range(0..4)),
            1 => Some(usize::MAX),
            _ => None,
        };
        let more = json!({"cache_salt": salt, "stream": patience.is_some(), "stream_options": {"include_usage": true}});
        let (body, is_stranger) = (merged(case.body.clone(), more), is_guest || salt == Some(&*unused));
        Self { case, client, body, is_to_mortal: mortal.is_some(), is_stranger, patience }
    }

    fn send(&self) -> Heard {
        let mut heard = Heard::default();
        heard.lost_connection = self.listen(&mut heard).err().map(|error| format!("{error:#}"));
        heard
    }

    fn listen(&self, heard: &mut Heard) -> anyhow::Result<()> {
        let response = self.client.request(Method::POST, self.case.route).json(&self.body).send()?;
        heard.has_begun = true;
        match self.patience.filter(|_| response.status() == 200) {
            Some(patience) => {
                events(response).take(patience).try_for_each(|event| event.map(|event| heard.add(&event)))?
            }
            None => {
                let answer: Value = response.json()?;
                heard.add(&answer);
                heard.whole = answer.get("choices").cloned();
            }
        }
        Ok(())
    }

    fn judge(&self, heard: &Heard, [before, after]: [&Situation; 2], took: Duration) -> Result<Outcome, String> {
        let met = |count: fn(&Situation) -> u64| count(before) % 2 == 1 || count(before) != count(after);
        let (met_replacement, met_kill) = (met(|now| now.replacements), met(|now| now.kills));
        let met_load = self.case.is_tuned() && met(|now| now.adapter_loads);

        let current = usize::from(before.is_retuned);
        let expected = if met_load { &self.case.expected[..] } else { &self.case.expected[current..=current] };
        if !expected.iter().any(|choices| heard.agrees_with(choices)) {
            return Err(format!("a wrong answer, in place of {expected:?}"));
        }
        // A request that a dying replica gave back may find the blocks that it left there.
        let cached =
            heard.usage.as_ref().map(|usage| usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap());
        if self.is_stranger && !met_replacement && cached > Some(self.case.shared_tokens) {
            return Err("a stranger reused another's tokens".into());
        }
        let said = |words: &str| heard.error.as_ref().is_some_and(|error| error.contains(words));
        match (&heard.lost_connection, &heard.error) {
            (None, None) if heard.usage.is_some() => Ok(Outcome::Right),
            (None, None) if self.patience.is_some_and(|events| events < usize::MAX) => Ok(Outcome::HungUp),
            (Some(_), _) if self.is_to_mortal && met_replacement && !heard.has_begun => Ok(Outcome::Unanswered),
            (Some(_), _) if self.is_to_mortal && met_kill => Ok(Outcome::BrokenOff),
            _ if said("stopped answering") && (met_kill || took > SILENCE) => Ok(Outcome::BrokenOff),
            _ if met_load && (said("is loading") || said("the adapter was replaced")) => Ok(Outcome::AdapterLoading),
            _ => Err("a failure without a cause".into()),
        }
    }
}

impl Heard {
    fn add(&mut self, part: &Value) {
        self.tokens.extend(scored_tokens(&part["choices"]));
        self.usage = part.get("usage").filter(|usage| usage.is_object()).cloned();
        self.error = part.get("error").map(Value::to_string);
    }

    /// Usage comes last, so what has none may lack its end.
    fn agrees_with(&self, choices: &Value) -> bool {
        let tokens = scored_tokens(choices);
        let is_complete = self.usage.is_none() || self.tokens.len() == tokens.len();
        tokens.starts_with(&self.tokens) && is_complete && self.whole.as_ref().is_none_or(|whole| whole == choices)
    }
}
