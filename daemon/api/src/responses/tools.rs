//! Turns a request's tools into the flat list of functions that chat templates know, and remembers the way back.

use std::collections::{HashMap, HashSet};

use kvlodge_text::{Tool, ToolChoice, parse_json};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{ApiError, Fields, Result};

/// A custom tool takes free text, which the model writes as this one argument.
const CUSTOM_ARGUMENT: &str = "input";
/// Each of a namespace's tools repeats its name.
const MAX_NAMESPACE_BYTES: usize = 128;

#[derive(Deserialize)]
pub struct SentTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
    format: Option<CustomFormat>,
    tools: Option<Vec<SentTool>>,
}

#[derive(Deserialize)]
struct CustomFormat {
    syntax: Option<String>,
    definition: Option<String>,
}

#[derive(Deserialize)]
struct SentChoice {
    r#type: String,
    name: Option<String>,
    namespace: Option<String>,
    mode: Option<String>,
    tools: Option<Vec<SentChoice>>,
}

/// A tool as the client knows it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Callee {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// By the name that the model knows.
pub type Callees = HashMap<String, Callee>;

#[derive(Default)]
pub struct Tools {
    functions: Vec<Tool>,
    callees: Callees,
    has_hosted: bool,
}

/// Every other type of tool is one that OpenAI defines, and that has no name of its own.
pub fn is_callable(kind: &str) -> bool {
    matches!(kind, "function" | "custom" | "namespace")
}

pub fn joined_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) if !namespace.is_empty() => format!("{namespace}__{name}"),
        _ => name.to_owned(),
    }
}

pub fn custom_arguments(input: &str) -> String {
    json!({CUSTOM_ARGUMENT: input}).to_string()
}

/// Arguments that were cut short, or that lack the input, are given as the model wrote them.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = parse_json(arguments).unwrap_or_default();
    parsed[CUSTOM_ARGUMENT].as_str().unwrap_or(arguments).to_owned()
}

