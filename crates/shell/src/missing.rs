//! A command that the shell lacks says which tier has it.

use std::sync::Arc;

use bashkit::{Builtin, BuiltinContext, CommandResolver, ExecResult, async_trait};

pub struct Missing;

struct Complaint(String);

impl CommandResolver for Missing {
    fn resolve(&self, name: &str) -> Option<Arc<dyn Builtin>> {
        let tier = match name {
            "python" | "python3" => "--isolation wasm has Python, and --isolation process the host's own",
            "js" | "qjs" | "node" => {
                "--isolation wasm has js, and --isolation process the host's own programs"
            }
            _ if name.ends_with(".wasm") => "--isolation wasm runs WebAssembly",
            _ => "--isolation process has the host's programs",
        };
        Some(Arc::new(Complaint(format!("bash: {name}: command not found in the simulated shell; {tier}\n"))))
    }
}

#[async_trait]
impl Builtin for Complaint {
    async fn execute(&self, _: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        Ok(ExecResult::err(self.0.clone(), 127))
    }
}
