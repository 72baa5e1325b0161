//! `tee`, for any bytes.

use bashkit::async_trait;
use clap::Parser;

use super::{Call, Ending, Tool, about};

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
    async fn store(&self, call: &Call<'_>, typed: &str) -> Result<(), String> {
        let path = call.path(typed)?;
        let stored = if self.append {
            call.view.append_file(&path, call.input).await
        } else {
            call.view.write_file(&path, call.input).await
        };
        stored.map_err(|error| about(typed, error))
    }
}

#[async_trait]
impl Tool for Tee {
    const MISUSE: i32 = 1;

    async fn run(self, call: &mut Call<'_>) -> Ending {
        for typed in &self.files {
            self.store(call, typed).await.unwrap_or_else(|complaint| call.complain(complaint));
        }
        call.output = call.input.into();
        Ok(i32::from(!call.errors.is_empty()))
    }
}
