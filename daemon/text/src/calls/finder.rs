//! Finds the delimiter that ends a text, and holds back only what may be its beginning.

/// White space between a delimiter's words ends it past this length, which keeps the time linear.
const MAX_HELD_BYTES: usize = 96;

/// A character that the model wrote.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub character: char,
    /// It is part of a control token.
    pub is_control: bool,
}

impl From<char> for Symbol {
    fn from(character: char) -> Self {
        Self { character, is_control: false }
    }
}

#[derive(Default)]
pub struct Finder {
    held: String,
    needs_control: bool,
}

/// What one character brought.
pub struct Found {
    /// Text that is now known to come before any delimiter.
    pub text: String,
    /// The index of the delimiter that is now whole.
    pub delimiter: Option<usize>,
}

impl Finder {
    /// What a control token opened, only a control token closes. The same characters spelled out are text.
    pub fn after(opening: Symbol) -> Self {
        Self { held: String::new(), needs_control: opening.is_control }
    }

    /// Each delimiter is a row of words, which may have white space between them.
    pub fn take(&mut self, symbol: Symbol, delimiters: &[&[&str]]) -> Found {
        self.held.push(symbol.character);
        if self.needs_control && !symbol.is_control {
            return Found { text: self.finish(), delimiter: None };
        }
        let mut text = String::new();
        while !self.held.is_empty() {
            let fits = || delimiters.iter().map(|words| fit(&self.held, words));
            if let Some(index) = fits().position(|fit| fit == Fit::Whole) {
                self.held.clear();
                return Found { text, delimiter: Some(index) };
            }
            if self.held.len() < MAX_HELD_BYTES && fits().any(|fit| fit == Fit::Partial) {
                break;
            }
            text.push(self.held.remove(0));
        }
        Found { text, delimiter: None }
    }

    /// Gives what was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    No,
    Partial,
    Whole,
}

fn fit(mut text: &str, words: &[&str]) -> Fit {
    for word in words {
        match text.strip_prefix(word) {
            Some(rest) => text = rest.trim_start(),
            None if word.starts_with(text) => return Fit::Partial,
            None => return Fit::No,
        }
    }
    if text.is_empty() { Fit::Whole } else { Fit::No }
}
