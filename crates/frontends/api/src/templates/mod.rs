//! Templates: named sets of builds that sandboxes start from. A snapshot is a template's build too.

mod build_job;
mod build_log;
pub mod builds;
pub mod catalogue;
mod dockerfile;
mod records;
pub mod snapshots;
pub mod tags;
pub mod uploads;

use std::collections::BTreeMap;

use gabion_base::Time;
use gabion_engine::operation::Operation;
use gabion_http::{Failure, Outcome};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_protocol::template_names::{BASE, INTERPRETER_TEMPLATE, id_of, split};
use gabion_store::Store;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use crate::ceiling::Size;
use crate::control::Call;
use crate::interpreter;
use crate::json_table::JsonTable;
use crate::sandboxes::StartCommand;
use crate::server::Server;
use records::Records;

pub use gabion_engine::images::template::{TEMPLATE_REGISTRY, TemplateSource};

pub use builds::{Builds, fail_interrupted_builds};

pub const BASE_IMAGE: &str = "gabion.invalid/base";
pub const DEFAULT_TAG: &str = "default";
/// How many records are kept of the builds that no tag names.
const MAX_PAST_BUILDS: usize = 32;
const MAX_TAGS: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub id: String,
    pub name: Option<String>,
    pub created: Time,
    pub updated: Time,
    /// The builds, oldest first.
    pub builds: Vec<Build>,
    /// By tag: the id of the build that it names, and since when.
    pub tags: BTreeMap<String, (String, Time)>,
    pub build_count: u64,
    #[serde(default)]
    pub is_for_all_keys: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Build {
    pub id: String,
    pub status: Status,
    pub created: Time,
    pub finished: Option<Time>,
    pub size: Size,
    /// The largest size that a sandbox may ask for.
    #[serde(default)]
    pub largest: Size,
    /// The tags that the build gets when it is ready.
    pub tags: Vec<String>,
    /// The build's image or snapshot, for as long as it is ready and a tag names it.
    pub source: Option<TemplateSource>,
    pub has_host_tools: bool,
    pub start: Option<StartCommand>,
    /// Why the build failed, and at which step.
    pub failure: Option<(String, Option<String>)>,
    /// The sandbox that the build is a snapshot of. `variables` are then that sandbox's.
    pub sandbox: Option<String>,
    pub variables: BTreeMap<String, String>,
    /// In a cluster, the tag of the node that builds it.
    #[serde(default)]
    pub node: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

/// Returns the name of a build's image.
pub fn image_of(build: &str) -> String {
    format!("{TEMPLATE_REGISTRY}/template:{build}")
}

/// Returns the table of a key's templates, or without a key, of those that all keys have.
pub fn table(store: &Store, key: Option<&str>) -> JsonTable<Template> {
    JsonTable::at(key.map_or_else(|| store.serve_path(), |key| store.key_path(key)).join("templates"))
}

/// Checks a template's name or a tag, and returns it in lower case, in which they are compared.
fn normalize_name(kind: &str, text: &str) -> Outcome<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
    if !is_plain || !(1..=128).contains(&text.len()) {
        return Err(Failure::invalid(format!("a {kind} has up to 128 letters, digits and any of - _ . /")));
    }
    Ok(text.to_ascii_lowercase())
}

impl Build {
    pub fn new(id: String, created: Time) -> Self {
        Self {
            id,
            status: Status::Waiting,
            created,
            finished: None,
            size: Size::default(),
            largest: Size::default(),
            tags: Vec::new(),
            source: None,
            has_host_tools: false,
            start: None,
            failure: None,
            sandbox: None,
            variables: BTreeMap::new(),
            node: None,
        }
    }

    pub fn source(&self) -> Outcome<&TemplateSource> {
        let gone = || {
            Failure::new(
                StatusCode::NOT_FOUND,
                format!("build {} is not ready, or no tag names it any more", self.id),
            )
        };
        self.source.as_ref().ok_or_else(gone)
    }
}

