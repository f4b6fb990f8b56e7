//! What a request asks of the cache: to keep its prompt, to keep it with others, or only to compute it.

use std::time::Duration;

use kvlodge_cache::{Hints, Retention};
use kvlodge_text::{Outline, Section};
use serde::Deserialize;
use serde_json::Value;

use crate::{ApiError, Fields, Result};

const MAX_KEY_BYTES: usize = 4096;
const LONGEST: Duration = Duration::from_secs(24 * 3600);
/// As many as either API takes.
const MAX_BREAKPOINTS: usize = 4;
/// Anthropic's and OpenAI's names for a breakpoint, and how long one lasts with no `ttl`.
const CONTROL: &str = "cache_control";
const CONTROL_TTL: Duration = Duration::from_secs(5 * 60);
const BREAKPOINT: &str = "prompt_cache_breakpoint";
const BREAKPOINT_TTL: Duration = Duration::from_secs(30 * 60);

pub struct Steering {
    /// Nothing is generated.
    pub prewarms: bool,
    key: Option<String>,
    /// How long to keep the whole prompt and its answer.
    whole: Option<Duration>,
    /// How long to keep the prompt up to the end of a part. Each is kept for longer than those after it.
    breakpoints: Vec<(Section, Duration)>,
}

#[derive(Default, Deserialize)]
struct CacheOptions {
    mode: Option<Mode>,
    prewarm: Option<bool>,
    ttl: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Implicit,
    Explicit,
}

impl Steering {
    pub fn read(fields: &Fields) -> Result<Self> {
        let key = fields.get::<String>("prompt_cache_key")?.filter(|key| !key.is_empty());
        if key.as_ref().is_some_and(|key| key.len() > MAX_KEY_BYTES) {
            return Err(ApiError::invalid(
                "prompt_cache_key",
                format!("it is over the limit of {MAX_KEY_BYTES} bytes"),
            ));
        }
        let retention = match fields.get::<String>("prompt_cache_retention")?.as_deref() {
            None | Some("in_memory" | "in-memory") => None,
            Some(text) => Some(duration(text, "prompt_cache_retention")?),
        };
        let CacheOptions { mode, prewarm, ttl } = fields.get("prompt_cache_options")?.unwrap_or_default();
        let ttl = ttl.map(|text| duration(&text, "prompt_cache_options.ttl")).transpose()?;
        let control = ttl_of(&fields.get(CONTROL)?.unwrap_or_default(), CONTROL, CONTROL_TTL)?;
        let implicit = ttl.filter(|_| mode != Some(Mode::Explicit));
        Ok(Self {
            prewarms: prewarm == Some(true),
            key,
            whole: retention.max(implicit).max(control),
            breakpoints: breakpoints(fields, ttl.unwrap_or(BREAKPOINT_TTL))?,
        })
    }

    pub fn hints(&self, outline: &Outline) -> Hints {
        let parts = self.breakpoints.iter().map(|&(section, duration)| (outline.end_of(section), duration));
        let ends = parts.chain(self.whole.map(|duration| (None, duration)));
        let retentions = ends.map(|(end, duration)| Retention { tokens: end.unwrap_or(usize::MAX), duration });
        Hints { retentions: retentions.collect(), key: self.key.clone() }
    }
}

fn breakpoints(fields: &Fields, default_ttl: Duration) -> Result<Vec<(Section, Duration)>> {
    let mut found: Vec<(Section, Duration)> = Vec::new();
    for list in ["tools", "system", "messages", "input"] {
        // Most requests have none, and are spared a second parsing.
        if ![CONTROL, BREAKPOINT].iter().any(|name| fields.raw(list).contains(name)) {
            continue;
        }
        let Some(Value::Array(items)) = fields.get(list)? else { continue };
        for (index, item) in items.iter().enumerate() {
            let Some(duration) = longest_in(item, &format!("{list}[{index}]"), default_ttl)? else { continue };
            let section = match list {
                "tools" => Section::Tools,
                "system" => Section::System,
                "messages" => Section::Message(index),
                _ => Section::Input(index),
            };
            found.truncate(found.partition_point(|(_, earlier)| *earlier > duration));
            found.push((section, duration));
        }
    }
    Ok(found.split_off(found.len().saturating_sub(MAX_BREAKPOINTS)))
}

/// Of the breakpoints on an item and on the blocks in it.
fn longest_in(item: &Value, field: &str, default_ttl: Duration) -> Result<Option<Duration>> {
    let mut longest = None;
    for (name, default) in [(CONTROL, CONTROL_TTL), (BREAKPOINT, default_ttl)] {
        if let Some(breakpoint) = item.get(name) {
            longest = longest.max(ttl_of(breakpoint, &format!("{field}.{name}"), default)?);
        }
    }
    for list in ["content", "output"] {
        for (index, block) in item[list].as_array().into_iter().flatten().enumerate() {
            longest = longest.max(longest_in(block, &format!("{field}.{list}[{index}]"), default_ttl)?);
        }
    }
    Ok(longest)
}

fn ttl_of(breakpoint: &Value, field: &str, default: Duration) -> Result<Option<Duration>> {
    match (breakpoint, &breakpoint["ttl"]) {
        (Value::Null, _) => Ok(None),
        (Value::Object(_), Value::Null) => Ok(Some(default)),
        (Value::Object(_), ttl) => duration(ttl.as_str().unwrap_or_default(), &format!("{field}.ttl")).map(Some),
        _ => Err(ApiError::invalid(field, "it is not an object")),
    }
}

fn duration(text: &str, field: &str) -> Result<Duration> {
    let parsed = humantime::parse_duration(text).ok().filter(|duration| *duration <= LONGEST);
    parsed.ok_or_else(|| ApiError::invalid(field, "it is not a time of up to `24h`, such as `5m` or `1h`"))
}
