//! Holds an object to an OpenAPI schema as the API server does with strict field validation.

use std::collections::{HashMap, HashSet};

use regex::Regex;
use serde_json::{Map, Value};

use crate::Problem;
use crate::units::example_for;

#[derive(Default)]
pub(super) struct Checker {
    patterns: HashMap<&'static str, Regex>,
}

impl Checker {
    /// Also drops null fields and turns whole numbers such as `1e9` into integers.
    pub fn check(&mut self, value: &mut Value, schema: &'static Value, path: &str) -> Result<(), Problem> {
        let fault = |message: String| Problem::at(path, message);
        if let Some(whole) = value.as_f64().filter(|n| value.is_f64() && n.fract() == 0.0 && n.abs() < 9e18) {
            *value = (whole as i64).into();
        }
        check_type(value, schema).map_err(fault)?;
        match value {
            Value::Object(fields) => self.check_object(fields, schema, path),
            Value::Array(items) => self.check_array(items, schema, path),
            Value::String(text) => self.check_string(text, schema).map_err(fault),
            Value::Number(number) => {
                within(number.as_f64().unwrap_or_default(), schema, ["minimum", "maximum"], "").map_err(fault)
            }
            Value::Null | Value::Bool(_) => Ok(()),
        }
    }

    fn check_object(
        &mut self,
        fields: &mut Map<String, Value>,
        schema: &'static Value,
        path: &str,
    ) -> Result<(), Problem> {
        let path_of = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
        let known = schema["properties"].as_object();
        for (name, value) in fields.iter_mut() {
            match (known.and_then(|known| known.get(name)).or(schema.get("additionalProperties")), known) {
                (Some(schema), _) if !value.is_null() => self.check(value, schema, &path_of(name))?,
                (None, Some(known)) => {
                    let hint = nearest(name, known.keys().map(String::as_str));
                    return Err(Problem::at(path_of(name), format!("unknown field; the nearest is {hint}")));
                }
                _ => {}
            }
        }
        fields.retain(|_, value| !value.is_null());
        match strings(&schema["required"]).find(|name| !fields.contains_key(*name)) {
            Some(name) => Err(Problem::at(path_of(name), "is required")),
            None => Ok(()),
        }
    }

    fn check_array(&mut self, items: &mut [Value], schema: &'static Value, path: &str) -> Result<(), Problem> {
        within(items.len() as f64, schema, ["minItems", "maxItems"], " items").map_err(|why| Problem::at(path, why))?;
        let key = strings(&schema["x-kubernetes-list-map-keys"]).next();
        let mut seen = HashSet::new();
        for (index, item) in items.iter_mut().enumerate() {
            self.check(item, &schema["items"], &format!("{path}[{index}]"))?;
            let Some(key) = key else { continue };
            let is_first = seen.insert(item[key].to_string());
            if !is_first {
                return Err(Problem::at(format!("{path}[{index}].{key}"), format!("{} appears twice", item[key])));
            }
        }
        Ok(())
    }

    fn check_string(&mut self, text: &str, schema: &'static Value) -> Result<(), String> {
        within(text.chars().count() as f64, schema, ["minLength", "maxLength"], " characters")?;
        let choices: Vec<_> = strings(&schema["enum"]).collect();
        if !choices.is_empty() && !choices.contains(&text) {
            return Err(format!("must be one of {}", choices.join(", ")));
        }
        let Some(pattern) = schema["pattern"].as_str() else { return Ok(()) };
        let regex = self.patterns.entry(pattern).or_insert_with(|| Regex::new(pattern).expect("our pattern is valid"));
        match example_for(pattern) {
            _ if regex.is_match(text) => Ok(()),
            Some(example) => Err(format!("{text:?} is not {example}")),
            None => Err(format!("{text:?} does not match {pattern}")),
        }
    }
}

fn check_type(value: &Value, schema: &Value) -> Result<(), String> {
    let (fits, wanted) = match schema["type"].as_str() {
        _ if schema["x-kubernetes-int-or-string"] == true => {
            (value.is_i64() || value.is_string(), "a whole number or a string; put a fraction in quotes")
        }
        Some("object") => (value.is_object(), "a mapping"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => match schema["pattern"].as_str().and_then(example_for) {
            Some(example) => (value.is_string(), example),
            None => (value.is_string(), "a string; put a number, or a word such as yes or no, in quotes"),
        },
        Some("boolean") => (value.is_boolean(), "true or false"),
        Some("number") => (value.is_number(), "a number"),
        Some("integer") if schema["format"] == "int32" => {
            (value.as_i64().is_some_and(|n| i32::try_from(n).is_ok()), "a whole number of 32 bits")
        }
        Some("integer") => (value.is_i64(), "a whole number"),
        _ => (true, ""),
    };
    if fits { Ok(()) } else { Err(format!("must be {wanted}")) }
}

fn within(value: f64, schema: &Value, [least, most]: [&str; 2], unit: &str) -> Result<(), String> {
    match (schema[least].as_f64(), schema[most].as_f64()) {
        (Some(least), _) if value < least => Err(format!("must be at least {least}{unit}, not {value}")),
        (_, Some(most)) if value > most => Err(format!("must be at most {most}{unit}, not {value}")),
        _ => Ok(()),
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub(super) fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |candidate: &str| strsim::jaro_winkler(&word, &candidate.to_lowercase());
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}
