//! Answers a command that the shell lacks with an error that says which tier has it.

use std::sync::Arc;

use bashkit::{Builtin, BuiltinContext, CommandResolver, ExecResult, async_trait};

/// Resolves every unknown command to a builtin that fails.
pub struct MissingCommands;

/// A builtin that prints this message and exits with 127.
struct NotFound(String);

impl CommandResolver for MissingCommands {
    fn resolve(&self, name: &str) -> Option<Arc<dyn Builtin>> {
        let hint = match name {
            "python" | "python3" => "--isolation wasm has Python, and --isolation process the host's own",
            "js" | "qjs" | "node" => {
                "--isolation wasm has js, and --isolation process the host's own programs"
            }
            _ if name.ends_with(".wasm") => "--isolation wasm runs WebAssembly",
            _ => "--isolation process has the host's programs",
        };
        Some(Arc::new(NotFound(format!("bash: {name}: command not found in the simulated shell; {hint}\n"))))
    }
}

#[async_trait]
impl Builtin for NotFound {
    async fn execute(&self, _: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        Ok(ExecResult::err(self.0.clone(), 127))
    }
}
