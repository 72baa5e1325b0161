//! The names of MCP servers, and the grants of their tools.

use std::fmt;

use gabion_base::{Error, Result, text};

/// The table of `config.toml` that lists the servers.
pub const SECTION: &str = "mcp-servers";
/// The text between a server's name and its tool's, in the name that an agent sees.
pub const SEPARATOR: &str = "__";

/// Permission to call a server's tools, written `SERVER[:TOOL]`. The tool's name may end in `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub server: String,
    tools: String,
}

/// Fails unless `name` is a valid name for a server.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_valid = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && name.len() <= 24
        && name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !is_valid {
        return Err(Error::new(format!("`{}` is not the name of an MCP server", text::escape(name)))
            .fix("use up to 24 letters, digits and hyphens"));
    }
    Ok(())
}

impl Grant {
    pub fn parse(value: &str) -> Result<Self> {
        let (server, tools) = value.split_once(':').unwrap_or((value, "*"));
        check_name(server)?;
        let prefix = tools.strip_suffix('*').unwrap_or(tools);
        if tools.is_empty()
            || !prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte))
        {
            return Err(Error::new(format!("`{}` names no tool", text::escape(value)))
                .fix("write SERVER, SERVER:TOOL or SERVER:START*, once for each tool"));
        }
        Ok(Self { server: server.to_owned(), tools: tools.to_owned() })
    }

    /// Whether this grant allows calls to a tool.
    pub fn covers(&self, server: &str, tool: &str) -> bool {
        let matches_tool = match self.tools.strip_suffix('*') {
            Some(prefix) => tool.starts_with(prefix),
            None => self.tools == tool,
        };
        self.server == server && matches_tool
    }

    /// Whether this grant allows every tool that `other` does.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.covers(&other.server, &other.tools)
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tools == "*" {
            out.write_str(&self.server)
        } else {
            write!(out, "{}:{}", self.server, self.tools)
        }
    }
}
