//! A tool's schema as rules for arguments that are not written as JSON, which is all that llguidance knows.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::lark::{Lark, literal};
use super::strings::{quoted, string_rule};
use crate::Error;
use crate::notation::{JSON, Notation, Quote};
use crate::schema::{Enforcement, json_rule, referred, type_name};
use crate::syntax::Pairs;

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const UNSUPPORTED: [&str; 15] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "prefixItems",
    "unevaluatedItems",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
];
/// These rule nothing out.
const NOTES: [&str; 6] = ["title", "description", "default", "examples", "deprecated", "definitions"];
/// A key that the schema does not list. No notation needs to escape it.
const OTHER_KEY: &str = "/[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}/";
/// About what looking at a schema costs, in bytes of a grammar.
const VISIT_BYTES: usize = 64;
const MAX_DEPTH: usize = 64;
const MAX_COUNTED_ITEMS: u64 = 10_000;

/// Where a value stands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Level {
    /// It is all the arguments.
    Call,
    /// It is one of them. Its rule includes what closes it.
    Argument,
    Nested(Notation),
}

struct Compiler<'a, 'v> {
    lark: &'a mut Lark<'v>,
    root: &'a Value,
    pairs: Pairs,
    enforcement: Enforcement,
    /// Then llguidance cannot be given a part of the schema alone.
    has_references: bool,
    /// The rules of what is referred to, which may be recursive. No reference stands for any value.
    names: HashMap<(Option<String>, Level), String>,
    undefined: Vec<(Option<String>, Level, String)>,
    depth: usize,
}

pub fn arguments_rule(lark: &mut Lark, root: &Value, pairs: Pairs, enforcement: Enforcement) -> Result<String, Error> {
    let has_references = root.to_string().contains("\"$ref\"");
    let mut compiler = Compiler {
        lark,
        root,
        pairs,
        enforcement,
        has_references,
        names: HashMap::new(),
        undefined: Vec::new(),
        depth: 0,
    };
    let rule = compiler.value(root, Level::Call)?;
    while let Some((reference, level, name)) = compiler.undefined.pop() {
        let body = match reference {
            Some(reference) => compiler.value(target(&reference, root)?, level)?,
            None => compiler.of_types(&json!({}), level)?,
        };
        compiler.lark.define(&name, &body);
    }
    Ok(rule)
}

impl Compiler<'_, '_> {
    fn value(&mut self, schema: &Value, level: Level) -> Result<String, Error> {
        self.lark.spend(VISIT_BYTES)?;
        if self.depth == MAX_DEPTH {
            return Err(Error::Schema(format!("it is over the limit of {MAX_DEPTH} levels")));
        }
        self.depth += 1;
        let body = self.alternatives(schema, level)?;
        self.depth -= 1;
        Ok(self.lark.rule(body))
    }

