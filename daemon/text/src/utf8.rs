//! `String::from_utf8_lossy` for bytes that come a few at a time.

#[derive(Default)]
pub struct Utf8 {
    /// The beginning of a character.
    held: Vec<u8>,
    characters: usize,
}

impl Utf8 {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.held.len() - if may_complete { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.held[..whole]).into_owned();
        self.held.drain(..whole);
        self.characters += text.chars().count();
        text
    }

    pub fn finish(&mut self) -> &'static str {
        let unfinished = std::mem::take(&mut self.held);
        self.characters += usize::from(!unfinished.is_empty());
        if unfinished.is_empty() { "" } else { "\u{fffd}" }
    }

    /// How many have been given out.
    pub fn characters(&self) -> usize {
        self.characters
    }
}
