//! The flags of `mcp`.

use clap::Args;

use super::Policy;

#[derive(Args)]
pub struct Mcp {
    /// Offer the tool `apply`, with which the model can change the real project
    #[arg(long)]
    pub allow_apply: bool,
    /// Let the model use this sandbox of yours too, but not fork or remove it
    #[arg(long, value_name = "NAME")]
    pub sandbox: Vec<String>,
    /// How many it may have made at once
    #[arg(long, value_name = "COUNT", default_value_t = 8)]
    pub max_sandboxes: usize,
    /// Instead, run this server of config.toml in its own sandbox, as the gateway does
    #[arg(long, value_name = "NAME", exclusive = true)]
    pub server: Option<String>,
    #[command(flatten)]
    pub policy: Policy,
}
