//! Downloads the URL of an `ADD`, under the build's network rules.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use gabion_base::{Context, Error, Result, text};
use gabion_image::Hashing;
use gabion_net::Roots;
use gabion_net::client::{AddressScope, MAX_REDIRECTS, Payload, Reply, Url, request};
use gabion_policy::units::show_size;
use gabion_policy::{Destination, NetworkPolicy, Request, RequestPath};
use gabion_sandbox::presets;
use gabion_view::host_certificates;

use super::{Builder, Stage};

impl Builder<'_> {
    /// Downloads `url` to the file `to`, and returns the name that the file has in the URL.
    pub(super) fn download(
        &mut self,
        stage: &Stage,
        url: &str,
        to: &Path,
        checksum: Option<&str>,
    ) -> Result<String> {
        self.use_stage_image(stage)?;
        let (policy, _) = presets::network_policy(self.library.images.store, &self.run.config)?;
        let roots = Roots::new(host_certificates());
        let url = Url::parse(url)?;
        let name = file_name(&url).to_owned();
        let reply = get(&roots, &policy, url)?;
        let limit = self.library.images.layer_limit;
        let mut body = Hashing::new(reply.take(limit.saturating_add(1)));
        let action = format!("download {}", text::escape(&name));
        let mut file = File::create(to).cannot(&action)?;
        io::copy(&mut body, &mut file).cannot(&action)?;
        if body.length > limit {
            let message = format!(
                "{} is over {}, which is the limit for a layer",
                text::escape(name),
                show_size(limit)
            );
            return Err(Error::new(message).fix("if you trust it, raise --layer-limit"));
        }
        if let Some(expected) = checksum
            && expected != body.digest()
        {
            return Err(Error::new(format!("{} has the checksum {}", text::escape(name), body.digest()))
                .fix("find out why it has changed"));
        }
        Ok(name)
    }
}

fn file_name(url: &Url) -> &str {
    let path = url.target.split('?').next().unwrap_or_default();
    match path.rsplit('/').next() {
        None | Some("" | "." | "..") => "download",
        Some(name) => name,
    }
}

/// Requests `url` and follows its redirects, each of which the policy has to allow. Returns a successful reply.
fn get(roots: &Roots, policy: &NetworkPolicy, mut url: Url) -> Result<Reply> {
    for _ in 0..=MAX_REDIRECTS {
        check_allowed(policy, &url)?;
        let reply =
            request(roots, AddressScope::Within(policy), "GET", &url, &[], Payload::Bytes(Vec::new()))?;
        if let Some(location) = reply.redirect() {
            url = url.join(location)?;
            continue;
        }
        if reply.status != 200 {
            return Err(
                Error::new(format!("{} answered {}", url.origin(), reply.status)).fix("check the URL")
            );
        }
        return Ok(reply);
    }
    Err(Error::new(format!("{} redirects over {MAX_REDIRECTS} times", url.origin())))
}

/// Checks that the policy allows both the connection and a `GET` of this path.
fn check_allowed(policy: &NetworkPolicy, url: &Url) -> Result<()> {
    let host = url.host.with_canonical_loopback();
    let blocked = |reason: String| Error::new(format!("{} is blocked: {reason}", host.with_port(url.port)));
    let is_host_port = host.is_loopback() && policy.host_ports.contains(&url.port);
    if !is_host_port && let Err(refusal) = policy.decide(&host, url.port) {
        let remedy = policy.remedy(&refusal, &host, url.port);
        let fix = remedy.map(|flag| format!("to let it through, add: {flag}"));
        return Err(Error { fix, ..blocked(refusal.to_string()) });
    }
    let (path, query) = url.target.split_once('?').unwrap_or((&url.target, ""));
    let request = Request {
        method: "GET".into(),
        path: RequestPath::parse(path).map_err(|reason| blocked(reason.to_owned()))?,
        query: if query.is_empty() { None } else { Some(query.to_owned()) },
        updates: Vec::new(),
    };
    let destination = Destination { host: host.clone(), port: url.port, address: None };
    policy.decide_request(&destination, &request).map_err(|refusal| blocked(refusal.to_string()))
}
