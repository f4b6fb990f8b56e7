//! Reads a trace in Mooncake's format: JSON objects, one after another or in arrays.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use kvlodge_api::{problem_of, whole_bits};
use kvlodge_simulator::{Answer, Ending, TracedPrompt};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Number, Value};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_REQUEST_BYTES: u64 = 16 << 20;
/// A replay takes about 150 bytes for each.
const MAX_BLOCK_IDS: usize = 50_000_000;

#[derive(Deserialize)]
struct Request {
    /// In milliseconds. Without it, requests come a second apart.
    timestamp: Option<Figure>,
    input_length: Figure,
    hash_ids: Vec<Figure>,
    /// These two are hints, which exports leave empty in many ways. One that says nothing is no error.
    output_length: Option<Value>,
    finish_reason: Option<Value>,
}

/// A number, which databases export in quotes.
#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
struct Figure(Number);

impl TryFrom<Box<RawValue>> for Figure {
    type Error = String;

    fn try_from(json: Box<RawValue>) -> Result<Self, String> {
        let text = json.get();
        if text.starts_with('{') {
            return Err(r#"this is a table by columns: save it by rows, as pandas does with orient="records""#.into());
        }
        text.trim_matches('"').parse().map(Self).map_err(|_| format!("{text:.40} is not a number"))
    }
}

pub fn read(path: &Path, block_tokens: u64) -> Result<Vec<TracedPrompt>> {
    let mut file = BufReader::new(File::open(path)?);
    let bytes: Box<dyn Read> =
        if file.fill_buf()?.starts_with(&GZIP_MAGIC) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes));
    let mut requests = Requests { text, line: 1, in_array: false };
    let (mut trace, mut block_ids, mut has_times) = (Vec::new(), 0, None);
    while requests.find_next().with_context(|| format!("line {}", requests.line))? {
        let line = requests.line;
        let mut add = || {
            let request = requests.parse()?;
            match (*has_times.get_or_insert(request.timestamp.is_some()), request.timestamp.as_ref()) {
                (true, None) => bail!("it has no timestamp, unlike the requests before it"),
                (false, Some(_)) => bail!("it has a timestamp, unlike the requests before it"),
                _ => {}
            }
            block_ids += request.hash_ids.len().max(1);
            ensure!(block_ids <= MAX_BLOCK_IDS, "the trace has more than the limit of {MAX_BLOCK_IDS} block ids");
            trace.push(prompt(request, trace.len(), block_tokens)?);
            Ok(())
        };
        add().with_context(|| format!("request {}, line {line}", trace.len() + 1))?;
    }
    ensure!(!trace.is_empty(), "it has no requests");
    trace.sort_by_key(|prompt| prompt.arrival);
    Ok(trace)
}

/// Holds one request at a time, however long an array is.
struct Requests<R> {
    text: R,
    line: u64,
    in_array: bool,
}

impl<R: BufRead> Requests<R> {
    /// Moves to the brace that opens the next request, and says whether there is one.
    fn find_next(&mut self) -> Result<bool> {
        while let Some(&byte) = self.text.fill_buf()?.first() {
            match (byte, self.in_array) {
                (b'{', _) => return Ok(true),
                (b'[', false) | (b']', true) => self.in_array = !self.in_array,
                (b',', true) => {}
                // Files that were joined keep their byte-order marks.
                _ if byte.is_ascii_whitespace() || "\u{feff}".as_bytes().contains(&byte) => {}
                _ => bail!("each request must be a JSON object"),
            }
            self.read_exact(&mut [0])?;
        }
        ensure!(!self.in_array, "the array is not closed");
        Ok(false)
    }

    fn parse(&mut self) -> Result<Request> {
        let mut text = self.take(MAX_REQUEST_BYTES);
        let request = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_reader(&mut text));
        request.map_err(|error| match (error.path().to_string(), problem_of(error.inner())) {
            _ if text.limit() == 0 => anyhow!("it is longer than the limit of {} MiB", MAX_REQUEST_BYTES >> 20),
            (field, problem) if field == "." || field == "?" => anyhow!(problem),
            (field, problem) => anyhow!("{field}: {problem}"),
        })
    }
}

impl<R: Read> Read for Requests<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.text.read(buffer)?;
        self.line += buffer[..len].iter().filter(|&&byte| byte == b'\n').count() as u64;
        Ok(len)
    }
}

fn prompt(request: Request, index: usize, block_tokens: u64) -> Result<TracedPrompt> {
    let Request { timestamp, input_length: Figure(input_length), hash_ids, output_length, finish_reason } = request;
    let tokens = whole_bits(&input_length).filter(|_| input_length.as_f64() >= Some(0.0));
    let (tokens, ids) = (tokens.with_context(|| format!("input_length {input_length} is no count"))?, hash_ids.len());
    ensure!(
        ids as u64 == tokens.div_ceil(block_tokens),
        "input_length {tokens} does not go with {ids} hash_ids in blocks of {block_tokens} tokens; see --block-size"
    );
    let id = |Figure(id): &Figure| {
        whole_bits(id).with_context(|| format!("hash_ids has {id}, which is no exact integer of 64 bits"))
    };
    let seconds = timestamp.and_then(|time| time.0.as_f64()).map_or(index as f64, |milliseconds| milliseconds / 1000.0);
    let arrival = Duration::try_from_secs_f64(seconds).ok().context("the timestamp is negative or too large")?;
    let block_ids = hash_ids.iter().map(id).collect::<Result<_>>()?;
    let answer = Answer {
        ending: finish_reason.as_ref().and_then(Value::as_str).and_then(ending),
        tokens: output_length.as_ref().and_then(count).unwrap_or(0),
    };
    Ok(TracedPrompt { arrival, tokens, block_ids, answer })
}

/// By OpenAI's names or Anthropic's. Any other, such as `abort`, is a request that was broken off.
fn ending(finish_reason: &str) -> Option<Ending> {
    match finish_reason.trim().to_ascii_lowercase().as_str() {
        "stop" | "end_turn" | "stop_sequence" => Some(Ending::Stop),
        "tool_calls" | "function_call" | "tool_use" => Some(Ending::ToolCalls),
        "length" | "max_tokens" => Some(Ending::Length),
        _ => None,
    }
}

fn count(value: &Value) -> Option<usize> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    Some(number as usize)
}
