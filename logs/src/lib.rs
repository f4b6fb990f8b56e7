//! Standard error for a server, which must keep working when the reader is slow or gone.
//!
//! Only one thread writes to it. `tracing-appender` works the same way, but does not count the lines that fail to be
//! written, and prints to standard output when it cannot flush.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::panic::PanicHookInfo;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::queue::Queue;

const QUEUE_BYTES: usize = 1 << 20;
/// How long a process that is about to end waits for the reader.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<Arc<Queue>> = OnceLock::new();

/// After [`start`], it never blocks or fails. Each write is kept or lost as a whole.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match QUEUE.get() {
            Some(queue) => queue.push(line),
            None => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the writing thread, and sends panics through it too. The process must then end by [`finish`] or [`fail`].
pub fn start() -> io::Result<()> {
    let queue = Queue::start(io::stderr(), QUEUE_BYTES)?;
    _ = QUEUE.set(queue);
    std::panic::set_hook(Box::new(report_panic));
    Ok(())
}

/// Lines that found the queue full, or could not be written.
pub fn lost_lines() -> u64 {
    QUEUE.get().map_or(0, |queue| queue.lost_lines())
}

/// Gives the reader a moment to take what is queued.
pub fn finish() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(FLUSH_TIMEOUT);
    }
}

/// Writes the error as the last line, which the operator copies from a failed pod into the model's condition.
pub fn fail(error: &anyhow::Error) {
    let line = format!("error: {}\n", format!("{error:#}").replace('\n', " "));
    match QUEUE.get() {
        Some(queue) => queue.end_with(line.as_bytes(), FLUSH_TIMEOUT),
        None => _ = Stderr.write_all(line.as_bytes()),
    }
}

/// Ends `main`.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => {
            finish();
            ExitCode::SUCCESS
        }
        Err(error) => {
            fail(&error);
            ExitCode::FAILURE
        }
    }
}

fn report_panic(panic: &PanicHookInfo) {
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        _ = Stderr.write_all(backtrace.to_string().as_bytes());
    }
    let thread = std::thread::current();
    let line = format!("thread '{}' {panic}", thread.name().unwrap_or("<unnamed>")).replace('\n', " ") + "\n";
    _ = Stderr.write_all(line.as_bytes());
    // The panic may end the process.
    finish();
}
