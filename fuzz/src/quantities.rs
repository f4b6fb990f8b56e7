//! The input is a size, a share or a duration. What the CRDs' patterns admit is read as long arithmetic reads it.

use std::sync::LazyLock;

use kvlodge_crds::resources::{Period, Size, SizeOrShare};
use kvlodge_crds::settings::Amount;
use kvlodge_crds::{Inputs, Secrets, resolve};
use regex::Regex;
use schemars::{Schema, schema_for};
use serde_json::{from_value, json};

const SECOND: u128 = 1_000_000_000;
const TEN_YEARS: u128 = 10 * 366 * 24 * 3600 * SECOND;

static SIZE: LazyLock<Admitted> = LazyLock::new(|| Admitted::by(&schema_for!(Size)));
static SHARE: LazyLock<Admitted> = LazyLock::new(|| Admitted::by(&schema_for!(SizeOrShare)));
static PERIOD: LazyLock<Admitted> = LazyLock::new(|| Admitted::by(&schema_for!(Period)));
static TERM: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"([0-9.]+)(.*)").unwrap());

struct Admitted {
    pattern: Regex,
    longest: usize,
}

impl Admitted {
    fn by(schema: &Schema) -> Self {
        let schema = schema.as_value();
        let pattern = Regex::new(schema["pattern"].as_str().unwrap()).unwrap();
        Self { pattern, longest: schema["maxLength"].as_u64().unwrap() as usize }
    }

    fn has(&self, text: &str) -> bool {
        text.len() <= self.longest && self.pattern.is_match(text)
    }
}

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input.trim_ascii_end()) else { return };
    let (bytes, duration) = (from_value::<Size>(text.into()).unwrap().bytes(), Period(text.into()).duration());
    if SIZE.has(text) {
        assert_eq!(bytes.ok().map(u128::from), size(text), "{text}");
    }
    if PERIOD.has(text) {
        match (duration, nanoseconds(text)) {
            (Ok(duration), expected) => assert_eq!(Some(duration.as_nanos()), expected, "{text}"),
            // Only one with a fraction may be too fine to read.
            (Err(error), expected) => assert!(expected.is_none() || text.contains('.'), "{error}"),
        }
    }
    if let Some(percent) = text.strip_suffix('%').filter(|_| SHARE.has(text)) {
        let expected = product(percent, &[], 4).filter(|millionths| *millionths <= 1_000_000);
        assert_eq!(limit(text), expected.map(|millionths| Amount::Millionths(millionths as u32)), "{text}");
    }
}

fn size(text: &str) -> Option<u128> {
    let [number, suffix] = TERM.captures(text).unwrap().extract().1;
    let rank = |letter: &str| "KMGTPE".find(&letter.to_uppercase()).unwrap() + 1;
    let bytes = match suffix {
        "" => product(number, &[], 0),
        "n" => product(number, &[], -9),
        "u" => product(number, &[], -6),
        // Such as 512m, which is taken for a slip.
        "m" => product(number, &[], -3).filter(|bytes| !(1..1024).contains(bytes)),
        _ if suffix.ends_with('i') => product(number, &[1024; 6][..rank(&suffix[..1])], 0),
        _ if suffix.len() == 1 => product(number, &[], 3 * rank(suffix) as isize),
        _ => product(number, &[], suffix[1..].parse().unwrap()),
    };
    bytes.filter(|bytes| *bytes < 1 << 63)
}

fn nanoseconds(text: &str) -> Option<u128> {
    let terms = text.replace("ms", "t");
    let terms = terms.split_inclusive(char::is_alphabetic).map(|term| match term.split_at(term.len() - 1) {
        (number, "t") => product(number, &[], 6),
        (number, "s") => product(number, &[], 9),
        (number, "m") => product(number, &[60], 9),
        (number, "h") => product(number, &[3600], 9),
        (number, "d") => product(number, &[3600, 24], 9),
        _ => product(term, &[], 0),
    });
    let short = |nanoseconds: &u128| *nanoseconds <= TEN_YEARS;
    terms.map(|term| term.filter(short)).sum::<Option<u128>>().filter(short)
}

/// `number` times the factors and a power of ten, digit by digit, rounded up.
fn product(number: &str, factors: &[u32], exponent: isize) -> Option<u128> {
    let mut digits: Vec<u32> = number.chars().rev().filter_map(|character| character.to_digit(10)).collect();
    for factor in factors {
        let mut carry = 0;
        digits.extend([0; 10]);
        for digit in &mut digits {
            carry += *digit * factor;
            *digit = carry % 10;
            carry /= 10;
        }
    }
    let exponent = exponent - number.split_once('.').map_or(0, |(_, fraction)| fraction.len() as isize);
    let (fraction, whole) = digits.split_at(digits.len().min(exponent.min(0).unsigned_abs()));
    let mut whole = whole.iter().rev().chain(std::iter::repeat_n(&0, exponent.max(0).unsigned_abs()));
    let value = whole.try_fold(0u128, |value, digit| value.checked_mul(10)?.checked_add((*digit).into()))?;
    value.checked_add(fraction.iter().any(|digit| *digit > 0).into())
}

/// What a policy makes of a tenant's limit.
fn limit(text: &str) -> Option<Amount> {
    let model = json!({"metadata": {"name": "m"}, "spec": {"source": {"path": "/m"}, "cachePolicyRef": {"name": "p"}}});
    let tenants = json!([{"name": "t", "memory": {"guaranteed": "0%", "limit": text}}]);
    let spec = json!({"tenants": tenants, "trustedHeader": {"allowUnauthenticated": true}});
    let (model, policy) = (from_value(model).unwrap(), from_value(json!({"metadata": {"name": "p"}, "spec": spec})));
    let inputs =
        Inputs { model: &model, policy: Some(&policy.unwrap()), secrets: &Secrets::default(), root_secret: b"r" };
    Some(resolve(&inputs, None).unwrap().settings.policy?.tenants[0].terms.budget.limit)
}
