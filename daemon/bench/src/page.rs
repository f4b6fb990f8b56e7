//! One page with plots, and no script or outside file. Places in a plot are shares of its width and height.

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use serde_json::{Value as Json, json};

use crate::report::{Cache, Report, Row};
use crate::table::{NOT_REPORTED, tables};
use crate::workloads::Kind;

pub fn html(report: &Report) -> Result<String> {
    let (sweep, others): (Vec<_>, Vec<_>) =
        report.results.iter().partition(|row| row.workload.kind == Kind::SystemPrompt);
    let slowest = others.iter().map(|row| row.first_token_ms.median).fold(f64::MIN_POSITIVE, f64::max);
    let time = |row: &Row| (row.first_token_ms.median / slowest, milliseconds(row.first_token_ms.median));
    let reuse = |row: &Row| {
        row.percent_reused().map_or((0.0, NOT_REPORTED.into()), |percent| (percent / 100.0, format!("{percent:.0}%")))
    };
    let variables = json!({
        "report": report,
        "tables": tables(report),
        "sweep": lines(&sweep),
        "bar_plots": [bars("First-token time, median", &others, time), bars("Prompt tokens reused", &others, reuse)],
    });
    let page = include_str!("page.html");
    Ok(Environment::new().render_named_str("page.html", page, Value::from(Serde(&variables)))?)
}

/// First-token time by prefix length, both on logarithmic axes. `None` without results.
fn lines(rows: &[&Row]) -> Option<Json> {
    let [shortest, longest] = [rows.first()?, rows.last()?].map(|row| f64::from(row.workload.prefix_tokens));
    let low = rows.iter().map(|row| row.first_token_ms.median).reduce(f64::min)?.log10().floor();
    let high = rows.iter().map(|row| row.first_token_ms.p95).reduce(f64::max)?.log10().floor() + 1.0;
    let height = |ms: f64| (ms.log10() - low) / (high - low);
    let point = |row: &&Row| {
        let tokens = row.workload.prefix_tokens;
        json!({
            "tokens": tokens,
            "x": if shortest < longest { (f64::from(tokens) / shortest).log(longest / shortest) } else { 0.5 },
            "median": height(row.first_token_ms.median),
            "p95": height(row.first_token_ms.p95),
            "label": milliseconds(row.first_token_ms.median),
        })
    };
    let line = |cache| json!({"cache": cache, "points": Json::from_iter(rows.iter().filter(|row| row.cache == cache).map(point))});
    let tick = |ms: f64| json!({"y": height(ms), "label": if ms < 1000.0 { format!("{ms} ms") } else { format!("{} s", ms / 1000.0) }});
    let ticks = (low as i32..=high as i32).map(|power| tick(10f64.powi(power)));
    Some(json!({"ticks": Json::from_iter(ticks), "lines": [line(Cache::Cold), line(Cache::Warm)]}))
}

fn bars(title: &str, rows: &[&Row], measure: impl Fn(&Row) -> (f64, String)) -> Json {
    let bar = |row: &&Row| {
        let (length, label) = measure(row);
        json!({"workload": row.workload.to_string(), "cache": row.cache, "length": length.min(1.0), "label": label})
    };
    json!({"title": title, "bars": Json::from_iter(rows.iter().map(bar))})
}

fn milliseconds(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.1} s", ms / 1000.0),
    }
}
