//! `mcp`: offers sandboxes as tools, or with `--server` runs one MCP server in a sandbox.

use gabion_base::Result;
use gabion_engine::EXTENSIONS;
use gabion_engine::server_named;
use gabion_engine::{Afterwards, Run, SandboxOptions};
use gabion_mcp::Options;
use gabion_policy::Key;
use gabion_store::Store;

use super::summary;
use crate::arguments;
use crate::attach::{self, Attachment};
use crate::progress::ImageProgress;

pub fn mcp(store: Store, arguments: arguments::Mcp) -> Result<u8> {
    let arguments::Mcp { allow_apply, sandbox, max_sandboxes, server, policy } = arguments;
    if let Some(name) = server {
        return run_server(&store, &name);
    }
    let options =
        Options { selection: policy.into(), may_apply: allow_apply, user_sandboxes: sandbox, max_sandboxes };
    gabion_mcp::serve_stdio(store, options, summary::warn_about_settings)?;
    Ok(0)
}

/// Runs a server of `config.toml` in a sandbox of its own, on this process's streams. Returns its exit status.
fn run_server(store: &Store, name: &str) -> Result<u8> {
    let flags = vec![(Key::Timeout, "0".to_owned())];
    let selection = SandboxOptions { mcp_server: Some(name.to_owned()), flags, ..SandboxOptions::default() };
    let (config, past) =
        gabion_engine::prepare(store, EXTENSIONS, selection, None, &ImageProgress { is_quiet: true })?;
    summary::warn_about_settings(&config);
    let words = server_named(&config.settings.mcp_servers, name)?.command.iter().map(Into::into).collect();
    let attachment = Attachment::without_terminal();
    let unique = gabion_base::digest(gabion_store::unique_id().as_bytes());
    let run = Run {
        memory: None,
        command: config.command(Some("".into()), words)?,
        config,
        name: Some(format!("mcp-{name}-{}", &unique[..6])),
        directory: None,
        stdio: attachment.stdio(),
        is_input_null: attach::is_input_null(),
        afterwards: Afterwards::Remove,
        past,
    };
    let supervisor = gabion_engine::start(store, &run)?;
    let ended = attachment.relay(supervisor, |_| {})?.summary;
    summary::print_for_exec(&ended, false);
    Ok(ended.code)
}
