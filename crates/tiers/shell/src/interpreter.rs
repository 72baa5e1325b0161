//! Builds bashkit's interpreter for one command, with its limits, its network and its hooks.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bashkit::hooks::{HookAction, ToolEvent};
use bashkit::{Bash, ExecutionLimits, HttpLimits, MemoryLimits, NetworkAllowlist, SessionLimits};
use gabion_base::text;
use gabion_light::{Command, Process, http};

use crate::files::ShellFiles;
use crate::limits::{MAX_SCRIPT_SIZE, NO_TIMEOUT};
use crate::refusals::Refusals;
use crate::{missing, network, options, tools};

/// The commands that are not logged. Bash has them built in, so no other tier logs them.
const UNLOGGED: &str = ". : [ alias break builtin cd command continue declare dirs echo eval exec exit export false \
    getopts hash kill let local mapfile popd printf pushd pwd read readarray readonly return set shift shopt source \
    test trap true type typeset umask unalias unset wait";

/// The flags that the interpreter's hooks share with the code that runs its scripts.
#[derive(Default)]
pub struct HookFlags {
    /// The next tool may be the command line itself, which has been logged already.
    pub is_logged: AtomicBool,
    /// The script has called `exit`.
    pub has_exited: AtomicBool,
}

/// Returns an interpreter that starts in `command`'s directory, with its environment.
pub fn build(
    process: &Arc<Process>,
    command: &Command,
    files: Arc<ShellFiles>,
    refusals: Arc<Refusals>,
    flags: Arc<HookFlags>,
) -> Bash {
    let config = &process.sandbox.config;
    let hook = ToolHook {
        process: process.clone(),
        command_line: command.argv.clone(),
        refusals,
        flags: flags.clone(),
    };
    let memory_limits = MemoryLimits {
        max_total_variable_bytes: config.memory as usize,
        max_array_entries: config.memory as usize,
        ..MemoryLimits::default()
    };
    let mut builder = tools::add(Bash::builder(), process)
        .builtin_filter(options::is_known_tool)
        .fs(files)
        .cwd(&command.directory)
        .username(&config.user)
        .hostname(&config.name)
        .limits(execution_limits(config.memory))
        .memory_limits(memory_limits)
        .session_limits(SessionLimits::unlimited())
        // The gateway decides on each connection, so bashkit refuses none.
        .network(NetworkAllowlist::allow_all().block_private_ips(false))
        .http_limits(
            HttpLimits::default().timeout(Duration::from_secs(600)).max_response_bytes(http::MAX_REPLY_SIZE),
        )
        .http_transport(Arc::new(network::GatewayTransport(process.clone())))
        .command_resolver(Arc::new(missing::MissingCommands))
        .on_exit(Box::new(move |exit| {
            flags.has_exited.store(true, Ordering::Relaxed);
            HookAction::Continue(exit)
        }))
        .before_tool(Box::new(move |tool| hook.before_tool(tool)));
    for (name, value) in command.environment.iter().filter_map(|entry| text::assignment(entry)) {
        builder = builder.env(name.to_string_lossy(), value.to_string_lossy());
    }
    builder.build()
}

/// Lifts bashkit's limits on work, and ties those on memory to the sandbox's.
fn execution_limits(memory: u64) -> ExecutionLimits {
    const UNLIMITED: usize = usize::MAX / 4;
    ExecutionLimits {
        max_work_units: UNLIMITED as u64,
        max_aggregate_input_bytes: UNLIMITED as u64,
        max_live_intermediate_bytes: memory,
        max_commands: UNLIMITED,
        max_loop_iterations: UNLIMITED,
        max_total_loop_iterations: UNLIMITED,
        timeout: NO_TIMEOUT,
        max_input_bytes: MAX_SCRIPT_SIZE as usize,
        max_stdout_bytes: UNLIMITED,
        max_stderr_bytes: UNLIMITED,
        max_word_split_fields: memory as usize,
        max_word_split_bytes: memory as usize,
        ..ExecutionLimits::default()
    }
}

/// Logs and checks each tool before it runs.
struct ToolHook {
    process: Arc<Process>,
    command_line: Vec<OsString>,
    refusals: Arc<Refusals>,
    flags: Arc<HookFlags>,
}

impl ToolHook {
    fn before_tool(&self, mut tool: ToolEvent) -> HookAction<ToolEvent> {
        self.log(&tool);
        match self.refusals.check_tool(&tool.name, &tool.args) {
            Some(arguments) => tool.args = arguments,
            None => return HookAction::Cancel("refused".to_owned()),
        }
        tools::guard_empty_paths(&tool.name, &mut tool.args);
        // Without this check, a loop that never waits would not notice that its process has been ended.
        match self.process.check_running() {
            Ok(()) => HookAction::Continue(tool),
            Err(ended) => HookAction::Cancel(ended.to_string()),
        }
    }

    fn log(&self, tool: &ToolEvent) {
        let argv: Vec<OsString> = [&tool.name].into_iter().chain(&tool.args).map(Into::into).collect();
        let may_be_logged = self.flags.is_logged.swap(false, Ordering::Relaxed);
        let is_command_line = may_be_logged
            && argv[1..] == self.command_line[1..]
            && Path::new(&self.command_line[0]).ends_with(&tool.name);
        if !is_command_line && !UNLOGGED.split(' ').any(|name| name == tool.name) {
            self.process.record_child(&argv);
        }
    }
}
