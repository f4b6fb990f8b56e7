//! `kvlodge simulate`: what a pool or a fleet would have reused of a trace.

mod trace;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use kvlodge_simulator::{Fleet, Order, Routing, replay};
use serde_json::json;

const EXAMPLES: &str = r#"A trace has a JSON object for each request, line by line or in an array, and may be compressed with gzip:
  {"timestamp": 0, "input_length": 1100, "hash_ids": [1, 2, 3], "output_length": 80, "finish_reason": "tool_calls"}
An equal id means an equal prompt up to the end of that block. Timestamps are in milliseconds.
The last two fields may be left out. With them, eviction knows what it knows in the daemon.

Examples:
  kvlodge simulate trace.jsonl.gz --blocks 6000
  kvlodge simulate trace.jsonl.gz --blocks 2500 --replicas 8 --json
  kvlodge simulate trace.jsonl.gz --blocks 2000 --snapshot-blocks 4"#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    trace: PathBuf,
    /// The pool of one replica
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..i64::from(u32::MAX)))]
    blocks: u32,
    /// The tokens that one of the trace's ids stands for
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = value_parser!(u64).range(1..))]
    block_size: u64,
    /// For a model with a recurrent state: the size of one snapshot of it
    #[arg(long, value_name = "BLOCKS", default_value_t = 0)]
    snapshot_blocks: u32,
    #[arg(long, value_enum, default_value_t)]
    eviction: Eviction,
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=512))]
    replicas: u16,
    /// Leave each request on the replica that it reaches at random, as `routing.forwarding: Disabled` does
    #[arg(long)]
    no_forwarding: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Eviction {
    /// The daemon's own, which learns from the traffic
    #[default]
    Default,
    /// The least recently used block goes
    Lru,
    /// The block that is needed last goes: a bound that no daemon can reach
    Optimal,
}

pub fn run(args: &Args) -> Result<()> {
    let replicas = usize::from(args.replicas);
    ensure!(args.eviction != Eviction::Optimal || replicas == 1, "--eviction optimal is defined for one replica only");
    let is_one_real_pool = replicas == 1 && args.eviction != Eviction::Optimal;
    ensure!(
        args.snapshot_blocks == 0 || is_one_real_pool,
        "--snapshot-blocks is for one replica, and not for --eviction optimal"
    );
    let trace = trace::read(&args.trace, args.block_size).with_context(|| args.trace.display().to_string())?;
    let order = match args.eviction {
        Eviction::Default => Order::Learned,
        Eviction::Lru => Order::Lru,
        Eviction::Optimal => Order::Optimal,
    };
    let routing = if args.no_forwarding { Routing::Random } else { Routing::Forwarding };
    let (blocks, snapshot_blocks) = (args.blocks as usize, args.snapshot_blocks as usize);
    let totals =
        replay(&trace, Fleet { replicas, blocks, block_tokens: args.block_size, snapshot_blocks, order, routing });

    let busiest = (totals.most_requests * replicas) as f64 / trace.len() as f64;
    let mut out = std::io::stdout();
    if args.json {
        let figures = json!({
            "requests": trace.len(),
            "prompt_tokens": totals.prompt_tokens,
            "cached_tokens": totals.cached_tokens,
            "oversized_requests": totals.refused,
            "forwarded_requests": totals.forwarded,
            "busiest_replica_share": busiest,
            "copied_tokens": totals.copied_tokens,
            "announced_blocks": totals.names_told,
        });
        return Ok(writeln!(out, "{figures}")?);
    }
    let percent = 100.0 * totals.cached_tokens as f64 / totals.prompt_tokens.max(1) as f64;
    writeln!(
        out,
        "{} requests reused {} of {} prompt tokens: {percent:.1}%",
        trace.len(),
        totals.cached_tokens,
        totals.prompt_tokens
    )?;
    if totals.refused > 0 {
        writeln!(out, "{} requests are larger than the pool, and count as reusing nothing", totals.refused)?;
    }
    if replicas > 1 {
        writeln!(
            out,
            "{} were forwarded, and the busiest replica ran {busiest:.2} times its even share",
            totals.forwarded
        )?;
        writeln!(
            out,
            "replicas copied {} tokens, and sent {} names of blocks",
            totals.copied_tokens, totals.names_told
        )?;
    }
    Ok(())
}