impl Template {
    fn new(id: String, name: Option<String>) -> Self {
        let now = Time::now();
        Self {
            id,
            name,
            created: now,
            updated: now,
            builds: Vec::new(),
            tags: BTreeMap::new(),
            build_count: 0,
            is_for_all_keys: false,
        }
    }

    /// Makes a template of the server's own, which all keys can use.
    pub fn of_all_keys(name: &str, build: Build) -> Self {
        let created = build.created;
        let tags = [(DEFAULT_TAG.to_owned(), (build.id.clone(), created))].into();
        Self {
            created,
            updated: created,
            tags,
            builds: vec![build],
            build_count: 1,
            is_for_all_keys: true,
            ..Self::new(name.to_owned(), Some(name.to_owned()))
        }
    }

    pub fn sources(&self) -> Vec<TemplateSource> {
        self.builds.iter().filter_map(|build| build.source.clone()).collect()
    }

    fn names(&self) -> Vec<&String> {
        self.name.iter().collect()
    }

    /// Returns the build that a tag names. A build's id will do as a tag.
    fn build(&self, tag: Option<&str>) -> Option<&Build> {
        let tag = tag.unwrap_or(DEFAULT_TAG).to_ascii_lowercase();
        let id = self.tags.get(&tag).map_or(&tag, |(id, _)| id);
        self.builds.iter().find(|build| build.id == *id)
    }

    fn tags_of(&self, build: &Build) -> Vec<&String> {
        self.tags.iter().filter(|(_, (id, _))| *id == build.id).map(|(tag, _)| tag).collect()
    }

    fn tag(&mut self, build: &str, tags: &[String]) -> Outcome<()> {
        let mut all = self.tags.clone();
        all.extend(tags.iter().map(|tag| (tag.clone(), (build.to_owned(), Time::now()))));
        if all.len() > MAX_TAGS {
            return Err(Failure::invalid(format!("a template has at most {MAX_TAGS} tags")));
        }
        self.tags = all;
        Ok(())
    }

    /// Writes the template, and returns the sources that no tag names any more, for the caller to release. The
    /// caller holds the lock on the records.
    fn save(&mut self, records: &Records<'_>, key: &Key) -> Outcome<Vec<TemplateSource>> {
        let is_tagged = |build: &Build| self.tags.values().any(|(id, _)| *id == build.id);
        let mut released = Vec::new();
        for build in &mut self.builds {
            if !is_tagged(build)
                && let Some(source) = build.source.take()
            {
                released.push(source);
            }
        }
        let is_past = |build: &Build| !is_tagged(build) && build.status != Status::Building;
        let surplus =
            self.builds.iter().filter(|build| is_past(build)).count().saturating_sub(MAX_PAST_BUILDS);
        for build in self.builds.extract_if(.., |build| is_past(build)).take(surplus) {
            build_log::remove(records.store, key, &build.id);
        }
        self.updated = Time::now();
        records.put(self)?;
        Ok(released)
    }
}

/// Returns the only build of the template `base`, which has no record.
pub fn base_build(server: &Server) -> Build {
    Build {
        status: Status::Ready,
        finished: Some(server.builds.since),
        source: Some(TemplateSource::Image(BASE_IMAGE.to_owned())),
        has_host_tools: server.ceiling.settings.image.is_none(),
        ..Build::new("00000000-0000-4000-a000-000000000000".to_owned(), server.builds.since)
    }
}

impl Call {
    fn templates(&self) -> Records<'_> {
        self.server.templates(Some(&self.key.name))
    }
}

fn look_up_own(call: &Call, name: &str, may_be_stale: bool) -> Outcome<Option<Template>> {
    let records = call.templates();
    if records.is_reserved(name) {
        return Ok(None);
    }
    if let Some(template) = records.get(name, may_be_stale)? {
        return Ok(Some(template));
    }
    records.get(&id_of(&call.key.name, name), may_be_stale)
}

/// Finds a template by its id or its name. A key's own comes before one that all keys have.
fn find(call: &Call, name: &str) -> Outcome<Template> {
    look_up(call, name, false)
}

