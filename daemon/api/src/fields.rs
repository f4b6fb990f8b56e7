//! A JSON body, read one field at a time so that each fault names its field.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use kvlodge_text::{RESERVED_KEY, has_reserved_key};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{DeserializeOwned, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use crate::{ApiError, Result};

const MAX_DEPTH: usize = 128;
/// A parsed value takes some forty times the two bytes that can spell it.
const MAX_VALUES: usize = 1 << 20;
/// A parsed message or block takes hundreds of bytes, however little it says.
const MAX_OBJECTS: usize = 1 << 16;

/// `null` counts as absent, and fields that nobody asks for are never parsed.
pub struct Fields<'a>(HashMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn parse(body: &'a mut [u8]) -> Result<Self> {
        check_size(body)?;
        // A client sends its history again with every turn, so refusing one would end the conversation.
        kvlodge_text::replace_lone_surrogates(body);
        let body = &*body;
        let body = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
        let fields = serde_json::from_slice(body);
        fields.map(Self).map_err(|error| ApiError::bad_request(format!("the body is not a JSON object: {error}")))
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(raw) = self.0.get(name) else { return Ok(None) };
        read_as(&mut serde_json::Deserializer::from_str(raw.get()), name)
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| ApiError::invalid(name, "this field is required"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// The field's JSON text, for one whose type depends on how it begins.
    pub fn raw(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |raw| raw.get())
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        match self.get(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::invalid(name, format!("{value} is not between {} and {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// As in JSON Schema, `16.0` is a whole number too.
    pub fn count(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some(value) = self.get::<f64>(name)? else { return Ok(None) };
        let problem = match range.into_inner() {
            _ if value.fract() != 0.0 => "is not a whole number".to_owned(),
            (least, _) if value < least as f64 => format!("is less than {least}"),
            (_, most) if value > most as f64 => format!("is over the limit of {most}"),
            _ => return Ok(Some(value as usize)),
        };
        Err(ApiError::invalid(name, format!("{value} {problem}")))
    }

    /// Whether the field is absent, is empty or has this value, which changes nothing.
    pub fn is_neutral(&self, name: &str, neutral: &Value) -> Result<bool> {
        let Some(value) = self.get::<Value>(name)? else { return Ok(true) };
        let is_empty = value == "" || value.as_array().is_some_and(Vec::is_empty);
        let is_same_number = value.is_number() && value.as_f64() == neutral.as_f64();
        Ok(is_empty || is_same_number || value == *neutral)
    }

    /// Refuses each of these fields unless it is neutral by the value beside it.
    pub fn refuse(&self, unsupported: &[(&str, Value)]) -> Result<()> {
        for (name, neutral) in unsupported {
            if !self.is_neutral(name, neutral)? {
                let what =
                    if neutral.is_null() { "this field".into() } else { format!("a value other than {neutral}") };
                return Err(ApiError::unsupported(name, &what));
            }
        }
        Ok(())
    }
}

/// A fault names its place in the field `name`.
pub fn read_as<'de, T: Deserialize<'de>>(
    json: impl Deserializer<'de, Error = serde_json::Error>,
    name: &str,
) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let inner = error.path().to_string();
        let path = match inner.as_str() {
            "." | "?" => name.to_owned(),
            _ if inner.starts_with('[') => format!("{name}{inner}"),
            _ => format!("{name}.{inner}"),
        };
        ApiError::invalid(&path, problem_of(error.inner()))
    })
}

/// Without its line and column, which mislead when only a part of a text was parsed.
pub fn problem_of(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem).to_owned()
}

/// The bits of a whole number, signed or not. It may be written as `7.0` up to the size at which floats skip some.
pub fn whole_bits(number: &Number) -> Option<u64> {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let float = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < EXACT);
    let signed = number.as_i64().or(float.map(|float| float as i64));
    number.as_u64().or(signed.map(i64::cast_unsigned))
}

/// Unlike an untagged enum, this reports a fault inside the list where it is.
pub enum TextOrList<T> {
    Text(String),
    List(Vec<T>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = TextOrList<T>;

            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("a string or a list")
            }

            fn visit_str<E>(self, text: &str) -> std::result::Result<Self::Value, E> {
                Ok(TextOrList::Text(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> std::result::Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOrList::List)
            }
        }

        deserializer.deserialize_any(Either(PhantomData))
    }
}

/// serde_json counts neither values nor the depth of what it skips.
pub fn check_size(body: &[u8]) -> Result<()> {
    if has_reserved_key(body) {
        return Err(ApiError::bad_request(format!("the JSON has the key `{RESERVED_KEY}`, which is reserved")));
    }
    let mut depth = 0usize;
    let mut values = 0;
    let mut objects = 0;
    let mut in_string = false;
    let mut bytes = body.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (true, b'\\') => _ = bytes.next(),
            (_, b'"') => in_string = !in_string,
            (false, b'[') => {
                depth += 1;
                values += 1;
            }
            (false, b'{') => {
                depth += 1;
                objects += 1;
            }
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::bad_request(format!("the JSON is nested past the limit of {MAX_DEPTH} levels")));
        }
        if values > MAX_VALUES || objects > MAX_OBJECTS {
            let limit = format!("{MAX_VALUES} values or {MAX_OBJECTS} objects");
            return Err(ApiError::bad_request(format!("the JSON has more than the limit of {limit}")));
        }
    }
    Ok(())
}
