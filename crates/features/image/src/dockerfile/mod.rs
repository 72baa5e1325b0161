//! Reads Dockerfiles, and carries out the instructions that run no command.
//!
//! A whole build needs sandboxes, so the engine drives that.

mod copy;
mod ignore;
mod instruction;
mod mode;
mod parse;
mod settings;
mod source;
mod words;

pub use copy::{CopyInput, CopyStep};
pub use ignore::Ignore;
pub use instruction::{HereDocument, Instruction, Keyword, parse_boolean};
pub use mode::parse_mode;
pub use parse::{Dockerfile, Stage, SyntaxError};
pub use settings::assignments;
pub use source::CopySource;
pub use words::{Variables, split};
