//! `mcp`: offers sandboxes as tools, or with `--server` runs one MCP server in a sandbox.

use gabion_base::Result;
use gabion_engine::{EXTENSIONS, Run, mcp_server};
use gabion_mcp::Options;
use gabion_store::Store;

use super::summary;
use crate::arguments;
use crate::attach::{self, Attachment};
use crate::frontend::TerminalFrontend;
use crate::say;

pub fn mcp(store: Store, arguments: arguments::Mcp) -> Result<u8> {
    let arguments::Mcp { allow_apply, sandbox, max_sandboxes, server, policy } = arguments;
    if let Some(name) = server {
        return run_server(&store, &name);
    }
    let options =
        Options { selection: policy.into(), may_apply: allow_apply, user_sandboxes: sandbox, max_sandboxes };
    gabion_mcp::serve_stdio(store, options, say::warn_about_settings)?;
    Ok(0)
}

/// Runs a server of `config.toml` in a sandbox of its own, on this process's streams. Returns its exit status.
fn run_server(store: &Store, name: &str) -> Result<u8> {
    let on_pipes = mcp_server::prepare(store, EXTENSIONS, name, &TerminalFrontend::default())?;
    let attachment = Attachment::without_terminal();
    let run = Run { stdio: attachment.stdio(), is_input_null: attach::is_input_null(), ..on_pipes };
    let supervisor = gabion_engine::start(store, &run)?;
    let ended = attachment.relay(supervisor, |_| {})?.summary;
    summary::print_for_exec(&ended, false);
    Ok(ended.code)
}
