//! JSON as JavaScript and Python write it, where a string that was cut may hold half of a surrogate pair.

use serde::de::DeserializeOwned;

const ESCAPE_BYTES: usize = r"\u0000".len();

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

/// Reads an unpaired surrogate as U+FFFD.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> Option<T> {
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
