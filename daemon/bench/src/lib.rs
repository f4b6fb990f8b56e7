//! `kvlodge bench`: measures the prefix cache of any OpenAI-compatible server, cold and warm apart.

mod admin;
mod client;
mod page;
mod prose;
mod report;
mod table;
mod workloads;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::admin::Admin;
use crate::client::Client;
use crate::prose::Prose;
use crate::report::{Memory, Report};
use crate::workloads::{Runner, Sizes, Workload};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kvlodge bench http://127.0.0.1:8000 --admin http://127.0.0.1:8001 --html bench.html
  KVLODGE_API_KEY=... kvlodge bench https://llm.example.com/v1 --lengths 1024,8192 --runs 20")]
pub struct Args {
    /// The server's address, with or without /v1
    url: String,
    /// The key to send as a bearer token
    #[arg(long, env = "KVLODGE_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// A kvlodge replica's admin address, to report retained memory and evictions
    #[arg(long, value_name = "URL")]
    admin: Option<String>,
    #[command(flatten)]
    sizes: Sizes,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the results as one self-contained page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Prints the results, and writes the files that were asked for.
pub async fn run(args: Args) -> Result<()> {
    for path in [&args.json, &args.html].into_iter().flatten() {
        let folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
        ensure!(folder, "cannot write {}: its folder does not exist", path.display());
    }
    let report = measure(&args).await?;
    println!("{}", table::text(&report));
    let files = [(&args.json, serde_json::to_string_pretty(&report)? + "\n"), (&args.html, page::html(&report)?)];
    for (path, content) in files {
        if let Some(path) = path {
            std::fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

async fn measure(args: &Args) -> Result<Report> {
    let client = Client::connect(&args.url, args.api_key.as_deref(), args.model.as_deref()).await?;
    let admin = args.admin.as_deref().map(Admin::new).transpose()?;
    let mut before = if let Some(admin) = &admin { Some(admin.read().await?) } else { None };
    let prose = Prose::calibrate(&client).await?;
    let mut report = Report::new(&client, &args.sizes);

    let (plan, too_long): (Vec<_>, Vec<_>) = Workload::plan(&args.sizes)
        .partition(|workload| client.context.is_none_or(|context| workload.largest_request(&args.sizes) <= context));
    ensure!(!plan.is_empty(), "no workload fits the server's context: choose shorter --lengths and --prefix");
    report.notes.extend(too_long.iter().map(|workload| format!("Skipped {workload}: it does not fit the context.")));

    let progress = ProgressBar::new(plan.iter().map(|workload| workload.requests(&args.sizes)).sum())
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} requests, {elapsed}")?)
        .with_finish(ProgressFinish::AndClear);
    let runner = Runner { client: &client, prose: &prose, sizes: &args.sizes, progress: &progress };
    for (workload, number) in plan.iter().zip(1..) {
        progress.suspend(|| eprintln!("[{number}/{}] {workload}", plan.len()));
        report.results.extend(runner.run(*workload).await.with_context(|| workload.to_string())?);
        if let (Some(admin), Some(before)) = (&admin, &mut before) {
            let after = admin.read().await?;
            report.memory.push(Memory::new(*workload, before, &after));
            *before = after;
        }
    }
    report.add_warnings();
    Ok(report)
}
