//! `gabion-router init`: makes a CA, a certificate for the routers and one for the nodes. The CA's key is thrown away.

use gabion_base::{Context, Error, Result};
use gabion_net::{certificate_parameters, new_key};
use gabion_protocol::trust::Role;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use rcgen::{BasicConstraints, CertifiedIssuer, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose};

use crate::kubernetes::{self, Cluster};

const SECRETS: [(&str, Role); 2] = [("gabion-node-tls", Role::Node), ("gabion-router-tls", Role::Router)];
const VALIDITY_DAYS: u32 = 3650;

/// Makes the CA, and returns a Secret for each role, with a certificate that the CA has signed.
fn issue() -> std::result::Result<Vec<Secret>, rcgen::Error> {
    let mut parameters = certificate_parameters(Vec::new(), "Gabion's cluster", VALIDITY_DAYS)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(parameters, new_key()?)?;
    let mut secrets = Vec::new();
    for (name, role) in SECRETS {
        let mut parameters =
            certificate_parameters(vec![role.name().to_owned()], role.name(), VALIDITY_DAYS)?;
        let key = new_key()?;
        parameters.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let certificate = parameters.signed_by(&key, &authority)?;
        let files =
            [("ca.crt", authority.pem()), ("tls.crt", certificate.pem()), ("tls.key", key.serialize_pem())];
        secrets.push(Secret {
            metadata: ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() },
            type_: Some("kubernetes.io/tls".to_owned()),
            string_data: Some(files.map(|(file, text)| (file.to_owned(), text)).into()),
            ..Secret::default()
        });
    }
    Ok(secrets)
}

/// Stores new certificates in the cluster, unless it has them already.
pub async fn create(cluster: &Cluster) -> Result<()> {
    let secrets = cluster.api::<Secret>();
    let mut found = Vec::new();
    for (name, _) in SECRETS {
        let existing = kubernetes::call("read a Secret", secrets.get_opt(name)).await?;
        if existing.is_some() {
            found.push(name);
        }
    }
    match found[..] {
        [] => {}
        [one] => {
            let fix = format!(
                "delete it, and run this again: kubectl -n {} delete secret {one}",
                cluster.namespace
            );
            return Err(Error::new(format!("{one} exists without its counterpart")).fix(fix));
        }
        _ => {
            super::say("the certificates exist already");
            return Ok(());
        }
    }
    for secret in issue().cannot("make the certificates")? {
        let made = kubernetes::call("make a Secret", secrets.create(&PostParams::default(), &secret)).await;
        made.map_err(|error| error.fix("apply the manifests first, and check --namespace"))?;
    }
    super::say(&format!("made the Secrets {} and {}, which last 10 years", SECRETS[0].0, SECRETS[1].0));
    Ok(())
}
