//! Reads a trace in Mooncake's format.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use kvlodge_cache::TracedPrompt;
use serde::Deserialize;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_LINE_BYTES: u64 = 16 << 20;
/// A replay takes about 150 bytes for each.
const MAX_BLOCK_IDS: usize = 50_000_000;

#[derive(Deserialize)]
struct Line {
    /// In milliseconds. Without it, requests come a second apart.
    timestamp: Option<f64>,
    input_length: u64,
    hash_ids: Vec<serde_json::Number>,
}

pub fn read(path: &Path, block_tokens: u64) -> Result<Vec<TracedPrompt>> {
    let mut file = BufReader::new(File::open(path)?);
    let bytes: Box<dyn Read> =
        if file.fill_buf()?.starts_with(&GZIP_MAGIC) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes));
    let (mut trace, mut block_ids, mut line) = (Vec::new(), 0, String::new());
    for number in 1u64.. {
        line.clear();
        let mut next = || -> Result<bool> {
            let len = text.by_ref().take(MAX_LINE_BYTES + 1).read_line(&mut line)?;
            ensure!(len as u64 <= MAX_LINE_BYTES, "it is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
            for request in serde_json::Deserializer::from_str(line.trim_start_matches('\u{feff}')).into_iter() {
                let prompt =
                    prompt(request.context("each line must be one whole JSON object")?, trace.len(), block_tokens)?;
                block_ids += prompt.block_ids.len().max(1);
                ensure!(block_ids <= MAX_BLOCK_IDS, "the trace has more than the limit of {MAX_BLOCK_IDS} block ids");
                trace.push(prompt);
            }
            Ok(len > 0)
        };
        if !next().with_context(|| format!("line {number}"))? {
            break;
        }
    }
    ensure!(!trace.is_empty(), "it has no requests");
    trace.sort_by_key(|prompt| prompt.arrival);
    Ok(trace)
}

fn prompt(line: Line, index: usize, block_tokens: u64) -> Result<TracedPrompt> {
    let (tokens, ids) = (line.input_length, line.hash_ids.len() as u64);
    ensure!(
        ids == tokens.div_ceil(block_tokens),
        "input_length {tokens} does not go with {ids} hash_ids in blocks of {block_tokens} tokens; see --block-size"
    );
    let id = |id: &serde_json::Number| id.as_u64().or(id.as_i64().map(i64::cast_unsigned));
    let block_ids = line.hash_ids.iter().map(id).collect::<Option<_>>().context("hash_ids must be 64-bit integers")?;
    let seconds = line.timestamp.map_or(index as f64, |milliseconds| milliseconds / 1000.0);
    Ok(TracedPrompt { arrival: Duration::try_from_secs_f64(seconds).context("timestamp")?, tokens, block_ids })
}
