//! The decoder against its references, and against itself.

mod common;
mod families;
mod files;
mod generated;
mod real;
mod same_answer;
