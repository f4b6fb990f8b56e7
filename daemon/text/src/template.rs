//! One chat template, rendered as transformers renders it.
//!
//! Control tokens are marked in the template's source, and only marked ones count in its output. So nothing that a
//! user sends can become one, however the template joins, trims or quotes it.

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;
use serde_json::{Map, Value as Json};

use crate::files::{Settings, TemplateFile};
use crate::tokenizer::Tokenizer;
use crate::{Error, python};

const NAME: &str = "chat_template";
/// Variables that other fields of a request set.
const RESERVED: [&str; 5] = ["messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"];

pub struct Template {
    environment: Environment<'static>,
    mark: String,
    pub reads_clock: bool,
}

impl Template {
    pub fn new(source: &TemplateFile, settings: &Settings, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let compile = || -> Result<_, Box<dyn std::error::Error>> {
            // Jinja reads every kind of line end as a newline.
            let text = tokenizer.marked(&source.text.replace("\r\n", "\n").replace('\r', "\n"));
            // Generation tags only tell training which tokens are the assistant's. An empty `with` has their scope.
            let text = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?.replace_all(&text, "${1}with${2}");
            // Some templates build a control token around the role, which is never a user's text.
            let role_token = Regex::new(r#"<\|(?:['"]\s*[+~]|\{\{-?)\s*[\w.\['"]*role"#)?;
            let text = role_token.replace_all(&text, format!("{}$0", tokenizer.mark()));

            let mut environment = python::environment()?;
            environment.add_template_owned(NAME, text.into_owned())?;
            for (name, token) in settings.named_tokens() {
                environment.add_global(name.to_owned(), tokenizer.marked(token));
            }
            Ok(Self { environment, mark: tokenizer.mark().to_owned(), reads_clock: source.text.contains(python::NOW) })
        };
        compile().map_err(|cause| Error::file(&source.path, cause))
    }

    pub fn render(
        &self,
        messages: &[Json],
        tools: Option<&[Json]>,
        add_generation_prompt: bool,
        kwargs: &Map<String, Json>,
    ) -> Result<String, Error> {
        if let Some(name) = RESERVED.iter().find(|name| kwargs.contains_key(**name)) {
            return Err(Error::invalid(format!("`chat_template_kwargs` may not set `{name}`")));
        }
        let own = [
            ("messages", Value::from(Serde(messages))),
            ("tools", Value::from(Serde(tools))),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ];
        let kwargs = kwargs.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let variables = Value::from_pairs(own.into_iter().chain(kwargs));
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(|error| {
            let cause = match (error.kind(), error.detail()) {
                (ErrorKind::OutOfFuel, _) => "it is too large to render".to_owned(),
                (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
                _ => error.to_string(),
            };
            Error::Template(cause.replace(&self.mark, ""))
        })
    }

    /// Renders with no variables of a user's and no marks, to learn how the template behaves. Empty if it raises.
    pub fn probe(&self, messages: &[Json], tools: Option<&[Json]>, add_generation_prompt: bool) -> String {
        self.render(messages, tools, add_generation_prompt, &Map::new()).unwrap_or_default().replace(&self.mark, "")
    }
}
