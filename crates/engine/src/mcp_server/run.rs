//! Describes the sandbox of an MCP server.

use gabion_base::Result;
use gabion_guest::protocol::Stdio;
use gabion_image_library::NoProgress;
use gabion_policy::Key;
use gabion_sandbox::config::{Extensions, SandboxOptions, server_named};
use gabion_sandbox::supervisor::{Afterwards, Run};
use gabion_store::Store;

use crate::operation::Frontend;
use crate::{new_sandbox, report};

/// Prepares the sandbox for the server that has this name in `config.toml`, with a pipe for each of its streams. The project is
/// the current directory.
pub fn prepare(
    store: &Store,
    extensions: &'static dyn Extensions,
    name: &str,
    frontend: &dyn Frontend,
) -> Result<Run> {
    let flags = vec![(Key::Timeout, "0".to_owned())];
    let options = SandboxOptions { mcp_server: Some(name.to_owned()), flags, ..SandboxOptions::default() };
    let (config, past) = new_sandbox::prepare(store, extensions, options, None, &NoProgress)?;
    for warning in report::settings_warnings(&config) {
        frontend.notice(warning);
    }
    let words = server_named(&config.settings.mcp_servers, name)?.command.iter().map(Into::into).collect();
    let unique = gabion_base::digest(gabion_store::unique_id().as_bytes());
    Ok(Run {
        memory: None,
        command: config.command(Some("".into()), words)?,
        config,
        name: Some(format!("mcp-{name}-{}", &unique[..6])),
        directory: None,
        stdio: Stdio::default(),
        is_input_null: false,
        afterwards: Afterwards::Remove,
        past,
    })
}