    fn alternatives(&mut self, schema: &Value, level: Level) -> Result<String, Error> {
        let keywords = match schema {
            Value::Object(keywords) if !keywords.is_empty() => keywords,
            Value::Bool(false) => return Err(unsatisfiable()),
            _ => return Ok(self.later(None, level)),
        };
        if level == Level::Nested(JSON) && !self.has_references {
            return json_rule(schema.clone(), self.enforcement);
        }
        if let Some(reference) = schema["$ref"].as_str() {
            let is_limit = |name: &String| !name.starts_with('$') && !NOTES.contains(&name.as_str()) && name != "type";
            self.pass_over(keywords.keys().any(is_limit), "$ref")?;
            return Ok(self.later(Some(reference.to_owned()), level));
        }
        if let Some(parts) = schema["allOf"].as_array() {
            let merged = self.merge(keywords, "allOf", parts)?;
            return self.value(&merged, level);
        }
        for keyword in ["anyOf", "oneOf"] {
            let Some(branches) = schema[keyword].as_array() else { continue };
            let mut choices = Vec::new();
            for branch in branches.iter().filter(|branch| **branch != false) {
                let merged = self.merge(keywords, keyword, std::slice::from_ref(branch))?;
                choices.push(self.value(&merged, level)?);
            }
            return any_of(choices);
        }
        let constants = schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice));
        match constants.filter(|_| level != Level::Call) {
            Some(values) => any_of(values.iter().map(|value| self.constant(value, level)).collect()),
            None => self.of_types(schema, level),
        }
    }

    /// The name of a rule that is defined once this one is done.
    fn later(&mut self, reference: Option<String>, level: Level) -> String {
        let name = self.names.entry((reference.clone(), level)).or_insert_with(|| {
            let name = self.lark.new_name();
            self.undefined.push((reference, level, name.clone()));
            name
        });
        name.clone()
    }

    /// Adds the keywords of `parts` to those beside `keyword`. Where both set one, a part's holds.
    fn merge(&mut self, keywords: &Map<String, Value>, keyword: &str, parts: &[Value]) -> Result<Value, Error> {
        let beside = keywords.iter().filter(|(name, _)| ![keyword, "$defs", "definitions"].contains(&name.as_str()));
        let mut merged: Map<_, _> = beside.map(|(name, value)| (name.clone(), value.clone())).collect();
        for mut part in parts {
            let has_more = parts.len() > 1 || merged.contains_key("properties");
            if let Some(reference) = part["$ref"].as_str().filter(|_| has_more) {
                part = target(reference, self.root)?;
            }
            self.lark.spend(part.to_string().len())?;
            for (name, value) in part.as_object().into_iter().flatten() {
                match (name.as_str(), merged.get_mut(name), value.clone()) {
                    ("properties", Some(Value::Object(own)), Value::Object(more)) => {
                        let is_changed = more.iter().any(|(key, new)| own.get(key).is_some_and(|old| old != new));
                        own.extend(more);
                        self.pass_over(is_changed, keyword)?;
                    }
                    ("required", Some(Value::Array(own)), Value::Array(more)) => own.extend(more),
                    (_, own, value) => {
                        let is_note = NOTES.contains(&name.as_str());
                        self.pass_over(!is_note && own.is_some_and(|own| *own != value), keyword)?;
                        merged.insert(name.clone(), value);
                    }
                }
            }
        }
        let merged = Value::Object(merged);
        self.lark.spend(merged.to_string().len())?;
        Ok(merged)
    }

    fn pass_over(&self, is_unsupported: bool, keyword: &str) -> Result<(), Error> {
        if is_unsupported { self.enforcement.pass_over(keyword) } else { Ok(()) }
    }

    fn notation(&self, type_name: &str, level: Level) -> Notation {
        match (level, type_name) {
            (Level::Nested(notation), _) => notation,
            (Level::Argument, "array") => self.pairs.lists,
            (Level::Argument, "object") => self.pairs.objects,
            _ => self.pairs.arguments,
        }
    }

    fn closer(&self, level: Level) -> &'static str {
        if level == Level::Argument { self.pairs.arguments.object.after_value } else { "" }
    }

    fn constant(&self, value: &Value, level: Level) -> String {
        let notation = self.notation(type_name(value), level);
        let text = notation.write(value);
        let spelled = match notation.quote.mark() {
            Some(mark) => Vec::from_iter(text.split(mark).map(literal)).join(&format!(" {} ", self.lark.markup(mark))),
            None => literal(&text),
        };
        format!("{spelled} {}", self.lark.markup(self.closer(level)))
    }

    fn of_types(&mut self, schema: &Value, level: Level) -> Result<String, Error> {
        let names = match &schema["type"] {
            _ if level == Level::Call => vec!["object"],
            Value::String(name) => vec![name.as_str()],
            Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
            _ => TYPES.to_vec(),
        };
        let mut choices = Vec::new();
        for name in names {
            self.lark.spend(VISIT_BYTES)?;
            choices.push(self.of_type(name, schema, level)?);
        }
        any_of(choices)
    }

    fn of_type(&mut self, name: &str, schema: &Value, level: Level) -> Result<String, Error> {
        let notation = self.notation(name, level);
        let is_json = notation == JSON && !self.has_references;
        for keyword in UNSUPPORTED {
            self.pass_over(!is_json && schema.get(keyword).is_some(), keyword)?;
        }
        let closer = self.closer(level);
        let [yes, no, null] = notation.words.map(literal);
        let body = match name {
            "string" if notation.quote == Quote::Json => {
                self.as_json(name, schema, &["minLength", "maxLength", "pattern", "format"])?
            }
            "string" => return string_rule(self.lark, schema, notation.quote, closer, self.enforcement),
            "number" | "integer" => self.as_json(name, schema, &NUMBER_KEYWORDS)?,
            "boolean" => format!("{yes} | {no}"),
            "null" => null,
            "array" | "object" if is_json => {
                let mut typed = schema.clone();
                typed["type"] = name.into();
                json_rule(typed, self.enforcement)?
            }
            "array" => self.array(schema, notation)?,
            "object" => self.object(schema, notation, level)?,
            _ => return Err(Error::Schema(format!("`{name:.64}` is not a type"))),
        };
        Ok(format!("{} {}", self.lark.rule(body), self.lark.markup(closer)))
    }

    fn as_json(&self, name: &str, schema: &Value, keywords: &[&str]) -> Result<String, Error> {
        let mut own = json!({"type": name});
        for keyword in keywords {
            if let Some(value) = schema.get(keyword) {
                own[keyword] = value.clone();
            }
        }
        json_rule(own, self.enforcement)
    }

    fn array(&mut self, schema: &Value, notation: Notation) -> Result<String, Error> {
        let least = schema["minItems"].as_u64().unwrap_or(0);
        let most = if schema["items"] == false { Some(0) } else { schema["maxItems"].as_u64() };
        match most {
            Some(most) if most < least => return Err(unsatisfiable()),
            Some(0) => return Ok(literal("[]")),
            _ if least > MAX_COUNTED_ITEMS => return Err(Error::Schema("`minItems` is too large".into())),
            _ => {}
        }
        self.pass_over(schema["items"].is_array(), "items")?;
        let item = self.value(&schema["items"], Level::Nested(notation))?;
        let most_more = most.map_or(String::new(), |most| (most.min(MAX_COUNTED_ITEMS) - 1).to_string());
        let more = match most {
            Some(1) => String::new(),
            _ => format!("({} {item}){{{},{most_more}}}", literal(notation.object.separator), least.saturating_sub(1)),
        };
        Ok(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// The keys come in the template's order, and those that the schema does not list come last.
    fn object(&mut self, schema: &Value, notation: Notation, level: Level) -> Result<String, Error> {
        let inner = if level == Level::Call { Level::Argument } else { Level::Nested(notation) };
        let required: Vec<_> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
        let others = &schema["additionalProperties"];
        let has_others = if others.is_null() { !schema["properties"].is_object() } else { *others != false };
        for key in &required {
            properties.entry(*key).or_insert_with(|| others.clone());
        }
        properties.retain(|key, property| *property != false || required.contains(&key.as_str()));
        self.lark.spend(schema.to_string().len())?;

        let key_quote = if notation.quotes_keys { notation.quote } else { Quote::Bare };
        let frame = notation.object;
        let separator = literal(frame.separator);
        let entry = |compiler: &mut Self, key: &str, schema: &Value| {
            let value = compiler.value(schema, inner)?;
            let lark = &mut compiler.lark;
            let body = format!("{} {key} {} {value}", lark.markup(frame.before_key), lark.markup(frame.after_key));
            Ok::<_, Error>(lark.rule(body))
        };
        // The entries from some key on, where one came before them and where none did.
        let mut rest = literal("");
        let mut first = literal("");
        if has_others {
            let listed = Vec::from_iter(properties.keys().map(|key| literal(key)).chain([literal("")])).join(" | ");
            let listed = self.lark.terminal(&listed);
            let key = self.lark.terminal(&format!("{OTHER_KEY} & ~{listed}"));
            let key = self.lark.terminal(&quoted(&key, key_quote));
            let other = entry(self, &key, others)?;
            rest = self.lark.rule(format!("({separator} {other})*"));
            first = self.lark.rule(format!("({other} {rest})?"));
        }
        for (key, property) in notation.in_order(&properties).into_iter().rev() {
            let this = entry(self, &literal(&key_quote.write(key)), property)?;
            if required.contains(&key.as_str()) {
                first = self.lark.rule(format!("{this} {rest}"));
                rest = self.lark.rule(format!("{separator} {first}"));
            } else {
                first = self.lark.rule(format!("{this} {rest} | {first}"));
                rest = self.lark.rule(format!("{separator} {this} {rest} | {rest}"));
            }
        }
        Ok(format!("{} {first} {}", self.lark.markup(frame.open), self.lark.markup(frame.close)))
    }
}

fn target<'a>(reference: &str, root: &'a Value) -> Result<&'a Value, Error> {
    referred(reference, root).ok_or_else(|| Error::Schema(format!("`{reference:.100}` refers to nothing in it")))
}

fn any_of(choices: Vec<String>) -> Result<String, Error> {
    if choices.is_empty() { Err(unsatisfiable()) } else { Ok(choices.join(" | ")) }
}

fn unsatisfiable() -> Error {
    Error::Schema("nothing satisfies it".into())
}