fn look_up(call: &Call, name: &str, may_be_stale: bool) -> Outcome<Template> {
    let found = match look_up_own(call, name, may_be_stale)? {
        None if name == BASE => Some(Template::of_all_keys(BASE, base_build(&call.server))),
        None => call.server.templates(None).get(name, may_be_stale)?,
        own => own,
    };
    found.ok_or_else(|| {
        let missing = Failure::missing("template", name);
        let advice = if name == INTERPRETER_TEMPLATE {
            format!("; {}", interpreter::HOW_TO_PREPARE)
        } else {
            String::new()
        };
        Failure { message: missing.message + &advice, ..missing }
    })
}

fn find_own(call: &Call, name: &str) -> Outcome<Template> {
    let template = find(call, name)?;
    if template.is_for_all_keys {
        return Err(Failure::forbidden(format!(
            "the template {name} is the server's, and no key can change it"
        )));
    }
    Ok(template)
}

/// Finds the ready build that `NAME[:TAG]` names. In a cluster, it also fetches the build's files to this node.
pub async fn find_and_fetch(call: &Call, reference: &str) -> Outcome<(Template, Build)> {
    let (template, build) = find_ready(call, reference)?;
    if let Some(node) = &call.server.node
        && template.id != BASE
    {
        let owner = (!template.is_for_all_keys).then_some(call.key.name.as_str());
        node.library.fetch(&call.server, owner, &template.id, build.source()?).await?;
    }
    Ok((template, build))
}

fn find_ready(call: &Call, reference: &str) -> Outcome<(Template, Build)> {
    let (name, tag) = split(reference);
    let template = look_up(call, name, true)?;
    let build = template.build(tag).cloned();
    let build = build.ok_or_else(|| {
        Failure::missing("a finished build of template", &format!("{name}:{}", tag.unwrap_or(DEFAULT_TAG)))
    })?;
    build.source()?;
    Ok((template, build))
}

/// Returns the template of that name, or a new one, if the quota allows one more build. The caller holds the lock
/// on the records.
fn for_new_build(call: &Call, name: Option<&str>, tags: &[String]) -> Outcome<Template> {
    let name = name.map(|name| normalize_name("template's name", name)).transpose()?;
    let template = match &name {
        Some(known) => {
            call.templates().check_name(known)?;
            look_up_own(call, known, false)?
                .unwrap_or_else(|| Template::new(id_of(&call.key.name, known), name.clone()))
        }
        None => Template::new(format!("t{}", &ids::random(10)?[..19]), None),
    };
    check_quota(call, &template, tags)?;
    Ok(template)
}

/// Fails if the key's quota has no room for one more build of `template`, with these tags.
fn check_quota(call: &Call, template: &Template, tags: &[String]) -> Outcome<()> {
    let counts = |build: &&Build| build.source.is_some() || build.status == Status::Building;
    let others = call.templates().census()?.into_iter().filter(|(id, _)| *id != template.id);
    let held: usize = others
        .map(|(_, other)| other.iter().flat_map(|other| &other.builds).filter(counts).count().max(1))
        .sum();
    // A build that takes all the tags of an earlier build takes its place.
    let stays = |build: &&Build| {
        build.status == Status::Building || template.tags_of(build).iter().any(|tag| !tags.contains(tag))
    };
    let quota = call.key.quotas.templates;
    if held + template.builds.iter().filter(counts).filter(stays).count() >= quota {
        return Err(Failure::over_quota("templates", quota, &call.key.name));
    }
    Ok(())
}

/// Deletes the images and snapshots of builds: here, and in a cluster also from the registry.
async fn release(server: &Server, key: &Key, sources: Vec<TemplateSource>) -> Outcome<()> {
    let withdrawn = match &server.node {
        Some(node) => node.library.withdraw(Some(&key.name), &sources),
        None => Ok(()),
    };
    if !sources.is_empty() {
        server.workers.run(Operation::ReleaseTemplates(sources)).await?;
    }
    withdrawn
}
