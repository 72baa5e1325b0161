//! Stores templates and snapshots in the cluster's registry, and keeps track of the builds that this node has a
//! copy of.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_base::{Context, Error, Result, Time, lock};
use gabion_engine::images::parcels::{self, ParcelItem};
use gabion_engine::images::template::TemplateSource;
use gabion_engine::operation::{Operation, Transfer};
use gabion_engine::worker::Workers;
use gabion_http::{Failure, Outcome, observe};
use gabion_image::{Artifact, ArtifactRepository, Deletion};
use gabion_policy::Settings;
use gabion_policy::image::Reference;
use gabion_protocol::template_names::INTERPRETER_TEMPLATE;
use gabion_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::gates::Gates;
use super::keyring::creation_of;
use crate::ceiling::Ceiling;
use crate::records::json_table::JsonTable;
use crate::records::template::Template;

/// The start of the tag under which a template's record is stored.
const RECORD_PREFIX: &str = "template-";
/// A copy is dropped when no sandbox has been started from it for this long. The registry still has it.
const KEPT_FOR: Duration = Duration::from_secs(86_400);

/// A key's name, or `None` for the templates that all keys have.
type Owner<'a> = Option<&'a str>;

/// The record of a build that this node has a copy of.
#[derive(Clone, Serialize, Deserialize)]
struct LocalCopy {
    owner: Option<String>,
    template: String,
    source: TemplateSource,
    #[serde(skip, default = "Time::now")]
    used: Time,
}

pub struct Library {
    store: Store,
    repository: String,
    settings: Settings,
    /// The flags of the server's ceiling, under which transfers run.
    flags: Vec<(String, String)>,
    workers: Arc<Workers>,
    /// The clients of the registry, by repository.
    clients: Mutex<HashMap<String, Arc<ArtifactRepository>>>,
    /// The templates as they were last read, by repository and id.
    records: Mutex<HashMap<(String, String), Template>>,
    /// The local copies, by their tags in the registry.
    copies: Mutex<HashMap<String, LocalCopy>>,
    table: JsonTable<LocalCopy>,
    fetches: Gates,
}

fn tag_of(source: &TemplateSource) -> String {
    let (TemplateSource::Image(name) | TemplateSource::Snapshot(name)) = source;
    format!("build-{}", name.rsplit(':').next().unwrap_or(name))
}

fn cargo_of(source: &TemplateSource) -> ParcelItem {
    match source.clone() {
        TemplateSource::Image(name) => ParcelItem::Image(name),
        TemplateSource::Snapshot(name) => ParcelItem::Snapshot(name),
    }
}

/// Converts and logs an error of the registry. Only the operator can mend it, and not in the way that the error's
/// own fix says.
fn registry_failure(error: Error) -> Failure {
    // An outage repeats the error at every call, so only a new message is logged.
    static LOGGED: Mutex<String> = Mutex::new(String::new());
    let fix = "try again; the operator can check REPOSITORY, and the login in the Secret gabion-registry";
    let message = Failure::from(error.at("on the way to or from the cluster's registry").fix(fix)).message;
    if std::mem::replace(&mut *lock(&LOGGED), message.clone()) != message {
        observe::warn("registry-failed", json!({ "message": message }));
    }
    Failure::unavailable(message)
}

/// Deletes an artifact, and tells the operator if the registry keeps its data.
fn delete_artifact(client: &ArtifactRepository, tag: &str) -> Result<()> {
    if client.delete(tag)? == Deletion::Untagged {
        observe::warn("registry-kept", json!({ "tag": tag }));
    }
    Ok(())
}

impl Library {
    pub fn new(store: &Store, repository: &str, ceiling: &Ceiling, workers: Arc<Workers>) -> Result<Self> {
        let parsed = Reference::parse(&format!("{repository}/all")).ok();
        if parsed.is_none_or(|name| !repository.starts_with(&format!("{}/", name.registry))) {
            return Err(Error::new(format!(
                "--repository: `{}` is no repository",
                gabion_base::text::escape(repository)
            ))
            .fix("write HOST[:PORT]/PATH, such as registry.example.com/gabion"));
        }
        let table = JsonTable::<LocalCopy>::at(store.serve_path().join("cluster/held"));
        Ok(Self {
            store: store.clone(),
            repository: repository.to_owned(),
            settings: ceiling.settings.clone(),
            flags: ceiling.flags.clone(),
            workers,
            clients: Mutex::default(),
            records: Mutex::default(),
            copies: Mutex::new(table.all().into_iter().map(|copy| (tag_of(&copy.source), copy)).collect()),
            table,
            fetches: Gates::default(),
        })
    }

