//! How a model calls tools, told without its weights.

use std::fmt;
use std::path::Path;

use crate::Error;
use crate::files::Settings;
use crate::probe::Probe;
use crate::style::CallFormat;
use crate::template::Template;
use crate::tokenizer::Tokenizer;

/// `Display` shows it to a person.
pub struct ToolSyntax {
    has_template: bool,
    own_format: Option<CallFormat>,
}

/// Fails if the tokenizer or a template cannot be used.
pub fn tool_syntax(folder: &Path, takes_images: bool) -> Result<ToolSyntax, Error> {
    let settings = Settings::load(folder)?;
    let tokenizer = Tokenizer::load(folder, &settings, &[])?;
    let mut syntax = ToolSyntax { has_template: false, own_format: None };
    // The template for tools, if there is one, comes last.
    for source in settings.templates(takes_images)?.into_iter().flatten() {
        let template = Template::new(&source, &settings, &tokenizer)?;
        syntax = ToolSyntax { has_template: true, own_format: Probe::new(&template).call_format() };
    }
    Ok(syntax)
}

impl fmt::Display for ToolSyntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.own_format {
            Some(format) => f.write_str(example(format)),
            None if self.has_template => {
                write!(f, "none that kvlodge knows, so the system message teaches {}", example(CallFormat::Tagged))
            }
            None => f.write_str("none: with no chat template, it takes raw prompts only"),
        }
    }
}

fn example(format: CallFormat) -> &'static str {
    match format {
        CallFormat::Tagged => r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#,
        CallFormat::Bare => r#"{"name": "f", "parameters": {}}"#,
        CallFormat::Listed => r#"[TOOL_CALLS][{"name": "f", "arguments": {}}]"#,
        CallFormat::Named { with_id: false } => "[TOOL_CALLS]f[ARGS]{}",
        CallFormat::Named { with_id: true } => "[TOOL_CALLS]f[CALL_ID]id[ARGS]{}",
    }
}
