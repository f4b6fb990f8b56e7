//! Turns the inside of a quoted string into that of a JSON string while it comes.

use super::finder::Fit;
use super::{Finder, Symbol, push_escaped};

/// A key or a tool's name is shorter.
const MAX_LOOKAHEAD_BYTES: usize = 300;

pub enum Quoted {
    /// With Python's escapes, and JSON's. `escape` is the one that has begun.
    Escaped { quote: char, escape: String },
    /// Between two marks that no text has.
    Marked { mark: &'static str, finder: Finder },
    /// An argument of a Python call in which nothing is escaped. Only what follows a quote shows if it is the last.
    Unescaped { quote: char, after_quote: Option<String> },
}

impl Quoted {
    pub fn escaped(quote: char) -> Self {
        Self::Escaped { quote, escape: String::new() }
    }

    pub fn marked(mark: &'static str, opening: Symbol) -> Self {
        Self::Marked { mark, finder: Finder::after(opening) }
    }

    pub fn unescaped(quote: char) -> Self {
        Self::Unescaped { quote, after_quote: None }
    }

    /// At the string's end, writes the closing quote and gives what was read past it.
    pub fn take(&mut self, symbol: Symbol, json: &mut String) -> Option<String> {
        let after = match self {
            Self::Escaped { quote, escape } => take_escaped(symbol.character, *quote, escape, json).then(String::new),
            Self::Marked { mark, finder } => {
                let found = finder.take(symbol, &[&[*mark]]);
                push_escaped(json, &found.text);
                found.delimiter.map(|_| String::new())
            }
            Self::Unescaped { quote, after_quote } => take_unescaped(symbol.character, *quote, after_quote, json),
        };
        if after.is_some() {
            json.push('"');
        }
        after
    }
}

/// Says whether the string has ended. An escape that Python does not know stays as it is.
fn take_escaped(character: char, quote: char, escape: &mut String, json: &mut String) -> bool {
    if escape.len() > 1 && !character.is_ascii_hexdigit() {
        push_escaped(json, &std::mem::take(escape));
    }
    if escape.is_empty() && character == quote {
        return true;
    }
    escape.push(character);
    let code = |digits: &str| u32::from_str_radix(digits, 16).ok().and_then(char::from_u32);
    match (escape.as_bytes(), escape.len()) {
        ([b'\\'], _) | ([b'\\', b'x', ..], ..4) | ([b'\\', b'u', ..], ..6) | ([b'\\', b'U', ..], ..10) => return false,
        // These mean the same in JSON.
        ([b'\\', b'\\' | b'"' | b'n' | b'r' | b't' | b'b' | b'f' | b'u', ..], _) => *json += escape,
        ([b'\\', b'\''], _) => json.push('\''),
        ([b'\\', b'x' | b'U', ..], _) => {
            push_escaped(json, &code(&escape[2..]).unwrap_or(char::REPLACEMENT_CHARACTER).to_string());
        }
        _ => push_escaped(json, escape),
    }
    escape.clear();
    false
}

fn take_unescaped(character: char, quote: char, after_quote: &mut Option<String>, json: &mut String) -> Option<String> {
    if let Some(after) = after_quote {
        let longer = format!("{after}{character}");
        let fit = if character == quote { Fit::No } else { follows_argument(&longer) };
        match fit {
            Fit::Whole => return Some(longer),
            Fit::Partial => {
                *after = longer;
                return None;
            }
            Fit::No => push_escaped(json, &format!("{quote}{after}")),
        }
    }
    *after_quote = (character == quote).then(String::new);
    if character != quote {
        push_escaped(json, &character.to_string());
    }
    None
}

/// Another argument, another call, or the end of the list and the start of its closer.
fn follows_argument(text: &str) -> Fit {
    const LAST: &str = ")]<";
    let is_in_name = |character: char| character.is_alphanumeric() || "_-.$@/:".contains(character);
    let fit = |before: &str, after: &str| match text.strip_prefix(before) {
        Some(rest) if text.len() < MAX_LOOKAHEAD_BYTES => match rest.trim_start().trim_start_matches(is_in_name) {
            "" => Fit::Partial,
            end if end == after => Fit::Whole,
            _ => Fit::No,
        },
        _ => Fit::No,
    };
    match text {
        LAST => Fit::Whole,
        _ if LAST.starts_with(text) => Fit::Partial,
        _ if text.starts_with(')') => fit("),", "("),
        _ => fit(",", "="),
    }
}
