//! The server's readers of bodies. It is a program, so they are compiled here again.

#![allow(dead_code, reason = "the server uses the rest")]

#[path = "../../daemon/server/src/http/anthropic/conversation.rs"]
pub mod anthropic;
#[path = "../../daemon/server/src/http/error.rs"]
mod error;
#[path = "../../daemon/server/src/http/fields.rs"]
mod fields;
#[path = "../../daemon/server/src/http/openai/conversation.rs"]
pub mod openai;
#[path = "../../daemon/server/src/http/options.rs"]
mod options;

pub use self::error::{ApiError, Result};
pub use self::fields::Fields;
pub use self::options::Options;
