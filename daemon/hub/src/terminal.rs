//! Progress bars, drawn through the logs' queue so that a stalled terminal stalls nothing else.

use std::io::{self, IsTerminal, Write};

use console::Term;
use indicatif::{ProgressDrawTarget, TermLike};
use parking_lot::Mutex;

const FRAMES_PER_SECOND: u8 = 10;

/// Hidden unless standard error is a terminal.
pub fn target() -> ProgressDrawTarget {
    if io::stderr().is_terminal() && !console::is_dumb() {
        ProgressDrawTarget::term_like_with_hz(Box::new(Frame::default()), FRAMES_PER_SECOND)
    } else {
        ProgressDrawTarget::hidden()
    }
}

/// What has been drawn since the last flush. It is kept or lost as a whole.
#[derive(Debug, Default)]
struct Frame(Mutex<String>);

impl Frame {
    fn move_cursor(&self, cells: usize, direction: char) -> io::Result<()> {
        // A terminal takes a count of 0 for 1.
        if cells == 0 { Ok(()) } else { self.write_str(&format!("\x1b[{cells}{direction}")) }
    }
}

impl TermLike for Frame {
    fn width(&self) -> u16 {
        Term::stderr().size().1
    }

    fn move_cursor_up(&self, lines: usize) -> io::Result<()> {
        self.move_cursor(lines, 'A')
    }

    fn move_cursor_down(&self, lines: usize) -> io::Result<()> {
        self.move_cursor(lines, 'B')
    }

    fn move_cursor_right(&self, columns: usize) -> io::Result<()> {
        self.move_cursor(columns, 'C')
    }

    fn move_cursor_left(&self, columns: usize) -> io::Result<()> {
        self.move_cursor(columns, 'D')
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(&format!("{text}\n"))
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.0.lock().push_str(text);
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        self.write_str("\r\x1b[2K")
    }

    fn flush(&self) -> io::Result<()> {
        let frame = std::mem::take(&mut *self.0.lock());
        kvlodge_logs::Stderr.write_all(frame.as_bytes())
    }
}