    /// Returns a key's repository. A later key of the same name has another one.
    fn repository_of_key(&self, key: &str, created: Time) -> String {
        format!("{}/keys/{key}-{:x}", self.repository, created.0)
    }

    fn repository_of(&self, owner: Owner<'_>) -> String {
        let of_key = |key| self.repository_of_key(key, creation_of(&self.store, key).unwrap_or_default());
        owner.map_or(format!("{}/all", self.repository), of_key)
    }

    fn with_client<T>(
        &self,
        owner: Owner<'_>,
        work: impl FnOnce(&ArtifactRepository) -> Result<T>,
    ) -> Outcome<T> {
        self.in_repository(self.repository_of(owner), work)
    }

    fn in_repository<T>(
        &self,
        name: String,
        work: impl FnOnce(&ArtifactRepository) -> Result<T>,
    ) -> Outcome<T> {
        let result = tokio::task::block_in_place(|| -> Result<T> {
            let cached = lock(&self.clients).get(&name).cloned();
            let client = match cached {
                Some(client) => client,
                None => Arc::new(parcels::connect_repository(&self.settings, &Reference::parse(&name)?)?),
            };
            let value = work(&client)?;
            lock(&self.clients).insert(name.clone(), client);
            Ok(value)
        });
        if result.is_err() {
            // The next call makes a new client, since the login may have been renewed.
            lock(&self.clients).remove(&name);
        }
        result.map_err(registry_failure)
    }

    pub fn get(&self, owner: Owner<'_>, id: &str) -> Outcome<Option<Template>> {
        let read = self.with_client(owner, |client| {
            let parse =
                |found: Artifact| serde_json::from_str::<Template>(&found.note).cannot("read a template");
            client.read(&format!("{RECORD_PREFIX}{id}"))?.map(parse).transpose()
        })?;
        let cache_key = (self.repository_of(owner), id.to_owned());
        let mut records = lock(&self.records);
        match &read {
            Some(template) => records.insert(cache_key, template.clone()),
            None => records.remove(&cache_key),
        };
        Ok(read)
    }

    pub fn last_read(&self, owner: Owner<'_>, id: &str) -> Option<Template> {
        lock(&self.records).get(&(self.repository_of(owner), id.to_owned())).cloned()
    }

    pub fn ids(&self, owner: Owner<'_>) -> Outcome<Vec<String>> {
        let tags = self.with_client(owner, ArtifactRepository::tags)?;
        Ok(tags.iter().filter_map(|tag| Some(tag.strip_prefix(RECORD_PREFIX)?.to_owned())).collect())
    }

    /// Checks that the registry answers, so that a sandbox does not lose its processes to a move that cannot
    /// succeed.
    pub fn check(&self, key: &str) -> Outcome<()> {
        self.with_client(Some(key), |client| client.read(&format!("{RECORD_PREFIX}none")).map(drop))
    }

    pub fn put(&self, owner: Owner<'_>, template: &Template) -> Outcome<()> {
        let note = serde_json::to_string(template).cannot("describe the template")?;
        let tag = format!("{RECORD_PREFIX}{}", template.id);
        self.with_client(owner, |client| client.write(&tag, &Artifact { note, blobs: Vec::new() }))?;
        lock(&self.records).insert((self.repository_of(owner), template.id.clone()), template.clone());
        Ok(())
    }

    pub fn remove(&self, owner: Owner<'_>, id: &str) -> Outcome<()> {
        self.delete(owner, &format!("{RECORD_PREFIX}{id}"))?;
        lock(&self.records).remove(&(self.repository_of(owner), id.to_owned()));
        Ok(())
    }

    pub fn delete(&self, owner: Owner<'_>, tag: &str) -> Outcome<()> {
        self.with_client(owner, |client| delete_artifact(client, tag))
    }

    pub async fn send(&self, owner: Owner<'_>, tag: &str, cargo: ParcelItem) -> Outcome<()> {
        let transfer = self.transfer(owner, tag, cargo);
        self.workers.run(Operation::Send(transfer)).await.map(drop).map_err(registry_failure)
    }

    pub async fn receive(&self, owner: Owner<'_>, tag: &str, cargo: ParcelItem) -> Outcome<()> {
        let transfer = self.transfer(owner, tag, cargo);
        self.workers.run(Operation::Receive(transfer)).await.map(drop).map_err(registry_failure)
    }

    fn transfer(&self, owner: Owner<'_>, tag: &str, cargo: ParcelItem) -> Transfer {
        let reference = format!("{}:{tag}", self.repository_of(owner));
        Transfer { cargo, reference, flags: self.flags.clone() }
    }

