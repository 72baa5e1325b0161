//! A client's network settings, which narrow the operator's rules and add headers to requests.

use std::collections::BTreeMap;

use gabion_http::{Failure, Outcome, Reply};
use gabion_policy::{Narrowing, Rule};
use gabion_store::{Header, Service};
use hyper::header::{HeaderName, HeaderValue};
use serde::Serialize;

use crate::call::Call;
use crate::records::notes::{HostRule, Network, SandboxNotes};
use crate::secrets;
use crate::served::ServedSandbox;
use crate::server::Server;

const MAX_RULES: usize = 1024;
const MAX_HEADERS: usize = 128;
const MAX_VALUE_LENGTH: usize = 8192;
const ALL_ADDRESSES: &str = "0.0.0.0/0";
/// No rule may set these headers. They decide where a request goes and where it ends, or what the gateway can read
/// of the reply.
const PROTECTED_HEADERS: [&str; 10] = [
    "accept-encoding",
    "connection",
    "content-length",
    "grpc-accept-encoding",
    "host",
    "keep-alive",
    "sec-websocket-extensions",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// The settings as the API describes them, without those that were not given.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkInfo<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<&'a [String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<&'a [String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<&'a BTreeMap<String, Vec<HostRule>>>,
    allow_public_traffic: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<&'a [u16]>,
}

impl Network {
    /// Whether the sandbox's ports can be reached without its token.
    pub fn is_public(&self, server: &Server) -> bool {
        !server.options.has_private_ports && self.allow_public_traffic != Some(false)
    }

    pub fn describe(&self, server: &Server) -> NetworkInfo<'_> {
        NetworkInfo {
            allow_out: self.allow_out.as_deref(),
            deny_out: self.deny_out.as_deref(),
            rules: self.rules.as_ref(),
            allow_public_traffic: self.is_public(server),
            expose_localhost_ports: self.expose_localhost_ports,
            mask_request_host: self.mask_request_host.as_deref(),
            https_ports: self.https_ports.as_deref(),
        }
    }

    pub(super) fn check_ports(&self, server: &Server) -> Outcome<()> {
        if server.options.has_private_ports && self.allow_public_traffic == Some(true) {
            return Err(Failure::forbidden(
                "this server has --private-ports, so allowPublicTraffic cannot be true",
            ));
        }
        if let Some(mask) = &self.mask_request_host {
            let host = mask.replace("${PORT}", "1");
            if host.len() > 255 || host.parse::<hyper::http::uri::Authority>().is_err() {
                return Err(Failure::invalid("maskRequestHost is not a host, with or without a port"));
            }
        }
        Ok(())
    }
}

fn beyond_ceiling(rule: &Rule) -> Failure {
    let rule = gabion_base::text::word(rule.to_string());
    Failure::forbidden(format!(
        "this server lets no sandbox reach {rule}; the operator can allow it: gabion serve --allow {rule}"
    ))
}

fn parse_header(call: &Call, destination: &str, name: &str, value: &str) -> Outcome<Header> {
    let is_name = HeaderName::try_from(name).is_ok_and(|name| !PROTECTED_HEADERS.contains(&name.as_str()));
    if !is_name || value.len() > MAX_VALUE_LENGTH || HeaderValue::try_from(value).is_err() {
        return Err(Failure::invalid(format!("a rule cannot set the header `{name}`, or not to that value")));
    }
    Ok(Header {
        destination: destination.to_owned(),
        name: name.to_owned(),
        value: secrets::header_parts(call, value)?,
    })
}

/// Checks the network settings in `notes` against the ceiling, and puts their rules and headers into `service`.
pub(super) fn apply(call: &Call, notes: &SandboxNotes, service: &mut Service) -> Outcome<()> {
    let network = &notes.network;
    if network.egress_proxy.is_some() {
        return Err(Failure::unsupported(
            "`egressProxy`; the operator can set HTTPS_PROXY for the whole server",
        ));
    }
    if network.dns_servers.as_ref().is_some_and(|servers| !servers.is_empty()) {
        return Err(Failure::unsupported("`dnsServers`, since the gateway answers all DNS itself"));
    }
    let is_offline = notes.allows_internet.or(network.allows_internet) == Some(false);
    service.allow = network.allow_out.clone().unwrap_or_default();
    service.deny = network.deny_out.clone().unwrap_or_default();
    if is_offline {
        service.deny.push(ALL_ADDRESSES.to_owned());
    }
    if service.allow.len() + service.deny.len() > MAX_RULES {
        return Err(Failure::invalid(format!("allowOut and denyOut have over {MAX_RULES} rules")));
    }
    let narrowing = Narrowing::parse(&service.allow, &service.deny).map_err(Failure::from_client_error)?;
    let ceiling = &call.server.ceiling.network;
    if let Some(rule) = narrowing.first_rule_beyond(ceiling) {
        return Err(beyond_ceiling(rule));
    }
    service.headers.clear();
    for (destination, rules) in network.rules.iter().flatten() {
        let rule = Rule::parse_client_rule(destination).map_err(Failure::from_client_error)?;
        if !ceiling.allows_some_of(&rule) {
            return Err(beyond_ceiling(&rule));
        }
        for (name, value) in rules.iter().flat_map(|rule| &rule.transform.headers) {
            if service.headers.len() >= MAX_HEADERS {
                return Err(Failure::invalid(format!("rules set over {MAX_HEADERS} headers")));
            }
            service.headers.push(parse_header(call, destination, name, value)?);
        }
    }
    Ok(())
}

/// Replaces a sandbox's rules, and clears those that the request leaves out. Connections that the new rules forbid
/// are closed before it returns.
pub async fn update(call: &Call, id: &str) -> Outcome<Reply> {
    let new: Network = call.json()?;
    if new.allow_public_traffic.or(new.expose_localhost_ports).is_some()
        || new.mask_request_host.is_some()
        || new.https_ports.is_some()
    {
        return Err(Failure::invalid(
            "only allowOut, denyOut, rules and allow_internet_access can change after the start",
        ));
    }
    let (_guard, mut served) = ServedSandbox::lock_for_change(call, id).await?;
    let Network { allow_public_traffic, expose_localhost_ports, mask_request_host, https_ports, .. } =
        served.notes.network;
    served.notes.allows_internet = new.allows_internet;
    served.notes.network =
        Network { allow_public_traffic, expose_localhost_ports, mask_request_host, https_ports, ..new };
    apply(call, &served.notes, &mut served.service)?;
    served.save(&call.server).await?;
    Ok(Reply::no_content())
}
