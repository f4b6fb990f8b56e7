//! The rule of a string that is not written as JSON.

use llguidance::regex_to_lark;
use serde_json::Value;

use super::lark::{ANY_TEXT, Lark, literal};
use crate::Error;
use crate::notation::Quote;
use crate::schema::Enforcement;

const DATE: &str = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])";
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const UUID: &str = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
/// More characters than any context holds.
const MAX_COUNTED: u64 = 1 << 30;
/// What stands for itself between single quotes, and what stands for one character there.
const UNESCAPED: &str = r"[^'\\\n\r]";
const ESCAPED: &str = r"([^'\\\n\r]|\\['\\nr])";

/// `closer` ends a string that has no quotes.
pub fn string_rule(
    lark: &mut Lark,
    schema: &Value,
    quote: Quote,
    closer: &str,
    enforcement: Enforcement,
) -> Result<String, Error> {
    let least = schema["minLength"].as_u64().unwrap_or(0);
    let most = schema["maxLength"].as_u64();
    if most.is_some_and(|most| most < least) {
        return Err(Error::Schema("`minLength` is over `maxLength`".into()));
    }
    let mut patterns = Vec::from_iter(schema["pattern"].as_str().map(searched));
    match schema["format"].as_str() {
        Some("date") => patterns.push(format!("/{DATE}/")),
        Some("time") => patterns.push(format!("/{TIME}/")),
        Some("date-time") => patterns.push(format!("/{DATE}T{TIME}/")),
        Some("uuid") => patterns.push(format!("/{UUID}/")),
        Some(_) => enforcement.pass_over("format")?,
        None => {}
    }
    let character = match quote {
        Quote::Raw(_) | Quote::Bare => "(?s:.)",
        // A pattern is about the text, so the text must be its own spelling.
        _ if !patterns.is_empty() => UNESCAPED,
        _ => ESCAPED,
    };
    patterns.push(format!(
        "/{character}{{{least},{}}}/",
        most.map(|most| most.min(MAX_COUNTED).to_string()).unwrap_or_default()
    ));
    let text = lark.terminal(&patterns.join(" & "));
    Ok(match quote {
        Quote::Bare => lark.until(&text, closer),
        Quote::Raw(mark) if mark.len() > 1 => format!("{} {}", lark.markup(mark), lark.until(&text, mark)),
        Quote::Raw(mark) => {
            let text = lark.without(&text, &format!("{} /[,)]/", literal(mark)));
            lark.terminal(&quoted(&text, quote))
        }
        _ => lark.terminal(&quoted(&text, quote)),
    })
}

/// Puts quotes around a terminal.
pub fn quoted(terminal: &str, quote: Quote) -> String {
    let pair = quote.write("");
    let mark = literal(&pair[..pair.len() / 2]);
    format!("{mark} {terminal} {mark}")
}

/// A schema's pattern may match anywhere in the text, and a grammar's must match all of it.
fn searched(pattern: &str) -> String {
    let before = if pattern.replace("[^", "").contains('^') { "" } else { ANY_TEXT };
    let after = if pattern.contains('$') { "" } else { ANY_TEXT };
    format!("({before} /(?:{})/ {after})", regex_to_lark(pattern, "dw"))
}