    fn record_copy(&self, owner: Owner<'_>, template: &str, source: &TemplateSource) -> Outcome<()> {
        let owner = owner.map(str::to_owned);
        let template = template.to_owned();
        let copy = LocalCopy { owner, template, source: source.clone(), used: Time::now() };
        tokio::task::block_in_place(|| self.table.put(&tag_of(source), &copy))?;
        lock(&self.copies).insert(tag_of(source), copy);
        Ok(())
    }

    /// Sends a build to the registry. This has to come before any record names the build.
    pub async fn publish(&self, owner: Owner<'_>, template: &str, source: &TemplateSource) -> Outcome<()> {
        self.send(owner, &tag_of(source), cargo_of(source)).await?;
        self.record_copy(owner, template, source)
    }

    /// Notes a use of the local copy with this tag, and returns whether there is one.
    fn touch_copy(&self, tag: &str) -> bool {
        let mut copies = lock(&self.copies);
        let Some(copy) = copies.get_mut(tag) else { return false };
        copy.used = Time::now();
        true
    }

    /// Fetches a build from the registry, unless this node has a copy.
    pub async fn fetch(&self, owner: Owner<'_>, template: &str, source: &TemplateSource) -> Outcome<()> {
        let tag = tag_of(source);
        if self.touch_copy(&tag) {
            return Ok(());
        }
        let _guard = self.fetches.close(&tag).await;
        if !self.touch_copy(&tag) {
            self.receive(owner, &tag, cargo_of(source)).await?;
            self.record_copy(owner, template, source)?;
        }
        Ok(())
    }

    /// Deletes builds from the registry. The caller removes the files of this node's copies.
    pub fn withdraw(&self, owner: Owner<'_>, sources: &[TemplateSource]) -> Outcome<()> {
        for source in sources {
            self.forget(source);
        }
        for source in sources {
            self.delete(owner, &tag_of(source))?;
        }
        Ok(())
    }

    fn forget(&self, source: &TemplateSource) {
        if lock(&self.copies).remove(&tag_of(source)).is_some() {
            let _ = self.table.remove(&tag_of(source));
        }
    }

    async fn drop_copies(&self, is_unwanted: impl Fn(&LocalCopy) -> bool) {
        let all: Vec<LocalCopy> = lock(&self.copies).values().cloned().collect();
        for copy in all.into_iter().filter(|copy| is_unwanted(copy)) {
            let _guard = self.fetches.close(&tag_of(&copy.source)).await;
            self.forget(&copy.source);
            let _ = self.workers.run(Operation::ReleaseTemplates(vec![copy.source])).await;
        }
    }

    pub async fn drop_copies_of(&self, key: &str) {
        self.drop_copies(|copy| copy.owner.as_deref() == Some(key)).await
    }

    pub fn remove_all_of(&self, key: &str, created: Time) -> Outcome<()> {
        let empty = |client: &ArtifactRepository| {
            for tag in client.tags()? {
                delete_artifact(client, &tag)?;
            }
            Ok(())
        };
        self.in_repository(self.repository_of_key(key, created), empty)
    }

    /// Drops the copies of what has been deleted, or is not in use.
    pub async fn clean_up(&self) {
        lock(&self.records).clear();
        self.fetches.forget_unused();
        let is_deleted = |copy: &LocalCopy| {
            let names_it = |template: Template| template.sources().contains(&copy.source);
            self.get(copy.owner.as_deref(), &copy.template).is_ok_and(|found| !found.is_some_and(names_it))
        };
        // A build that has only just been published has no record yet.
        let is_unwanted = |copy: &LocalCopy| match Time::now().since(copy.used) {
            idle if idle < Duration::from_secs(600) => false,
            idle => idle > KEPT_FOR || is_deleted(copy),
        };
        self.drop_copies(is_unwanted).await;
    }

    /// Hands what `gabion prepare` has made here over to all nodes.
    pub async fn share_prepared(&self) -> Outcome<()> {
        let table = Template::table(&self.store, None);
        let Some(template) = table.get(INTERPRETER_TEMPLATE)? else { return Ok(()) };
        let earlier = self.get(None, &template.id)?;
        let sources = template.sources();
        for source in &sources {
            self.publish(None, &template.id, source).await?;
        }
        self.put(None, &template)?;
        table.remove(&template.id)?;
        let replaced = earlier.iter().flat_map(Template::sources).filter(|source| !sources.contains(source));
        for source in replaced {
            self.delete(None, &tag_of(&source))?;
        }
        Ok(())
    }

    pub fn templates_held(&self) -> Vec<String> {
        let mut ids: Vec<String> = lock(&self.copies).values().map(|copy| copy.template.clone()).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
