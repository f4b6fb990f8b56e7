//! Answers that are not JSON: one that matches a pattern, or one of a list.

use llguidance::derivre::RegexBuilder;
use llguidance::regex_to_lark;

use super::lark::{Lark, literal};
use crate::constraint::explain;
use crate::schema::MAX_BYTES;
use crate::{Error, ResponseFormat};

const MAX_CHOICES: usize = 10_000;

/// As in a schema's `pattern`, `\d` and `\w` are ASCII.
pub fn regex(lark: &mut Lark, pattern: &str) -> Result<String, Error> {
    check_size(pattern.len())?;
    // Read as it was sent, since the rewriting below drops a backslash at its end.
    RegexBuilder::new().mk_regex(pattern).map_err(|cause| Error::Schema(explain(&cause)))?;
    let body = if pattern.is_empty() { literal("") } else { format!("/{}/", regex_to_lark(pattern, "dw")) };
    Ok(lark.terminal(&body))
}

pub fn choice(lark: &mut Lark, choices: &[String]) -> Result<String, Error> {
    if !(1..=MAX_CHOICES).contains(&choices.len()) {
        return Err(Error::Schema(format!("it must have 1 to {MAX_CHOICES} strings")));
    }
    check_size(choices.iter().map(String::len).sum())?;
    let literals: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
    Ok(lark.terminal(&literals.join(" | ")))
}

/// The compiler's faults speak of a JSON schema, which these formats do not have.
pub fn reworded(error: Error, format: &ResponseFormat) -> Error {
    match (error, format) {
        (Error::Schema(cause), ResponseFormat::Regex(_)) => Error::invalid(format!("invalid `regex`: {cause}")),
        (Error::Schema(cause), ResponseFormat::Choice(_)) => Error::invalid(format!("invalid `choice`: {cause}")),
        (error, _) => error,
    }
}

fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_BYTES {
        return Err(Error::Schema(format!("it is over the limit of {} KiB", MAX_BYTES >> 10)));
    }
    Ok(())
}
