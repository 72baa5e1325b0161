//! `gabion-router keys`: the commands of `gabion keys`, for keys that are stored in Kubernetes Secrets.

use gabion_base::{Error, Result, digest, text};
use gabion_protocol::key::{Key, Quotas, new_token};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, ObjectMeta, PostParams};
use serde_json::json;

use super::{print, say};
use crate::keys::{self, KEY_FILE, LABEL, REMOVED_FILE, TOKENS_FILE, secret_name};
use crate::kubernetes::{self, Cluster, Refusal};

const MAX_ATTEMPTS: usize = 16;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new token, and make its key if that is new
    Create(KeyArguments),
    /// Change a key's quotas
    Set(KeyArguments),
    /// List the keys, with their quotas
    #[command(alias = "list")]
    Ls {
        /// Print an array in JSON
        #[arg(long)]
        json: bool,
    },
    /// End a key's tokens, and those of its sandboxes and volumes. It keeps what it owns
    Revoke { name: String },
    /// Remove a key with all that it owns
    #[command(alias = "delete")]
    Rm {
        name: String,
        /// Needed, since it cannot be undone
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct KeyArguments {
    name: String,
    /// On all nodes together, paused ones included [default: 1024]
    #[arg(long, value_name = "COUNT")]
    max_sandboxes: Option<usize>,
    /// Tagged builds and snapshots [default: 256]
    #[arg(long, value_name = "COUNT")]
    max_templates: Option<usize>,
    /// [default: 64]
    #[arg(long, value_name = "COUNT")]
    max_volumes: Option<usize>,
    /// [default: 256]
    #[arg(long, value_name = "COUNT")]
    max_secrets: Option<usize>,
}

impl KeyArguments {
    /// Returns the key with the quotas that were given. Its other quotas stay as they are.
    fn apply(&self, mut key: Key) -> Key {
        let quotas = &mut key.quotas;
        quotas.sandboxes = self.max_sandboxes.unwrap_or(quotas.sandboxes);
        quotas.templates = self.max_templates.unwrap_or(quotas.templates);
        quotas.volumes = self.max_volumes.unwrap_or(quotas.volumes);
        quotas.secrets = self.max_secrets.unwrap_or(quotas.secrets);
        key
    }

    fn quotas(&self) -> [Option<usize>; 4] {
        [self.max_sandboxes, self.max_templates, self.max_volumes, self.max_secrets]
    }
}

fn set_file(secret: &mut Secret, file: &str, text: String) {
    secret.data.get_or_insert_default().insert(file.to_owned(), ByteString(text.into()));
}

/// Reads a key's Secret, lets `edit` change it, and writes it back. It starts again if someone else has written it meanwhile.
async fn edit_key(
    cluster: &Cluster,
    name: &str,
    may_be_new: bool,
    edit: impl Fn(Key, &mut Secret) -> Result<Key>,
) -> Result<()> {
    if !keys::is_name(name) {
        return Err(Error::new(format!("`{name}` is not a key name"))
            .fix("use up to 63 small letters and digits, with single hyphens between them"));
    }
    let secrets = cluster.api::<Secret>();
    let id = secret_name(name);
    let parameters = PostParams::default();
    for _ in 0..MAX_ATTEMPTS {
        let found = kubernetes::call("read the key", secrets.get_opt(&id)).await?;
        let key = match found.as_ref().map(keys::read).transpose()? {
            Some(shared) if shared.is_removed => {
                return Err(Error::new(format!("the key {name} has been removed")).fix(format!(
                    "once every node has been up since, its name can be freed: kubectl -n {} delete secret {id}",
                    cluster.namespace
                )));
            }
            Some(shared) => shared.key,
            None if may_be_new => Key::new(name)?,
            None => {
                return Err(Error::new(format!("there is no key called {name}"))
                    .fix("`gabion-router keys ls` lists them"));
            }
        };
        let labels = Some([(LABEL.to_owned(), name.to_owned())].into());
        let metadata = ObjectMeta { name: Some(id.clone()), labels, ..ObjectMeta::default() };
        let is_new = found.is_none();
        let mut secret = found.unwrap_or(Secret { metadata, ..Secret::default() });
        let key = edit(key, &mut secret)?;
        set_file(&mut secret, KEY_FILE, json!(key).to_string());
        let write = async {
            if is_new {
                secrets.create(&parameters, &secret).await
            } else {
                secrets.replace(&id, &parameters, &secret).await
            }
        };
        match kubernetes::try_call("write the key", write).await? {
            Ok(_) => return Ok(()),
            Err(Refusal { status: 409, .. }) => {}
            Err(Refusal { error, .. }) => return Err(error),
        }
    }
    Err(Error::new(format!("others keep changing the key {name}")).fix("try again"))
}

pub async fn run(cluster: &Cluster, command: Command) -> Result<()> {
    match command {
        Command::Create(arguments) => {
            let token = new_token()?;
            let add = |key, secret: &mut Secret| {
                let tokens = keys::file_text(secret, TOKENS_FILE).unwrap_or_default();
                set_file(secret, TOKENS_FILE, format!("{}\n{tokens}", digest(token.as_bytes())));
                Ok(arguments.apply(key))
            };
            edit_key(cluster, &arguments.name, true, add).await?;
            print(&token)
        }
        Command::Set(arguments) if arguments.quotas() == [None; 4] => {
            Err(Error::new("no quota was given").fix("add one, such as --max-sandboxes 10"))
        }
        Command::Set(arguments) => {
            edit_key(cluster, &arguments.name, false, |key, _| Ok(arguments.apply(key))).await
        }
        Command::Ls { json } => list(cluster, json).await,
        Command::Revoke { name } => {
            let revoke = |key: Key, secret: &mut Secret| {
                set_file(secret, TOKENS_FILE, String::new());
                key.with_new_salt()
            };
            edit_key(cluster, &name, false, revoke).await?;
            say(&format!(
                "no token of {name} works any more; for a new one: gabion-router keys create {name}"
            ));
            Ok(())
        }
        Command::Rm { name, force: false } => Err(Error::new(format!(
            "that would delete all sandboxes, templates, volumes and secrets of {}",
            text::escape(&name)
        ))
        .fix("add --force, or only end its tokens with `gabion-router keys revoke`")),
        Command::Rm { name, .. } => {
            let remove = |key: Key, secret: &mut Secret| {
                let old_files = secret.data.take();
                if old_files.is_none() {
                    say(&format!(
                        "there is no key called {name}, so this only concerns what a deleted one left"
                    ));
                }
                set_file(secret, REMOVED_FILE, "true".to_owned());
                key.with_new_salt()
            };
            // The key need not exist, since nodes may still have what it owned after its Secret was deleted.
            edit_key(cluster, &name, true, remove).await?;
            say(&format!("each node now deletes whatever it has of {name}"));
            Ok(())
        }
    }
}

async fn list(cluster: &Cluster, is_json: bool) -> Result<()> {
    let secrets = cluster.api::<Secret>();
    let labelled = ListParams::default().labels(LABEL);
    let found = kubernetes::call("list the keys", secrets.list(&labelled)).await?;
    let mut all: Vec<Key> = Vec::new();
    for secret in found.iter() {
        match keys::read(secret) {
            Ok(shared) if shared.is_removed => {}
            Ok(shared) => all.push(shared.key),
            Err(error) => say(&error.message),
        }
    }
    if is_json {
        let describe = |key: &Key| json!({ "name": key.name, "created": key.created, "quotas": key.quotas });
        return print(&json!(all.iter().map(describe).collect::<Vec<_>>()).to_string());
    }
    if all.is_empty() {
        say(&format!("the namespace {} has no keys", cluster.namespace));
    }
    let width = all.iter().map(|key| key.name.len()).fold(4, usize::max);
    print(&format!("{:width$}  MAX-SANDBOXES  MAX-TEMPLATES  MAX-VOLUMES  MAX-SECRETS", "NAME"))?;
    for Key { name, quotas, .. } in &all {
        let Quotas { sandboxes, templates, volumes, secrets } = quotas;
        print(&format!("{name:width$}  {sandboxes:<13}  {templates:<13}  {volumes:<11}  {secrets}"))?;
    }
    Ok(())
}
