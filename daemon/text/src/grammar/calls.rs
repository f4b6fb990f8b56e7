//! The rules of forced calls. They are spelled as the template spells them, so that they stay cached when they are
//! sent back.

use super::lark::{Lark, literal};
use super::values::arguments_rule;
use crate::calls::CallRules;
use crate::schema::{Enforcement, Schemas, arguments_schema};
use crate::syntax::{CALL_ID, Call, CallSyntax, Layout, SAMPLE_ID};
use crate::{Error, Tool};

/// `unless_strict` is for the tools without `strict`.
pub fn calls_rule(
    lark: &mut Lark,
    schemas: &mut Schemas,
    rules: &CallRules,
    tools: &[&Tool],
    unless_strict: Enforcement,
) -> Result<String, Error> {
    let CallSyntax { opener, closer, padding, separator, layout, call, .. } = *rules.syntax;
    let mut each = Vec::new();
    for tool in tools {
        if let Some(character) = tool.name.chars().find(|&character| rules.syntax.ends_name(character)) {
            return Err(Error::invalid(format!(
                "the tool `{}` cannot be forced: `{character}` ends a name in this model's calls",
                tool.name
            )));
        }
        let enforcement = if tool.strict { Enforcement::Strict } else { unless_strict };
        each.push(call_rule(lark, schemas, call, tool, enforcement)?);
    }
    let one = lark.rule(each.join(" | "));
    let open = lark.markup(&format!("{opener}{padding}"));
    let close = lark.markup(&format!("{padding}{closer}"));
    let repeated = |item: &str| match rules.single {
        true => item.to_owned(),
        false => format!("{item} ({} {item})*", literal(separator)),
    };
    let all = match layout {
        // Some templates end the last call as they end the others.
        Layout::Each if !rules.single && !separator.is_empty() && matches!(call, Call::Pairs(_)) => {
            format!("{} {}?", repeated(&format!("{open} {one} {close}")), literal(separator))
        }
        Layout::Each => repeated(&format!("{open} {one} {close}")),
        // Mistral 7B writes a space before the list, and Nemo does not.
        Layout::List if rules.syntax.needs_short_ids => format!(r#"{open} " "? "[" {} "]" {close}"#, repeated(&one)),
        Layout::List => format!(r#"{open} "[" {} "]" {close}"#, repeated(&one)),
        // These templates take one call a turn.
        Layout::Alone => one,
        Layout::Message => format!("{open} {one}"),
    };
    Ok(lark.rule(all))
}

fn call_rule(
    lark: &mut Lark,
    schemas: &mut Schemas,
    call: Call,
    tool: &Tool,
    enforcement: Enforcement,
) -> Result<String, Error> {
    let schema = arguments_schema(tool);
    let name = &tool.name;
    Ok(match call {
        Call::Object { arguments_key } => {
            let head = literal(&format!(r#"{{"name": "{name}", "{arguments_key}": "#));
            format!(r#"{head} {} "}}""#, lark.rule(schemas.rule(schema, enforcement)?))
        }
        Call::Named { has_id, before_arguments } => {
            let id = has_id.then(|| format!("{} /[a-zA-Z0-9]{{{}}}/", lark.markup(CALL_ID), SAMPLE_ID.len()));
            let arguments = lark.rule(schemas.rule(schema, enforcement)?);
            format!("{} {} {} {arguments}", literal(name), id.unwrap_or_default(), lark.markup(before_arguments))
        }
        Call::Pairs(pairs) => {
            let arguments = arguments_rule(lark, &schemas.prepare(schema, enforcement)?, pairs, enforcement)?;
            format!("{} {} {arguments}", lark.markup(pairs.before_name), literal(name))
        }
    })
}
