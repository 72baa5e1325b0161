//! Lets the user's browser call back to an agent that signs in inside the sandbox.
//!
//! The address of a sign-in page names a local port, on which the agent waits for the result (RFC 8252, section 7.3). That
//! port is published for a while.

use std::path::Path;
use std::time::Duration;

use gabion_base::Result;
use gabion_guest::protocol::Exec;
use gabion_net::PublishedPort;
use gabion_policy::Publish;
use gabion_policy::agent::Login;
use url::Url;

use super::state::Supervisor;
use crate::config::BROWSER_INSIDE;
use crate::messages::SupervisorReply;

/// How long the port stays published.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(600);
/// How many sign-in pages are accepted in one start of a sandbox.
const MAX_SIGN_INS: usize = 8;
/// From here on the kernel hands out ports at random, so none is that of a server which the user's browser trusts.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

impl Supervisor<'_> {
    /// If `exec` opens an agent's sign-in page, publishes the port that the page calls back to.
    pub fn help_to_sign_in(&mut self, exec: &Exec) -> Result<()> {
        let config = &self.run.config;
        if self.network.sign_ins == MAX_SIGN_INS {
            return Ok(());
        }
        let Some(page) = page_opened_by(exec) else { return Ok(()) };
        // The sandbox of `gabion login` runs no code but the agent's own. Any other may be hostile.
        let is_trusted = config.is_signing_in && ["http", "https"].contains(&page.scheme());
        if !is_trusted && !config.inside_logins().any(|login| is_sign_in_page(&page, login)) {
            return Ok(());
        }
        self.network.sign_ins += 1;
        // If the host's port is in use, the agent is left with its other ways to sign in.
        if let Some(port) = callback_port(&page)
            && let Ok(listeners) = PublishedPort::listen(Publish { host_port: port, port })
        {
            self.network.gateway.publish_for(listeners, SIGN_IN_TIMEOUT)?;
        }
        if is_trusted {
            self.clients.send_to_attached(&SupervisorReply::SignInPage(page.to_string()));
        }
        Ok(())
    }
}

/// Returns the page, if `exec` runs the program that stands in for a browser inside the sandbox.
fn page_opened_by(exec: &Exec) -> Option<Url> {
    let [program, address] = exec.argv.as_slice() else { return None };
    if program != Path::new(BROWSER_INSIDE) {
        return None;
    }
    Url::parse(address.to_str()?).ok()
}

fn query_parameter(page: &Url, name: &str) -> Option<String> {
    page.query_pairs().find(|(known, _)| known == name).map(|(_, value)| value.into_owned())
}

/// Returns the loopback port that `page` redirects to, or that it is on itself.
fn callback_port(page: &Url) -> Option<u16> {
    let callback = match query_parameter(page, "redirect_uri") {
        Some(uri) => Url::parse(&uri).ok()?,
        None => page.clone(),
    };
    let is_local = ["localhost", "127.0.0.1", "[::1]"].contains(&callback.host_str()?);
    if is_local { callback.port() } else { None }
}

/// Whether `page` is the one that the agent's profile describes, with the agent's client id and one of its usual ports.
fn is_sign_in_page(page: &Url, login: &Login) -> bool {
    let client_id = login.refresh.as_ref().map(|refresh| &refresh.client_id);
    let is_usual_port = |port: u16| port >= FIRST_EPHEMERAL_PORT || login.callback_ports.contains(&port);
    login.pages.iter().any(|start| page.as_str().starts_with(start))
        && query_parameter(page, "client_id").as_ref() == client_id
        && callback_port(page).is_some_and(is_usual_port)
}
