//! Explains for `gabion why` what a run with these settings would do with a host or a path.

use std::path::Path;

use gabion_base::{Context, Result, text};
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_policy::paths::Anchors;
use gabion_policy::{Destination, Host, NetworkPolicy, NetworkRule, Preset, Request};
use gabion_store::{SandboxImage, Store};
pub use gabion_view::Explanation as PathVerdict;
use gabion_view::View;
use serde::Serialize;

use gabion_sandbox::config::Config;
use gabion_sandbox::presets;

/// Whether a sandbox could reach a host, and why.
#[derive(Serialize)]
pub struct HostVerdict {
    pub host: String,
    pub port: u16,
    pub allowed: bool,
    pub reason: String,
    pub fix: Option<String>,
}

/// Judges a connection, and a request on it if there is one. A name is judged without a look-up, since where it leads
/// is checked when a sandbox connects.
pub fn host(
    store: &Store,
    config: &Config,
    host: &Host,
    port: u16,
    request: Option<&Request>,
) -> Result<HostVerdict> {
    let (policy, _) = presets::network_policy(store, config)?;
    let mut verdict = judge_connection(store, config, &policy, host, port);
    let destination = Destination { host: host.with_canonical_loopback(), port, address: None };
    if !verdict.allowed || !policy.reads_requests(&destination) {
        return Ok(verdict);
    }
    let secrets: Vec<&str> = policy.secrets_for(&destination).map(|secret| secret.name.as_str()).collect();
    let with_secrets =
        if secrets.is_empty() { String::new() } else { format!(", and gets {}", secrets.join(" and ")) };
    let Some(request) = request else {
        verdict.reason = format!("each request to it is read and judged{with_secrets}");
        return Ok(verdict);
    };
    match policy.decide_request(&destination, request) {
        Ok(()) => verdict.reason = format!("{} {} passes{with_secrets}", request.method, request.path),
        Err(refusal) => {
            verdict.allowed = false;
            verdict.reason = refusal.to_string();
            verdict.fix =
                refusal.remedy(&destination, request).map(|rule| format!("--allow {}", text::word(rule)));
        }
    }
    Ok(verdict)
}

impl HostVerdict {
    fn allowed(host: &Host, port: u16, reason: String) -> Self {
        Self { host: host.to_string(), port, allowed: true, reason, fix: None }
    }

    fn refused(host: &Host, port: u16, reason: String, fix: Option<String>) -> Self {
        Self { host: host.to_string(), port, allowed: false, reason, fix }
    }
}

fn judge_connection(
    store: &Store,
    config: &Config,
    policy: &NetworkPolicy,
    host: &Host,
    port: u16,
) -> HostVerdict {
    if matches!(host, Host::Address(ip) if ip.is_loopback()) || host.to_string() == "localhost" {
        return judge_loopback(policy, host, port);
    }
    let mut decision = policy.decide(host, port);
    if decision.is_ok()
        && let Host::Address(address) = host
        && let Err(refusal) =
            policy.decide_address(host, port, *address, gabion_net::is_own_address(*address))
    {
        decision = Err(refusal);
    }
    match decision {
        Ok(rule) => {
            let is_written = config.settings.allow.contains(&NetworkRule::Rule(rule.clone()));
            let origin = if is_written { "" } else { ", from a preset," };
            HostVerdict::allowed(host, port, format!("the rule {rule}{origin} allows it"))
        }
        Err(refusal) => {
            let mut fix = policy.remedy(&refusal, host, port);
            // The hosts of `@cargo` are only a guess until cargo has been used, which is no help here.
            let candidates = [Preset::Npm, Preset::Pip, Preset::Apt];
            if fix.is_some()
                && let Some(preset) = presets::covering(store, config, &candidates, host, port)
            {
                fix = Some(format!("--allow {}", preset.name()));
            }
            HostVerdict::refused(host, port, refusal.to_string(), fix)
        }
    }
}

fn judge_loopback(policy: &NetworkPolicy, host: &Host, port: u16) -> HostVerdict {
    let leads_to_host = policy.loopback_ports().iter().any(|(address, open_port)| {
        *open_port == port
            && address.is_none_or(|address| *host == address.into() || matches!(host, Host::Name(_)))
    });
    if leads_to_host {
        return HostVerdict::allowed(host, port, "it leads to the host's loopback".into());
    }
    let reason = "inside, that is the sandbox's own loopback".into();
    HostVerdict::refused(host, port, reason, Some(format!("--host-port {port}")))
}

/// Says whether a sandbox would see a path of the host, and why.
pub fn path(store: &Store, config: &Config, path: &Path) -> Result<PathVerdict> {
    config.check_workspace()?;
    let current = std::env::current_dir().cannot("find the current directory")?;
    let path = Anchors { base: &current, home: &config.home }.resolve(path);
    let caller = Identity::for_caller()?;
    let mounts = MountTable::read()?;
    let identity = if config.capabilities().namespaces { caller } else { config.identity()? };
    config.enter_user_namespace(false)?;
    // What the host shares is the same whatever is in the image, so none is pulled.
    let image = config.settings.image.as_ref().map(|_| SandboxImage::default());
    let request = gabion_view::Request {
        image: image.as_ref(),
        ..config.view_request("why", identity, store, &mounts)
    };
    let mut verdict = View::of_system(&request).complete(&request)?.explain(&path);
    if config.private.iter().any(|private| path.starts_with(private)) {
        verdict.visible = false;
        verdict.reason = "it is Gabion's own state or settings".into();
        verdict.fix = None;
    } else if path.symlink_metadata().is_err() {
        verdict.reason += &format!(" (the host has no {})", text::path(&path));
    }
    Ok(verdict)
}
