//! What is wrong with a resource, and where.

use std::fmt;
use std::path::PathBuf;

/// Never holds a key, a salt or a prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problem {
    pub file: Option<PathBuf>,
    /// The kind and name of the resource at fault.
    pub object: Option<(&'static str, String)>,
    /// A path such as `spec.tenants[0].ttl`. Empty when no one field is at fault.
    pub field: String,
    pub message: String,
}

impl Problem {
    pub(crate) fn at(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into(), ..Self::default() }
    }

    pub(crate) fn of(self, kind: &'static str, name: &str) -> Self {
        Self { object: Some((kind, name.to_owned())), ..self }
    }

    pub fn concerns(&self, kind: &str) -> bool {
        self.object.as_ref().is_some_and(|object| object.0 == kind)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{}: ", file.display())?;
        }
        if let Some((kind, name)) = &self.object {
            write!(f, "{kind} {name}: ")?;
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}
