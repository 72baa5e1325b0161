//! The flags of `console`.

use std::net::SocketAddr;

use clap::Args;

use super::Format;
use super::serve::parse_listen;

#[derive(Args)]
pub struct Console {
    /// Listen here: a port, alone or after 127.0.0.1, [::1] or 0.0.0.0 [default: a free port of loopback]
    #[arg(long, value_name = "ADDR", default_value = "0", hide_default_value = true, value_parser = parse_listen)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub format: Format,
}
