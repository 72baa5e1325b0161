//! The rules and headers that a client of the server has asked for.

use gabion_base::Result;
use gabion_policy::{HeaderRule, Narrowing, NetworkPolicy, Rule};
use gabion_store::{HeaderPart, Service, Store};

/// Adds the rules and headers that the client asked for. A header whose secret has been destroyed is left out.
pub(crate) fn add_client_rules(policy: &mut NetworkPolicy, store: &Store, service: &Service) -> Result<()> {
    policy.narrowing = Narrowing::parse(&service.allow, &service.deny)?;
    policy.headers.clear();
    for header in &service.headers {
        let destination = Rule::parse_client_rule(&header.destination)?;
        if let Some(HeaderValue { value, secrets }) = header_value(store, service, &header.value) {
            policy.headers.push(HeaderRule { destination, name: header.name.clone(), value, secrets });
        }
    }
    Ok(())
}

struct HeaderValue {
    value: String,
    /// The name and the value of each secret in it.
    secrets: Vec<(String, String)>,
}

/// Joins the parts of a header's value. Returns `None` if one of its secrets cannot be read.
fn header_value(store: &Store, service: &Service, parts: &[HeaderPart]) -> Option<HeaderValue> {
    let mut header = HeaderValue { value: String::new(), secrets: Vec::new() };
    for part in parts {
        match part {
            HeaderPart::Text(text) => header.value.push_str(text),
            HeaderPart::Secret { id, name } => {
                let secret =
                    std::fs::read_to_string(store.secret_value_path(service.owner.as_ref()?, id)).ok()?;
                header.value.push_str(&secret);
                header.secrets.push((name.clone(), secret));
            }
        }
    }
    Some(header)
}
