//! The Jinja environment that transformers gives chat templates, with Python's behaviour where it shows in a prompt.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, escape_formatter};
use serde_json::Value as Json;

/// Bounds a rendering's time and memory. A message takes some hundreds, and each 64 bytes that are copied take one.
const FUEL: u64 = 5_000_000;

/// Indentation multiplies the size of deeply nested JSON by hundreds.
const MAX_INDENTED_BYTES: usize = 4 << 20;

/// The function that tells a template the date.
pub const NOW: &str = "strftime_now";

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, state, value| escape_formatter(output, state, &float_as_text(value)));
    environment.add_filter("string", |value: &Value| float_as_text(value).to_string());
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::String | ValueKind::Map)
    });
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function(NOW, |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    Ok(environment)
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// minijinja prints a float without an exponent, however large or small it is.
fn float_as_text(value: &Value) -> Value {
    let is_float = value.is_number() && !value.is_integer();
    let number = is_float.then(|| f64::try_from(value.clone()).ok()).flatten();
    number.map_or_else(|| value.clone(), |number| float(number).into())
}

/// `json.dumps`, with transformers' defaults.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(16)));
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
    let dumps = Dumps {
        separators: separators.unwrap_or([if indent.is_some() { "," } else { ", " }.into(), ": ".into()]),
        indent,
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
    };
    let mut json = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let text = dumps.text(&json);
    if dumps.is_full(&text) { Err(ErrorKind::OutOfFuel.into()) } else { Ok(text) }
}

/// JSON as models have seen it in their training.
pub fn dumps(json: &Json) -> String {
    Dumps { indent: None, separators: [", ".into(), ": ".into()], ensure_ascii: false }.text(json)
}

struct Dumps {
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    ensure_ascii: bool,
}

impl Dumps {
    fn is_full(&self, text: &str) -> bool {
        self.indent.is_some() && text.len() > MAX_INDENTED_BYTES
    }

    fn text(&self, json: &Json) -> String {
        let mut text = String::new();
        self.write(&mut text, json, 0);
        if !self.ensure_ascii {
            return text;
        }
        text.encode_utf16().fold(String::new(), |mut ascii, unit| {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => ascii.push(byte.into()),
                _ => _ = write!(ascii, "\\u{unit:04x}"),
            }
            ascii
        })
    }

    fn write(&self, text: &mut String, json: &Json, depth: usize) {
        match json {
            Json::Array(items) => self.write_items(text, ['[', ']'], items.iter().map(|item| (None, item)), depth),
            Json::Object(map) => {
                self.write_items(text, ['{', '}'], map.iter().map(|(key, item)| (Some(key), item)), depth)
            }
            Json::Number(number) if number.is_f64() => text.push_str(&float(number.as_f64().unwrap_or_default())),
            scalar => _ = write!(text, "{scalar}"),
        }
    }

    fn write_items<'a>(
        &self,
        text: &mut String,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
    ) {
        let indent = self.indent.as_deref().filter(|_| items.len() > 0);
        let new_line = |depth: usize| indent.map(|indent| format!("\n{}", indent.repeat(depth)));
        text.push(open);
        for (index, (key, item)) in items.enumerate() {
            if self.is_full(text) {
                return;
            }
            if index > 0 {
                text.push_str(&self.separators[0]);
            }
            text.extend(new_line(depth + 1));
            if let Some(key) = key {
                _ = write!(text, "{}{}", Json::from(key.as_str()), self.separators[1]);
            }
            self.write(text, item, depth + 1);
        }
        text.extend(new_line(depth));
        text.push(close);
    }
}

/// Rust turns to an exponent at the same sizes as Python, which gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
