//! The shapes of traffic. Each run makes up a new prefix, so its first request is cold and the later ones are warm.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use clap::value_parser;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::Value;

use crate::client::{Client, Reply, message};
use crate::prose::Prose;
use crate::report::{Cache, Row};

const QUESTION_TOKENS: u32 = 12;
const REPLY_TOKENS: u32 = 12;
/// More than a chat template adds to a turn.
const TEMPLATE_TOKENS: u32 = 48;
const TURNS: u32 = 3;
/// Requests that each concurrent client sends.
const ROUNDS: u32 = 2;

#[derive(Clone, clap::Args, Serialize)]
pub struct Sizes {
    /// The lengths of the shared system prompt, in tokens
    #[arg(long, value_delimiter = ',', default_value = "128,256,512,1024,2048", value_parser = value_parser!(u32).range(16..=1 << 20), value_name = "N,...")]
    lengths: Vec<u32>,
    /// The length of the other workloads' prefix, in tokens
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(16..=1 << 20), value_name = "N")]
    prefix: u32,
    /// How often each workload starts again with a new prefix
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000), value_name = "N")]
    runs: u32,
    /// Clients in the concurrent workload
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=1024), value_name = "N")]
    concurrency: u32,
    /// The length of an answer in the concurrent workload, in tokens
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=1 << 16), value_name = "N")]
    output_tokens: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    SystemPrompt,
    Document,
    Conversation,
    ChangingFirstLine,
    Concurrent,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::SystemPrompt => "shared system prompt",
            Self::Document => "repeated document",
            Self::Conversation => "continued conversation",
            Self::ChangingFirstLine => "changing first line",
            Self::Concurrent => "concurrent clients",
        }
    }

    fn requests_per_run(self) -> u32 {
        if self == Self::Conversation { TURNS } else { 2 }
    }
}

impl Serialize for Kind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    #[serde(rename = "workload")]
    pub kind: Kind,
    pub prefix_tokens: u32,
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({} tokens)", self.kind.name(), self.prefix_tokens)
    }
}

impl Workload {
    pub fn plan(sizes: &Sizes) -> impl Iterator<Item = Self> {
        let lengths = std::collections::BTreeSet::from_iter(sizes.lengths.iter().copied());
        let others = [Kind::Document, Kind::Conversation, Kind::ChangingFirstLine, Kind::Concurrent];
        let all = lengths
            .into_iter()
            .map(|length| (Kind::SystemPrompt, length))
            .chain(others.map(|kind| (kind, sizes.prefix)));
        all.map(|(kind, prefix_tokens)| Self { kind, prefix_tokens })
    }

    pub fn requests(self, sizes: &Sizes) -> u64 {
        u64::from(match self.kind {
            Kind::Concurrent => 2 * ROUNDS * sizes.concurrency + 1,
            kind => kind.requests_per_run() * sizes.runs,
        })
    }

    pub fn largest_request(self, sizes: &Sizes) -> u32 {
        let turn = QUESTION_TOKENS + TEMPLATE_TOKENS;
        self.prefix_tokens
            + match self.kind {
                Kind::Conversation => TURNS * (turn + REPLY_TOKENS),
                Kind::Concurrent => turn + sizes.output_tokens,
                _ => turn + REPLY_TOKENS,
            }
    }
}

pub struct Runner<'a> {
    pub client: &'a Client,
    pub prose: &'a Prose,
    pub sizes: &'a Sizes,
    pub progress: &'a ProgressBar,
}

impl Runner<'_> {
    /// Gives the cold result and the warm one.
    pub async fn run(&self, workload: Workload) -> Result<[Row; 2]> {
        if workload.kind == Kind::Concurrent {
            return self.run_concurrently(workload).await;
        }
        let mut cold = Vec::new();
        let mut warm = Vec::new();
        for _ in 0..self.sizes.runs {
            let mut replies = self.run_once(workload).await?.into_iter();
            cold.extend(replies.next());
            warm.extend(replies);
        }
        Ok([(Cache::Cold, cold), (Cache::Warm, warm)]
            .map(|(cache, replies)| Row::new(workload, cache, &replies, replies.iter().map(|reply| reply.total).sum())))
    }

    async fn run_once(&self, Workload { kind, prefix_tokens }: Workload) -> Result<Vec<Reply>> {
        let prefix = self.prose.fresh(prefix_tokens);
        let mut replies = Vec::new();
        let mut history = vec![message("system", &prefix)];
        for _ in 0..kind.requests_per_run() {
            let question = self.prose.fresh(QUESTION_TOKENS);
            let opening = |system: String| [message("system", system), message("user", &question)];
            replies.push(match kind {
                Kind::SystemPrompt | Kind::Concurrent => self.ask(&opening(prefix.clone()), 1).await?,
                Kind::Document => {
                    let asked = message("user", format!("{prefix}\n\n{question}"));
                    self.ask(&[message("system", "Answer from the document."), asked], 1).await?
                }
                Kind::ChangingFirstLine => {
                    self.ask(&opening(format!("Request {}\n{prefix}", rand::random::<u32>())), 1).await?
                }
                Kind::Conversation => {
                    history.push(message("user", &question));
                    let reply = self.ask(&history, REPLY_TOKENS).await?;
                    history.push(message("assistant", &reply.text));
                    reply
                }
            });
        }
        Ok(replies)
    }

    /// Cold, each request has a system prompt of its own. Warm, all have one that an untimed request sent before.
    async fn run_concurrently(&self, workload: Workload) -> Result<[Row; 2]> {
        let Sizes { concurrency, output_tokens, .. } = *self.sizes;
        let prefix = || self.prose.fresh(workload.prefix_tokens);
        let request = |prefix| [message("system", prefix), message("user", self.prose.fresh(QUESTION_TOKENS))];
        let together = async |cache, requests: Vec<[Value; 2]>| {
            let start = Instant::now();
            let asked = stream::iter(requests).map(|messages| async move { self.ask(&messages, output_tokens).await });
            let replies: Vec<_> = asked.buffer_unordered(concurrency as usize).try_collect().await?;
            anyhow::Ok(Row::new(workload, cache, &replies, start.elapsed()))
        };
        let count = 0..ROUNDS * concurrency;
        let cold = together(Cache::Cold, count.clone().map(|_| request(prefix())).collect()).await?;
        let shared = prefix();
        self.ask(&request(shared.clone()), 1).await?;
        Ok([cold, together(Cache::Warm, count.map(|_| request(shared.clone())).collect()).await?])
    }

    async fn ask(&self, messages: &[Value], max_tokens: u32) -> Result<Reply> {
        let reply = self.client.chat(messages, max_tokens).await?;
        self.progress.inc(1);
        Ok(reply)
    }
}
