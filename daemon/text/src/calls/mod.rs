//! Reads one tool call, in any syntax. Once its name is known, its arguments are passed on as JSON while they come.

mod finder;
mod json;
mod literal;
mod pairs;
mod quoted;
mod tags;
mod types;

use std::collections::HashMap;

pub use finder::{Finder, Symbol};
use json::JsonCall;
use pairs::PairsCall;
use types::ArgumentTypes;

use crate::Tool;
use crate::notation::Quote;
use crate::syntax::{Call, CallSyntax};

/// The calls that one answer may have.
pub struct CallRules {
    pub syntax: &'static CallSyntax,
    pub single: bool,
    pub only_at_start: bool,
    /// A grammar holds the model to the syntax.
    is_forced: bool,
    /// By the tool's name.
    tools: HashMap<String, ArgumentTypes>,
}

impl CallRules {
    pub fn new(
        syntax: &'static CallSyntax,
        tools: &[&Tool],
        single: bool,
        only_at_start: bool,
        is_forced: bool,
    ) -> Self {
        let needs_types = matches!(syntax.call, Call::Pairs(pairs) if pairs.arguments.quote == Quote::Bare);
        let types = |tool: &Tool| tool.parameters.as_ref().filter(|_| needs_types).map(ArgumentTypes::of);
        let tools = tools.iter().rev().map(|tool| (tool.name.clone(), types(tool).unwrap_or_default())).collect();
        Self { syntax, single, only_at_start, is_forced, tools }
    }
}

/// What one character brought.
#[derive(Default)]
pub struct Scanned {
    pub name: Option<String>,
    pub arguments: String,
    pub ended: bool,
    /// What was read past the call's end.
    pub rest: String,
    /// All that was read, which has turned out to be content.
    pub not_a_call: Option<String>,
}

pub enum CallScanner {
    Json(JsonCall),
    Pairs(Box<PairsCall>),
}

impl CallScanner {
    /// `lead` is what came before the call, and is content too if this is no call.
    pub fn new(lead: String, syntax: &CallSyntax) -> Self {
        match syntax.call {
            Call::Object { .. } | Call::Named { .. } => Self::Json(JsonCall::new(lead, None)),
            Call::Pairs(pairs) => Self::Pairs(Box::new(PairsCall::new(lead, pairs))),
        }
    }

    /// For a call of which only the arguments are still to come, as a JSON object.
    pub fn of_arguments(name: &str) -> Self {
        Self::Json(JsonCall::new(String::new(), Some(name.to_owned())))
    }

    pub fn take(&mut self, symbol: Symbol, rules: &CallRules) -> Scanned {
        match self {
            Self::Json(call) => call.take(symbol.character, rules),
            Self::Pairs(call) => call.take(symbol, rules),
        }
    }

    pub fn may_be_call(&self, rules: &CallRules) -> bool {
        match self {
            Self::Json(call) => call.may_be_call(rules),
            Self::Pairs(_) => true,
        }
    }

    /// The text of a call that ends before its name is known.
    pub fn unread(self) -> String {
        match self {
            Self::Json(call) => call.unread(),
            Self::Pairs(call) => call.unread(),
        }
    }
}

/// Adds to the inside of a JSON string.
fn push_escaped(json: &mut String, text: &str) {
    let quoted = Quote::Json.write(text);
    *json += &quoted[1..quoted.len() - 1];
}
