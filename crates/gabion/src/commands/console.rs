//! `console`.

use std::io::Write;

use gabion_base::Result;
use gabion_console::Console;
use gabion_store::Store;
use serde_json::json;

use crate::{arguments, say};

pub fn console(store: Store, arguments: &arguments::Console) -> Result<()> {
    let console = Console::bind(store, arguments.listen)?;
    if !console.address().ip().is_loopback() {
        say::line("other machines can reach this port, and the console has no TLS");
    }
    if arguments.format.json {
        say::json(&json!({ "url": console.url(), "address": console.address() }))?;
    } else {
        say::line("the console is up until Ctrl-C; whoever has its URL can act as you");
        say::report(|out| writeln!(out, "{}", console.url()))?;
    }
    console.serve()
}
