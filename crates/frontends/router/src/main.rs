//! `gabion-router`: one API in front of many nodes. It keeps nothing that a restart would lose.
//!
//! `startup` starts the server, whose state is in `router`. `api` answers clients by forwarding their requests to the nodes,
//! which `fleet` keeps track of, and `node_requests` answers the nodes. `operator` has the commands that make certificates and keys.

mod api;
mod fleet;
mod keys;
mod kubernetes;
mod ledger;
mod node;
mod node_calls;
mod node_requests;
mod operator;
mod router;
mod startup;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gabion_base::{Context, Result, text};

/// The exit status for an error, which is the same as that of `gabion`.
const FAILURE_STATUS: u8 = 125;

/// One API in front of many Gabion nodes on Kubernetes
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The one that Gabion is deployed in
    #[arg(short, long, global = true, default_value = "gabion")]
    namespace: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make the certificates by which routers and nodes know each other
    Init,
    /// Make, list and revoke API keys
    #[command(subcommand)]
    Keys(operator::keys::Command),
    /// Run a router
    Serve(startup::Options),
}

async fn run(arguments: Arguments) -> Result<()> {
    let cluster = kubernetes::Cluster::connect(&arguments.namespace).await?;
    match arguments.command {
        Command::Init => operator::certificates::create(&cluster).await,
        Command::Keys(command) => operator::keys::run(&cluster, command).await,
        Command::Serve(options) => startup::serve(cluster, options).await,
    }
}

fn run_in_runtime(arguments: Arguments) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().cannot("start")?;
    runtime.block_on(run(arguments))
}

fn main() -> ExitCode {
    // Any panic ends the process. If only one task died, the router would still look healthy.
    std::panic::set_hook(Box::new(|panic| {
        let _ = writeln!(std::io::stderr(), "gabion-router: {panic}");
        std::process::abort()
    }));
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILURE_STATUS } else { 0 });
        }
    };
    let Err(error) = run_in_runtime(arguments) else {
        return ExitCode::SUCCESS;
    };
    let fix = error.fix.map(|fix| format!("\n               fix: {}", text::escape(fix))).unwrap_or_default();
    let _ = writeln!(std::io::stderr(), "gabion-router: {}{fix}", text::escape(error.message));
    ExitCode::from(FAILURE_STATUS)
}
