//! `kvlodge selftest`.

mod gpu;
mod worker;

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use kvlodge_model::{Kernels, ThreadsSelftest};

pub const EXAMPLES: &str = "\
Examples:
  kvlodge selftest
  kvlodge selftest --device cuda
  KVLODGE_GPU_KERNELS=mended.fatbin kvlodge selftest --device cuda --kernel attention";

#[derive(clap::Args)]
pub struct Args {
    /// The device to check
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
    /// Run only the checks with these names in the first column
    #[arg(long = "kernel", value_name = "NAME", value_delimiter = ',')]
    kernels: Vec<String>,
    /// Threads that compute [default: every core, within the container's CPU limit]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Makes this the process that uses the GPU
    #[arg(long, hide = true, value_parser = worker::Orders::parse)]
    worker: Option<worker::Orders>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(orders) = args.worker {
        return worker::run(&orders);
    }
    let (out, threads) = (&mut std::io::stdout().lock(), crate::host::threads(args.threads));
    let passed =
        if args.device == "cpu" { cpu(out, &args.kernels, threads)? } else { gpu::run(out, args.kernels, threads)? };
    let failed = passed.iter().filter(|passed| !**passed).count();
    ensure!(failed == 0, "{failed} of {} checks failed", passed.len());
    Ok(())
}

/// Keeps the checks that `--kernel` names, or all if it names none.
fn select<T>(mut checks: Vec<T>, wanted: &[String], name: impl Fn(&T) -> String) -> Result<Vec<T>> {
    let mut names: Vec<_> = checks.iter().map(&name).collect();
    names.dedup();
    for wanted in wanted {
        ensure!(names.contains(wanted), "--kernel is {wanted:?}, and must be among: {}", names.join(", "));
    }
    checks.retain(|check| wanted.is_empty() || wanted.contains(&name(check)));
    Ok(checks)
}

fn cpu(out: &mut impl Write, wanted: &[String], threads: usize) -> Result<Vec<bool>> {
    let available = Kernels::available();
    let current_name =
        |name: &String| available.iter().find(|set| set.is_named(name)).map_or(name.clone(), Kernels::to_string);
    let sets = select(available.clone(), &wanted.iter().map(current_name).collect::<Vec<_>>(), Kernels::to_string)?;
    let timed = sets.iter().copied().find(|kernels| kernels.set().is_some());
    writeln!(out, "kernels     weights  KV    error    allowed  same bits  prefill tok/s  decode tok/s  result")?;
    let mut passed = Vec::new();
    for check in kvlodge_model::cpu_checks(sets, threads)? {
        let check = check?;
        writeln!(
            out,
            "{:<11} {:<8} {:<5} {:<8.5} {:<8} {:<10} {:>13.0} {:>13.0}  {}",
            check.kernels,
            check.weights,
            check.kv_dtype,
            check.error,
            check.tolerance,
            if check.same_bits { "yes" } else { "no" },
            check.prefill_tokens_per_second,
            check.decode_tokens_per_second,
            if check.passed() { "ok" } else { "FAILED" },
        )?;
        passed.push(check.passed());
    }
    if let Some(kernels) = timed {
        time_threads(out, kernels, threads)?;
    }
    Ok(passed)
}

fn time_threads(out: &mut impl Write, kernels: Kernels, most_threads: usize) -> Result<()> {
    let selftest = ThreadsSelftest::new(kernels, most_threads)?;
    let millions = selftest.parameters() / 1_000_000;
    writeln!(out, "\nWhole steps of {millions} million bf16 weights on {kernels}, in tokens a second:")?;
    let prompt = format!("a prompt of {}", ThreadsSelftest::TOKENS);
    let streams = format!("{} streams", ThreadsSelftest::STREAMS);
    writeln!(out, "threads {prompt:>17} {:>17} {streams:>17}", "1 stream")?;
    let mut on_one = None;
    for rates in selftest.rates() {
        let rates = rates?;
        let all = [rates.prompt, rates.one_stream, rates.many_streams];
        write!(out, "{:<7}", rates.threads)?;
        for (rate, first) in all.into_iter().zip(*on_one.get_or_insert(all)) {
            write!(out, " {:>17}", format!("{rate:.0} ({:.1}x)", rate / first))?;
        }
        writeln!(out)?;
    }
    Ok(())
}
