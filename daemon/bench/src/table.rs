//! The results as tables of text, for the terminal and the page.

use comfy_table::{CellAlignment, presets};
use indicatif::HumanBytes;
use serde::Serialize;

use crate::report::{Memory, Report, Row};

pub const NOT_REPORTED: &str = "not reported";

#[derive(Serialize)]
pub struct Table {
    title: &'static str,
    header: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

/// Leaves out an empty one.
pub fn tables(report: &Report) -> Vec<Table> {
    let results = Table {
        title: "Results",
        header: &[
            "workload",
            "prefix",
            "cache",
            "requests",
            "tokens\nreused",
            "first token\nmedian ms",
            "p95 ms",
            "prompt\ntokens/s",
            "output\ntokens/s",
            "miss\nreason",
        ],
        rows: report.results.iter().map(result).collect(),
    };
    let memory = Table {
        title: "The replica's memory, for all tenants",
        header: &["workload", "prefix", "retained after", "of", "blocks evicted"],
        rows: report.memory.iter().map(memory).collect(),
    };
    [results, memory].into_iter().filter(|table| !table.rows.is_empty()).collect()
}

fn result(row: &Row) -> Vec<String> {
    let commonest = row.miss_reasons.iter().max_by_key(|(_, count)| **count);
    vec![
        row.workload.kind.name().into(),
        row.workload.prefix_tokens.to_string(),
        row.cache.name().into(),
        row.requests.to_string(),
        row.percent_reused().map_or(NOT_REPORTED.into(), |percent| format!("{percent:.1}%")),
        format!("{:.1}", row.first_token_ms.median),
        format!("{:.1}", row.first_token_ms.p95),
        format!("{:.0}", row.prompt_tokens_per_second),
        row.output_tokens_per_second.map(|rate| format!("{rate:.1}")).unwrap_or_default(),
        commonest.map(|(reason, _)| reason.escape_debug().to_string()).unwrap_or_default(),
    ]
}

fn memory(memory: &Memory) -> Vec<String> {
    vec![
        memory.workload.kind.name().into(),
        memory.workload.prefix_tokens.to_string(),
        HumanBytes(memory.retained_bytes).to_string(),
        HumanBytes(memory.capacity_bytes).to_string(),
        memory.evicted_blocks.map_or(NOT_REPORTED.into(), |blocks| blocks.to_string()),
    ]
}

pub fn text(report: &Report) -> String {
    let mut parts = vec![format!("{} at {}", report.model.escape_debug(), report.url)];
    for Table { title, header, rows } in tables(report) {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(header.to_vec()).add_rows(rows);
        for column in table.column_iter_mut().skip(1) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        parts.push(format!("{title}\n{table}"));
    }
    parts.push("cold: the prefix is new to the server. warm: a request just before had the same prefix.".into());
    parts.extend(report.notes.iter().map(|note| format!("note: {note}")));
    parts.join("\n\n")
}
