//! How a model calls tools, told without its weights.

use std::fmt;
use std::path::Path;

use serde_json::json;

use crate::Error;
use crate::files::Settings;
use crate::probe::Probe;
use crate::syntax::{Call, CallSyntax, SAMPLE_ID};
use crate::syntaxes::TAGGED;
use crate::template::Template;
use crate::tokenizer::Tokenizer;

/// `Display` shows it to a person.
pub struct ToolSyntax {
    has_template: bool,
    own: Option<&'static CallSyntax>,
}

/// Fails if the tokenizer or a template cannot be used.
pub fn tool_syntax(folder: &Path, takes_images: bool) -> Result<ToolSyntax, Error> {
    let settings = Settings::load(folder)?;
    let tokenizer = Tokenizer::load(folder, &settings, &[])?;
    let mut syntax = ToolSyntax { has_template: false, own: None };
    // The template for tools, if there is one, comes last.
    for source in settings.templates(takes_images)?.into_iter().flatten() {
        let template = Template::new(&source, &settings, &tokenizer)?;
        syntax = ToolSyntax { has_template: true, own: Probe::new(&template).call_syntax() };
    }
    Ok(syntax)
}

impl fmt::Display for ToolSyntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.own {
            Some(syntax) => f.write_str(&example(syntax)),
            None if self.has_template => {
                write!(f, "none that kvlodge knows, so the system message teaches {}", example(&TAGGED))
            }
            None => f.write_str("none: with no chat template, it takes raw prompts only"),
        }
    }
}

/// On one line. Where the arguments are not JSON, one of them shows how they are written.
fn example(syntax: &CallSyntax) -> String {
    let arguments = if matches!(syntax.call, Call::Pairs(_)) { json!({"x": "text"}) } else { json!({}) };
    syntax.write(syntax.opener, &[("f", arguments)]).replace('\n', "").replace(SAMPLE_ID, "id").trim().to_owned()
}