impl Tools {
    pub fn add(&mut self, tools: Vec<SentTool>, field: &str) -> Result<()> {
        for (index, tool) in tools.into_iter().enumerate() {
            let field = format!("{field}[{index}]");
            if tool.r#type == "namespace" {
                self.add_namespace(tool, &field)?;
            } else if is_callable(&tool.r#type) || tool.name.is_some() {
                self.add_function(tool, None, &field)?;
            } else {
                self.has_hosted = true;
            }
        }
        Ok(())
    }

    fn add_namespace(&mut self, sent: SentTool, field: &str) -> Result<()> {
        let name = sent.name.ok_or_else(|| required(field, "name"))?;
        if name.len() > MAX_NAMESPACE_BYTES {
            let problem = format!("it is over the limit of {MAX_NAMESPACE_BYTES} bytes");
            return Err(ApiError::invalid(&format!("{field}.name"), problem));
        }
        let mut about = sent.description.filter(|text| !text.is_empty());
        for (index, mut tool) in sent.tools.ok_or_else(|| required(field, "tools"))?.into_iter().enumerate() {
            // The model reads it once, ahead of the first tool's.
            if let Some(about) = about.take() {
                tool.description = Some(tool.description.map_or(about.clone(), |own| format!("{about}\n\n{own}")));
            }
            self.add_function(tool, Some(&name), &format!("{field}.tools[{index}]"))?;
        }
        Ok(())
    }

    fn add_function(&mut self, sent: SentTool, namespace: Option<&str>, field: &str) -> Result<()> {
        let is_custom = match sent.r#type.as_str() {
            "function" => false,
            "custom" => true,
            other => return Err(ApiError::unsupported(&format!("{field}.type"), &format!("`{other}`"))),
        };
        let own_name = sent.name.ok_or_else(|| required(field, "name"))?;
        let name = joined_name(namespace, &own_name);
        let callee = Callee { name: own_name, namespace: namespace.map(str::to_owned), is_custom };
        let known = self.callees.insert(name.clone(), callee.clone());
        if known.is_some_and(|known| known != callee) {
            return Err(ApiError::invalid(field, format!("the model would know another tool as `{name:.300}` too")));
        }
        let parameters = if is_custom { Some(custom_schema(sent.format)) } else { sent.parameters.map(Value::Object) };
        let strict = sent.strict == Some(true);
        self.functions.push(Tool { name, description: sent.description, parameters, strict });
        Ok(())
    }

    /// Drops the tools that the choice does not allow.
    pub fn choose(&mut self, fields: &Fields) -> Result<ToolChoice> {
        if !fields.raw("tool_choice").starts_with('{') {
            return self.mode(fields.get::<String>("tool_choice")?.as_deref());
        }
        let choice: SentChoice = fields.require("tool_choice")?;
        match choice.r#type.as_str() {
            "function" | "custom" => self.named(&choice).map(ToolChoice::Named),
            "allowed_tools" => {
                self.allow(&choice.tools.ok_or_else(|| required("tool_choice", "tools"))?);
                self.mode(choice.mode.as_deref())
            }
            other => Err(ApiError::unsupported("tool_choice", &format!("forcing a tool of type `{other}`"))),
        }
    }

    fn mode(&self, mode: Option<&str>) -> Result<ToolChoice> {
        match mode {
            None | Some("auto") => Ok(ToolChoice::Auto),
            Some("none") => Ok(ToolChoice::None),
            Some("required") if self.functions.is_empty() && self.has_hosted => {
                Err(ApiError::unsupported("tool_choice", "forcing a hosted tool"))
            }
            Some("required") => Ok(ToolChoice::Required),
            Some(_) => Err(ApiError::invalid("tool_choice", "it must be `auto`, `none`, `required` or an object")),
        }
    }

    /// OpenAI's choice has no namespace, so a name that no tool outside one has stands for the first inside one.
    fn named(&self, choice: &SentChoice) -> Result<String> {
        let own_name = choice.name.as_deref().ok_or_else(|| required("tool_choice", "name"))?;
        let name = joined_name(choice.namespace.as_deref(), own_name);
        if self.callees.contains_key(&name) {
            return Ok(name);
        }
        let inside = self.functions.iter().find(|tool| self.callees[&tool.name].name == name);
        Ok(inside.map_or(name, |tool| tool.name.clone()))
    }

    fn allow(&mut self, allowed: &[SentChoice]) {
        let mut namespaces = HashSet::new();
        let mut names = HashSet::new();
        for SentChoice { r#type, name, namespace, .. } in allowed {
            let Some(name) = name else { continue };
            if r#type == "namespace" {
                namespaces.insert(name);
            } else {
                names.insert(joined_name(namespace.as_deref(), name));
            }
        }
        self.functions.retain(|tool| {
            let Callee { name, namespace, .. } = &self.callees[&tool.name];
            let is_named = names.contains(&tool.name) || names.contains(name);
            is_named || namespace.as_ref().is_some_and(|namespace| namespaces.contains(namespace))
        });
    }

    /// Of a tool that was given again, the last definition holds.
    pub fn finish(mut self) -> (Vec<Tool>, Callees) {
        let mut seen = HashSet::new();
        self.functions.reverse();
        self.functions.retain(|tool| seen.insert(tool.name.clone()));
        self.functions.reverse();
        (self.functions, self.callees)
    }
}

/// The model is shown the input's grammar, but not held to it.
fn custom_schema(format: Option<CustomFormat>) -> Value {
    let mut input = json!({"type": "string"});
    if let Some(CustomFormat { syntax: Some(syntax), definition: Some(definition) }) = format {
        input["description"] = format!("Must match this {syntax} grammar:\n{definition}").into();
    }
    json!({
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: input},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": false,
    })
}

fn required(field: &str, name: &str) -> ApiError {
    ApiError::invalid(&format!("{field}.{name}"), "this field is required")
}
