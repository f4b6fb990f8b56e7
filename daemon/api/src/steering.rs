//! What a request asks of the cache: to keep its prompt, to keep it with others, or only to compute it.
//!
//! These are hints, which clients write for many servers. One that cannot be read is ignored, and never refused.

use std::time::Duration;

use kvlodge_cache::{Hints, Retention};
use kvlodge_text::{Outline, Section};
use serde_json::Value;

use crate::Fields;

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

impl Steering {
    pub fn read(fields: &Fields) -> Self {
        let key = hint(fields, "prompt_cache_key");
        let key = key.as_str().filter(|key| !key.is_empty());
        let retention = duration(&hint(fields, "prompt_cache_retention"));
        let options = hint(fields, "prompt_cache_options");
        let ttl = duration(&options["ttl"]);
        let control = ttl_of(&hint(fields, CONTROL), CONTROL_TTL);
        let implicit = ttl.filter(|_| options["mode"] != "explicit");
        Self {
            prewarms: options["prewarm"] == true,
            key: key.map(|key| key[..key.floor_char_boundary(MAX_KEY_BYTES)].to_owned()),
            whole: retention.max(implicit).max(control),
            breakpoints: breakpoints(fields, ttl.unwrap_or(BREAKPOINT_TTL)),
        }
    }

    pub fn hints(&self, outline: &Outline) -> Hints {
        let parts = self.breakpoints.iter().map(|&(section, duration)| (outline.end_of(section), duration));
        let ends = parts.chain(self.whole.map(|duration| (None, duration)));
        let retentions = ends.map(|(end, duration)| Retention { tokens: end.unwrap_or(usize::MAX), duration });
        Hints { retentions: retentions.collect(), key: self.key.clone() }
    }
}

fn hint(fields: &Fields, name: &str) -> Value {
    fields.get(name).ok().flatten().unwrap_or_default()
}

fn breakpoints(fields: &Fields, default_ttl: Duration) -> Vec<(Section, Duration)> {
    let mut found: Vec<(Section, Duration)> = Vec::new();
    for list in ["tools", "system", "messages", "input"] {
        // Most requests have none, and are spared a second parsing.
        if ![CONTROL, BREAKPOINT].iter().any(|name| fields.raw(list).contains(name)) {
            continue;
        }
        let Value::Array(items) = hint(fields, list) else { continue };
        for (index, item) in items.iter().enumerate() {
            let Some(duration) = longest_in(item, default_ttl) else { continue };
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
    found.split_off(found.len().saturating_sub(MAX_BREAKPOINTS))
}

/// Of the breakpoints on an item and on the blocks in it.
fn longest_in(item: &Value, default_ttl: Duration) -> Option<Duration> {
    let own = ttl_of(&item[CONTROL], CONTROL_TTL).max(ttl_of(&item[BREAKPOINT], default_ttl));
    let blocks = ["content", "output"].into_iter().filter_map(|list| item[list].as_array()).flatten();
    blocks.map(|block| longest_in(block, default_ttl)).fold(own, Option::max)
}

fn ttl_of(breakpoint: &Value, default: Duration) -> Option<Duration> {
    breakpoint.is_object().then(|| duration(&breakpoint["ttl"]).unwrap_or(default))
}

fn duration(sent: &Value) -> Option<Duration> {
    let parsed = humantime::parse_duration(sent.as_str()?).ok()?;
    Some(parsed.min(LONGEST))
}
