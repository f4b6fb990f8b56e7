//! JSON as JavaScript and Python write it, where a string that was cut may hold half of a surrogate pair.

use serde::de::DeserializeOwned;

const ESCAPE_BYTES: usize = r"\u0000".len();
/// A `Value` parses the string under this key as JSON, with a new limit on depth and none on size.
pub const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Turns the escape of each unpaired surrogate into that of U+FFFD.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while at < json.len() {
        if json[at] != b'\\' {
            at += 1;
            continue;
        }
        match escaped_unit(json, at) {
            Some(0xd800..=0xdbff) if matches!(escaped_unit(json, at + ESCAPE_BYTES), Some(0xdc00..=0xdfff)) => {
                at += 2 * ESCAPE_BYTES;
            }
            Some(0xd800..=0xdfff) => {
                json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                at += ESCAPE_BYTES;
            }
            // The escaped character may be another backslash.
            _ => at += 2,
        }
    }
}

/// Whether any object has [`RESERVED_KEY`], however it is escaped.
pub fn has_reserved_key(json: &[u8]) -> bool {
    let mut opening_quote = None;
    let mut bytes = json.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match (opening_quote, byte) {
            (None, b'"') => opening_quote = Some(at),
            (Some(_), b'\\') => _ = bytes.next(),
            (Some(start), b'"') => {
                let is_key = json[at + 1..].trim_ascii_start().starts_with(b":");
                if is_key && spells_reserved_key(&json[start..=at]) {
                    return true;
                }
                opening_quote = None;
            }
            _ => {}
        }
    }
    false
}

fn spells_reserved_key(quoted: &[u8]) -> bool {
    quoted.len() > RESERVED_KEY.len() && serde_json::from_slice::<String>(quoted).is_ok_and(|key| key == RESERVED_KEY)
}

/// Reads an unpaired surrogate as U+FFFD. A text with [`RESERVED_KEY`] is not taken for JSON.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> Option<T> {
    if has_reserved_key(text.as_bytes()) {
        return None;
    }
    let mut json = text.as_bytes().to_vec();
    replace_lone_surrogates(&mut json);
    serde_json::from_slice(&json).ok()
}

fn escaped_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        for (json, expected) in [
            (r#""\ude00""#, "\u{fffd}"),
            (r#""a\uD83D""#, "a\u{fffd}"),
            (r#""\ud83d\u0041""#, "\u{fffd}A"),
            (r#""\ud83d\ud83d\ude00\ude00""#, "\u{fffd}😀\u{fffd}"),
            (r#""\\ude00\\\ude00""#, "\\ude00\\\u{fffd}"),
        ] {
            assert_eq!(parse_json::<String>(json).unwrap(), expected, "{json}");
        }
        for broken in [r#""\"#, r#""\ud8"#, r#""\ud83d\ude0"#] {
            assert_eq!(parse_json::<String>(broken), None, "{broken}");
        }
    }
}
