//! The tool `tee`, which copies any bytes unchanged.

use bashkit::async_trait;
use clap::Parser;

use super::{Tool, ToolCall, ToolResult, describe_error};

/// Copy the input to files and to the output
#[derive(Parser)]
#[command(name = "tee", args_override_self = true)]
pub struct Tee {
    #[arg(short, long)]
    append: bool,
    /// Without effect: no signal can be caught here
    #[arg(short, long)]
    ignore_interrupts: bool,
    files: Vec<String>,
}

impl Tee {
    async fn store(&self, call: &ToolCall<'_>, typed: &str) -> Result<(), String> {
        let path = call.path(typed)?;
        let stored = if self.append {
            call.view.append_file(&path, call.input).await
        } else {
            call.view.write_file(&path, call.input).await
        };
        stored.map_err(|error| describe_error(typed, error))
    }
}

#[async_trait]
impl Tool for Tee {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        for typed in &self.files {
            if let Err(message) = self.store(call, typed).await {
                call.print_error(message);
            }
        }
        call.output = call.input.into();
        Ok(call.status(1))
    }
}
