//! Sizes, shares and durations as manifests spell them.

use std::borrow::Cow;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::settings::Amount;

use crate::resources::{ORIGIN, ORIGIN_EXAMPLE};

const NUMBER: &str = r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)";
const SUFFIX: &str = r"[KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2}";
const DURATION: &str = r"^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+)$";
/// Keeps every sum of a time and a duration in range.
const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// A Kubernetes quantity of bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Size(pub Quantity);

/// A [`Size`], or a percentage of the pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SizeOrShare(pub Quantity);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Period(pub String);

impl Size {
    /// Rounds up, as Kubernetes does.
    pub fn bytes(&self) -> Result<u64, String> {
        bytes(&self.0.0)
    }
}

impl SizeOrShare {
    pub(crate) fn amount(&self) -> Result<Amount, String> {
        let text = &self.0.0;
        let Some(percent) = text.strip_suffix('%') else { return bytes(text).map(Amount::Bytes) };
        match scaled(percent, 1, 4).and_then(|millionths| u32::try_from(millionths).ok()) {
            Some(millionths @ ..=Amount::WHOLE) => Ok(Amount::Millionths(millionths)),
            _ => Err(format!("{text} is not a share from 0% to 100%")),
        }
    }
}

impl Period {
    pub fn duration(&self) -> Result<Duration, String> {
        // humantime panics on some sums that overflow, so it gets one term at a time.
        let terms =
            self.0.as_bytes().chunk_by(|last, next| matches!(last, b'.' | b'0'..=b'9') || !next.is_ascii_digit());
        let terms = terms.map(|term| humantime::parse_duration(&String::from_utf8_lossy(term)));
        let sum = terms.reduce(|sum, term| Ok(sum?.saturating_add(term?)));
        match sum.unwrap_or(Err(humantime::DurationError::Empty)) {
            Ok(duration) if duration <= LONGEST => Ok(duration),
            Ok(_) => Err(format!("{} is longer than ten years", self.0)),
            Err(error) => Err(format!("{} is not a duration: {error}", self.0)),
        }
    }
}

fn bytes(text: &str) -> Result<u64, String> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '+').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let value = scale_of(suffix).and_then(|(factor, exponent)| scaled(number, factor, exponent));
    match value.and_then(|value| i64::try_from(value).ok()) {
        Some(1..1024) if suffix == "m" => Err(format!("{text} is thousandths of a byte; mebibytes are {number}Mi")),
        Some(value) => Ok(value.unsigned_abs()),
        None => Err(format!("{text} is not a size below 8Ei, such as 512Mi or 2G")),
    }
}

/// The factor and the power of ten that a quantity's suffix stands for.
fn scale_of(suffix: &str) -> Option<(u128, i32)> {
    if let Some(index) = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|&binary| binary == suffix) {
        return Some((1024 << (10 * index), 0));
    }
    if let Some(index) = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|&decimal| decimal == suffix)
    {
        return Some((1, 3 * index as i32 - 9));
    }
    let exponent: i8 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
    Some((1, exponent.into()))
}

/// `number * factor * 10^exponent`, exactly and rounded up.
fn scaled(number: &str, factor: u128, exponent: i32) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let mut digits = format!("{whole}{fraction}").parse::<u128>().ok()?;
    let exponent = exponent - i32::try_from(fraction.len()).ok()?;
    // One place at a time, so that nothing overflows unless the result does.
    let mut from_fraction = 0;
    for _ in exponent..0 {
        let last_digit = digits % 10;
        from_fraction = (last_digit * factor + from_fraction).div_ceil(10);
        digits /= 10;
    }
    let value = digits.checked_mul(factor)?.checked_add(from_fraction)?;
    (0..exponent).try_fold(value, |value, _| value.checked_mul(10))
}

/// What a value that fails a pattern should look like.
pub(crate) fn example_for(pattern: &str) -> Option<&'static str> {
    match pattern {
        DURATION => Some("a duration such as 90s, 10m or 1h30m"),
        ORIGIN => Some(ORIGIN_EXAMPLE),
        _ if !pattern.contains(SUFFIX) => None,
        _ if pattern.contains('%') => Some("a size such as 512Mi or 2G, or a share such as 25%"),
        _ => Some("a quantity such as 512Mi or 2G"),
    }
}

pub(crate) fn quantity_pattern() -> String {
    format!("^{NUMBER}({SUFFIX})?$")
}

fn quantity_schema(pattern: String) -> Schema {
    json_schema!({ "x-kubernetes-int-or-string": true, "pattern": pattern, "maxLength": 32, "minimum": 0 })
}

macro_rules! schema {
    ($type:ident, $schema:expr) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    };
}

schema!(Size, quantity_schema(quantity_pattern()));
schema!(SizeOrShare, quantity_schema(format!("^{NUMBER}(%|{SUFFIX})?$")));
schema!(Period, json_schema!({ "type": "string", "pattern": DURATION, "maxLength": 32 }));
