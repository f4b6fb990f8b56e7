//! `kvlodge selftest`.

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct Args {
    /// The device to check
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
    /// Threads that compute [default: every core, within the container's CPU limit]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(args.device == "cpu", "--device cuda is not supported: this build runs on the CPU only");
    let checks = kvlodge_model::selftest(crate::host::threads(args.threads))?;
    let mut out = std::io::stdout().lock();
    writeln!(out, "kernels     weights  error    allowed  same bits  prefill tok/s  decode tok/s  result")?;
    for check in &checks {
        writeln!(
            out,
            "{:<11} {:<8} {:<8.5} {:<8} {:<10} {:>13.0} {:>13.0}  {}",
            check.kernels,
            check.quantization,
            check.error,
            check.tolerance,
            if check.same_bits { "yes" } else { "no" },
            check.prefill_tokens_per_second,
            check.decode_tokens_per_second,
            if check.passed() { "ok" } else { "FAILED" },
        )?;
    }
    let failed = checks.iter().filter(|check| !check.passed()).count();
    ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
    Ok(())
}
