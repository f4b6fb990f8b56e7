//! `kvlodge selftest`.

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use kvlodge_cuda::Gpu;
use kvlodge_model::{GpuCheck, GpuSpeed};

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
    let out = &mut std::io::stdout().lock();
    let passed = if args.device == "cpu" { cpu(out, crate::host::threads(args.threads))? } else { gpu(out)? };
    let failed = passed.iter().filter(|passed| !**passed).count();
    ensure!(failed == 0, "{failed} of {} checks failed", passed.len());
    Ok(())
}

fn result(passed: bool) -> &'static str {
    if passed { "ok" } else { "FAILED" }
}

fn cpu(out: &mut impl Write, threads: usize) -> Result<Vec<bool>> {
    let checks = kvlodge_model::selftest(threads)?;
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
            result(check.passed()),
        )?;
    }
    Ok(checks.iter().map(|check| check.passed()).collect())
}

fn gpu(out: &mut impl Write) -> Result<Vec<bool>> {
    let gpu = Gpu::open()?;
    let (facts, free) = (gpu.facts(), gpu.free_bytes()? >> 20);
    let limit =
        |rate: Option<f64>, unit: &str| rate.map_or(String::new(), |rate| format!(", {:.2} {unit}", rate / 1e12));
    let limits = limit(facts.bytes_per_second, "TB/s") + &limit(facts.operations_per_second, "TFLOP/s");
    writeln!(out, "{}: {} multiprocessors, {free} MiB free{limits}\n", facts.name, facts.multiprocessors)?;

    let checks = kvlodge_model::gpu_selftest(&gpu)?;
    writeln!(out, "{:<11} {:<32} {:<7} outcome", "kernel", "case", "result")?;
    for GpuCheck { subject, case, outcome, passed, .. } in &checks {
        writeln!(out, "{subject:<11} {case:<32} {:<7} {outcome}", result(*passed))?;
    }
    match kvlodge_model::gpu_speeds(&gpu) {
        Ok(speeds) => {
            writeln!(out, "\n{:<34} {:>9} {:>9}  {:<18} target on an H100", "step", "ms", "tokens/s", "achieved")?;
            for GpuSpeed { workload, seconds, tokens_per_second: rate, achieved, target, .. } in speeds {
                writeln!(
                    out,
                    "{workload:<34} {:>9.2} {rate:>9.0}  {:<18} {target}",
                    seconds * 1e3,
                    achieved.unwrap_or_default()
                )?;
            }
        }
        // A small GPU can still serve a small model.
        Err(kvlodge_model::Error::Options(problem)) => writeln!(out, "\nthe benchmark did not run: {problem}")?,
        Err(error) => return Err(error.into()),
    }
    Ok(checks.iter().map(|check| check.passed).collect())
}
