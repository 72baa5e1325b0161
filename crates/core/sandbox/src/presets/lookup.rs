//! Looks for a tool's settings and defaults, first in the sandbox's image and then on the host.
//!
//! The host comes second because a sandbox gets the user's settings wherever its image has none, and because a tool that
//! the image lacks may yet be installed inside.

use std::io::Read;

use gabion_net::Roots;
use gabion_net::client::{AddressScope, Payload, Url, request};
use gabion_policy::{Host, NetworkPolicy, Refusal};
use gabion_store::Store;
use gabion_survey::scrub::scrub_urls;
use gabion_view::host_certificates;

use super::host::HostSystem;
use super::image::ImageSystem;
use super::system::System;
use crate::config::Config;

/// How much of a registry's answer is read.
const MAX_FETCHED_SIZE: u64 = 256 * 1024;

pub(super) struct Lookup<'a> {
    pub store: &'a Store,
    pub host: HostSystem<'a>,
    pub image: Option<ImageSystem<'a>>,
    /// Whether the network may be used to find a host. It may when the user has named the preset.
    pub may_fetch: bool,
}

impl<'a> Lookup<'a> {
    pub fn new(store: &'a Store, config: &'a Config, may_fetch: bool) -> Self {
        Self { store, host: HostSystem { config }, image: ImageSystem::open(store, config), may_fetch }
    }

    /// Returns a lookup that ignores the image.
    pub fn on_host(&self) -> Self {
        Self { host: HostSystem { config: self.host.config }, image: None, ..*self }
    }

    pub fn systems(&self) -> Vec<&dyn System> {
        match &self.image {
            Some(image) => vec![image, &self.host],
            None => vec![&self.host],
        }
    }

    /// Returns the value of the first of these variables that is set.
    pub fn variable(&self, names: &[&str]) -> Option<String> {
        self.systems().into_iter().find_map(|system| names.iter().find_map(|name| system.variable(name)))
    }

    /// Returns the text of a settings file, which is empty if there is none. See [`System::locate`] for `places`.
    pub fn settings(&self, places: &[&str]) -> String {
        for system in self.systems() {
            let Some(path) = system.locate(places) else { continue };
            let text = system.read(&path);
            if !text.is_empty() {
                return text;
            }
        }
        String::new()
    }

    /// Returns the URLs of the first system in which `find` finds any.
    pub fn first_found(&self, find: impl Fn(&dyn System) -> Vec<String>) -> Vec<String> {
        for system in self.systems() {
            let urls = find(system);
            if !urls.is_empty() {
                return urls;
            }
        }
        Vec::new()
    }

    /// Returns the URLs that `ask` gets from a system's `program`, or none if the system lacks that. The answer is
    /// remembered for as long as the program and the `question` stay the same.
    pub fn ask(
        &self,
        system: &dyn System,
        program: &str,
        question: &str,
        ask: impl FnOnce() -> Vec<String>,
    ) -> Vec<String> {
        match system.find_program(program).and_then(|path| system.program_version(&path)) {
            Some(version) => self.remembered(&format!("{program} {version} {question}"), ask),
            None => Vec::new(),
        }
    }

    /// Returns the URLs that are cached under `key`, or else those that `find` finds, which it caches without their
    /// logins. A search that finds nothing is repeated the next time.
    pub fn remembered(&self, key: &str, find: impl FnOnce() -> Vec<String>) -> Vec<String> {
        let cache_file = self.store.cache_file("preset", key.as_bytes());
        let mut answer = std::fs::read_to_string(&cache_file).unwrap_or_default();
        if answer.is_empty() {
            answer = scrub_urls(&find().join("\n"));
            if !answer.is_empty() {
                let _ = gabion_store::write_atomically(&cache_file, answer.as_bytes());
            }
        }
        answer.lines().map(str::to_owned).collect()
    }

    /// Returns the start of the page at `url`, where a registry says which other hosts it uses.
    ///
    /// An image may have chosen the URL. So it has to have a name that no rule denies and that leads away from this
    /// machine, and no redirect is followed.
    pub fn fetch(&self, url: &str) -> Option<String> {
        let url = Url::parse(url).ok()?;
        if !self.may_fetch || !matches!(url.host, Host::Name(_)) || self.is_denied(&url) {
            return None;
        }
        let roots = Roots::new(host_certificates());
        let reply =
            request(&roots, AddressScope::Elsewhere, "GET", &url, &[], Payload::Bytes(Vec::new())).ok()?;
        if reply.status != 200 {
            return None;
        }
        let mut page = Vec::new();
        reply.take(MAX_FETCHED_SIZE).read_to_end(&mut page).ok()?;
        Some(String::from_utf8_lossy(&page).into_owned())
    }

    fn is_denied(&self, url: &Url) -> bool {
        let mut policy = NetworkPolicy::default();
        for rule in &self.host.config.settings.deny {
            policy.add(rule.clone(), false);
        }
        matches!(policy.decide(&url.host, url.port), Err(Refusal::Denied(_)))
    }
}
