//! Lines on their way to a writer that may block or fail.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub struct Queue {
    max_bytes: usize,
    state: Mutex<State>,
    has_lines: Condvar,
    is_written: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Vec<u8>>,
    /// Of `lines`, and of the line that is being written.
    unwritten_bytes: usize,
    lost_lines: u64,
    has_ended: bool,
}

impl Queue {
    pub fn start(mut writer: impl Write + Send + 'static, max_bytes: usize) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self {
            max_bytes,
            state: Mutex::default(),
            has_lines: Condvar::new(),
            is_written: Condvar::new(),
        });
        let shared = queue.clone();
        std::thread::Builder::new().name("logs".into()).spawn(move || {
            loop {
                shared.write_next(&mut writer);
            }
        })?;
        Ok(queue)
    }

    pub fn push(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.has_ended || state.unwritten_bytes + line.len() > self.max_bytes {
            state.lost_lines += 1;
        } else {
            self.append(&mut state, line);
        }
    }

    pub fn flush(&self, timeout: Duration) {
        self.is_written.wait_while_for(&mut self.state.lock(), |state| state.unwritten_bytes > 0, timeout);
    }

    /// No line follows this one, and those that a slow reader has not taken in time make way for it.
    pub fn end_with(&self, line: &[u8], timeout: Duration) {
        self.state.lock().has_ended = true;
        self.flush(timeout);
        let mut state = self.state.lock();
        for unwritten in std::mem::take(&mut state.lines) {
            state.unwritten_bytes -= unwritten.len();
            state.lost_lines += 1;
        }
        self.append(&mut state, line);
        drop(state);
        self.flush(timeout);
    }

    pub fn lost_lines(&self) -> u64 {
        self.state.lock().lost_lines
    }

    fn append(&self, state: &mut State, line: &[u8]) {
        state.unwritten_bytes += line.len();
        state.lines.push_back(line.to_vec());
        self.has_lines.notify_one();
    }

    fn write_next(&self, writer: &mut impl Write) {
        let mut state = self.state.lock();
        let Some(line) = state.lines.pop_front() else { return self.has_lines.wait(&mut state) };
        drop(state);
        let outcome = writer.write_all(&line);

        let mut state = self.state.lock();
        state.lost_lines += u64::from(outcome.is_err());
        state.unwritten_bytes -= line.len();
        if state.unwritten_bytes == 0 {
            self.is_written.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, PipeReader};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);
    const SENT: u64 = 10_000;

    /// More lines than the queue and the pipe hold together.
    fn overfilled() -> (Arc<Queue>, BufReader<PipeReader>) {
        let (reader, writer) = io::pipe().unwrap();
        let queue = Queue::start(writer, 256 << 10).unwrap();
        (0..SENT).for_each(|number| queue.push(format!("{number:0200}\n").as_bytes()));
        (queue, BufReader::new(reader))
    }

    #[test]
    fn each_line_is_read_or_counted_and_later_lines_get_through() {
        let (queue, reader) = overfilled();
        let (lost, mut lines) = (queue.lost_lines(), reader.lines().map(Result::unwrap));
        assert!(lost > 0);
        let read: Vec<u64> = lines.by_ref().take((SENT - lost) as usize).map(|line| line.parse().unwrap()).collect();
        assert!(read.is_sorted());
        queue.flush(PATIENCE);
        queue.push(b"later\n");
        assert_eq!(lines.next().unwrap(), "later");

        drop(lines);
        queue.push(b"to nobody\n");
        queue.flush(PATIENCE);
        assert_eq!(queue.lost_lines(), lost + 1);
    }

    #[test]
    fn the_last_line_gets_into_a_full_queue_and_stays_last() {
        let (queue, reader) = overfilled();
        queue.end_with(b"last\n", Duration::ZERO);
        queue.push(b"too late\n");
        let before = reader.lines().map(Result::unwrap).take_while(|line| line != "last").count() as u64;
        assert_eq!(before + queue.lost_lines(), SENT + 1);
    }
}
