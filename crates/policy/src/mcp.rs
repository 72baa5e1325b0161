//! The MCP servers that `config.toml` names, and the grants of their tools.

use std::fmt;

use gabion_base::{Error, Result, text};

use crate::settings::Settings;

/// The table of `config.toml`.
pub const SECTION: &str = "mcp-servers";
/// Between a server's name and its tool's, in the name that an agent sees.
pub const SEPARATOR: &str = "__";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub name: String,
    pub command: Vec<String>,
    pub settings: Settings,
}

impl Settings {
    /// Those of which `--mcp` grants any tool.
    pub fn granted_servers(&self) -> impl Iterator<Item = &Server> {
        self.mcp_servers.iter().filter(|server| self.mcp.iter().any(|grant| grant.server == server.name))
    }
}

/// `SERVER[:TOOL]`, where the tool's name may end in `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub server: String,
    tools: String,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_plain && name.len() <= 24 && name.starts_with(|first: char| first.is_ascii_alphanumeric()))
        .then_some(())
        .ok_or_else(|| {
            Error::new(format!("`{}` is not the name of an MCP server", text::escape(name)))
                .fix("use up to 24 letters, digits and hyphens")
        })
}

impl Grant {
    pub fn parse(value: &str) -> Result<Self> {
        let (server, tools) = value.split_once(':').unwrap_or((value, "*"));
        check_name(server)?;
        let start = tools.strip_suffix('*').unwrap_or(tools);
        if tools.is_empty()
            || !start.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte))
        {
            return Err(Error::new(format!("`{}` names no tool", text::escape(value)))
                .fix("write SERVER, SERVER:TOOL or SERVER:START*, once for each tool"));
        }
        Ok(Self { server: server.to_owned(), tools: tools.to_owned() })
    }

    pub fn covers(&self, server: &str, tool: &str) -> bool {
        self.server == server
            && self.tools.strip_suffix('*').map_or(self.tools == tool, |start| tool.starts_with(start))
    }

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
