//! The process that runs checks on the GPU, until one fails. It reports on its standard output, a line at a time.

use std::io::Write;

use anyhow::Result;
use kvlodge_cuda::Gpu;
use kvlodge_model::{GpuCheck, GpuSelftest, Outcome};
use serde::{Deserialize, Serialize};

const VISION_TOLERANCE: f32 = 0.015;

#[derive(Clone, Deserialize, Serialize)]
pub struct Orders {
    pub wanted: Vec<String>,
    /// How many of the wanted checks earlier workers have run.
    pub done: usize,
    /// The subjects of those that failed.
    pub faulty: Vec<String>,
    pub threads: usize,
}

impl Orders {
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}

#[derive(Deserialize, Serialize)]
pub enum Report {
    /// No check can run, for this reason.
    Refused(String),
    Opened(String),
    Started {
        subject: String,
        case: String,
    },
    Finished(Outcome),
    NoneLeft,
}

enum Check {
    Decoder(GpuCheck),
    Vision,
}

impl Check {
    fn subject(&self) -> String {
        match self {
            Self::Decoder(check) => check.subject.clone(),
            Self::Vision => "vision".into(),
        }
    }

    fn case(&self) -> String {
        match self {
            Self::Decoder(check) => check.case.clone(),
            Self::Vision => "one tile".into(),
        }
    }
}

pub fn run(orders: &Orders) -> Result<()> {
    let (gpu, checks) = match open(orders) {
        Ok(opened) => opened,
        Err(error) => return send(&Report::Refused(format!("{error:#}"))),
    };
    let mut selftest = GpuSelftest::new(&gpu, &orders.faulty, orders.threads);
    for check in checks.iter().skip(orders.done) {
        send(&Report::Started { subject: check.subject(), case: check.case() })?;
        let outcome = match check {
            Check::Decoder(check) => selftest.run(check),
            Check::Vision => vision(&gpu, orders.threads).unwrap_or_else(|error| Outcome::Failed(format!("{error:#}"))),
        };
        let has_failed = matches!(outcome, Outcome::Failed(_));
        send(&Report::Finished(outcome))?;
        if has_failed {
            return Ok(());
        }
    }
    send(&Report::NoneLeft)
}

fn open(orders: &Orders) -> Result<(Gpu, Vec<Check>)> {
    let gpu = Gpu::open()?;
    let mut checks: Vec<_> = kvlodge_model::gpu_checks().into_iter().map(Check::Decoder).collect();
    checks.push(Check::Vision);
    checks.extend(kvlodge_model::gpu_benchmarks(&gpu).into_iter().map(Check::Decoder));
    let checks = super::select(checks, &orders.wanted, Check::subject)?;

    let facts = gpu.facts();
    let mut parts =
        vec![format!("{} multiprocessors", facts.multiprocessors), format!("{} MiB free", gpu.free_bytes()? >> 20)];
    parts.extend(facts.bytes_per_second.map(|rate| format!("{:.2} TB/s", rate / 1e12)));
    parts.extend(facts.operations_per_second.map(|rate| format!("{:.2} TFLOP/s", rate / 1e12)));
    send(&Report::Opened(format!("{}: {}", facts.name, parts.join(", "))))?;
    Ok((gpu, checks))
}

fn vision(gpu: &Gpu, threads: usize) -> Result<Outcome> {
    let compute = kvlodge_vision::Compute { set: kvlodge_model::Kernels::available()[0].set(), threads };
    // After a fault, freeing the device could panic before the fault is reported.
    let device = std::mem::ManuallyDrop::new(gpu.separate_device()?);
    let (error, time) = kvlodge_vision::selftest(&device, compute, gpu.facts().is_emulated)?;
    Ok(Outcome::of_error(error, VISION_TOLERANCE, &format!(", in {:.1} ms", time.as_secs_f64() * 1e3)))
}

fn send(report: &Report) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(report)?)?)
}
