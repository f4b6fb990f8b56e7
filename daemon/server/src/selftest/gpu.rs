//! Prints a GPU's checks as they run. After a fault CUDA fails every call of that process, so a new one carries on.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kvlodge_cuda::Kernel;
use kvlodge_model::Outcome;

use super::worker::{Orders, Report};

/// A kernel can also hang. The slowest check generates 16 GB of weights.
const PATIENCE: Duration = Duration::from_secs(300);

/// Says of each check whether it passed.
pub fn run(out: &mut impl Write, wanted: Vec<String>, threads: usize) -> Result<Vec<bool>> {
    let mut orders = Orders { wanted, done: 0, faulty: Vec::new(), threads };
    let mut passed = Vec::new();
    let mut worker = Worker::start(&orders)?;
    loop {
        let subject = match worker.next()? {
            Report::Started { subject, case } => {
                write!(out, "{subject:<11} {case:<40} ")?;
                out.flush()?;
                subject
            }
            Report::Opened(device) if passed.is_empty() => {
                writeln!(out, "{device}\n\n{:<11} {:<40} {:<7} outcome", "kernel", "case", "result")?;
                continue;
            }
            Report::Opened(_) | Report::Finished(_) => continue,
            Report::Refused(problem) => bail!(problem),
            Report::NoneLeft => break,
        };
        let outcome = worker.outcome();
        let (result, text) = match &outcome {
            Outcome::Passed(text) => ("ok", text),
            Outcome::Failed(text) => ("FAILED", text),
            Outcome::Skipped(text) => ("skipped", text),
        };
        writeln!(out, "{result:<7} {text}")?;
        let has_failed = matches!(outcome, Outcome::Failed(_));
        passed.push(!has_failed);
        if has_failed {
            // It must give the GPU's memory back first.
            drop(worker);
            orders.done = passed.len();
            orders.faulty.push(subject);
            worker = Worker::start(&orders)?;
        }
    }
    if Kernel::ALL.iter().any(|kernel| orders.faulty.contains(&kernel.to_string())) {
        writeln!(out, "\nOnce a kernel had failed, whole models used its portable form.")?;
    }
    Ok(passed)
}

struct Worker {
    child: Child,
    reports: Receiver<Report>,
}

impl Worker {
    fn start(orders: &Orders) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["selftest", "--worker", &serde_json::to_string(orders)?]).stdout(Stdio::piped());
        let mut child = command.spawn().context("cannot start the process that uses the GPU")?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (sender, reports) = channel();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                match serde_json::from_str(&line) {
                    Ok(report) => _ = sender.send(report),
                    // A kernel that is being mended may print.
                    Err(_) => _ = writeln!(std::io::stderr(), "{line}"),
                }
            }
        });
        Ok(Self { child, reports })
    }

    fn next(&mut self) -> Result<Report> {
        match self.reports.recv_timeout(PATIENCE) {
            Ok(report) => Ok(report),
            Err(RecvTimeoutError::Timeout) => Err(anyhow!("the GPU gave no answer in {} s", PATIENCE.as_secs())),
            Err(RecvTimeoutError::Disconnected) => Err(anyhow!("the process ended with {}", self.child.wait()?)),
        }
    }

    /// Of the check that has started.
    fn outcome(&mut self) -> Outcome {
        match self.next() {
            Ok(Report::Finished(outcome)) => outcome,
            Ok(_) => Outcome::Failed("it gave no result".into()),
            Err(error) => Outcome::Failed(error.to_string()),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
