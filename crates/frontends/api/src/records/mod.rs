//! What the server stores of sandboxes and templates, and the tables that records are kept in.

pub mod json_table;
pub mod notes;
pub mod template;
