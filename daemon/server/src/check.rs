//! `kvlodge check`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use kvlodge_crds::{ManifestFiles, Resolved};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kvlodge check -f model.yaml -f policy.yaml\n  kvlodge check -f manifests/")]
pub struct Args {
    /// Files or folders with one InferenceModel, its CachePolicy and their Secrets
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let Resolved { settings, invalid, degraded } = ManifestFiles::new(args.files).load(None)?;
    if let Some(problem) = invalid {
        return Err(problem.into());
    }
    for problem in degraded {
        eprintln!("warning: {problem}");
    }
    Ok(writeln!(std::io::stdout(), "{:#}", settings.redacted())?)
}
