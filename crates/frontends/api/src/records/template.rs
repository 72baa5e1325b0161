//! The record of a template: its builds, and the tags that name them.

use std::collections::BTreeMap;

use gabion_base::Time;
use gabion_engine::images::template::{TEMPLATE_REGISTRY, TemplateSource};
use gabion_http::{Failure, Outcome};
use gabion_store::Store;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use super::json_table::JsonTable;
use super::notes::StartCommand;
use crate::ceiling::Size;

pub const BASE_IMAGE: &str = "gabion.invalid/base";
pub const DEFAULT_TAG: &str = "default";
pub const MAX_TAGS: usize = 64;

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
    /// Returns the table of a key's templates, or without a key, of those that all keys have.
    pub fn table(store: &Store, key: Option<&str>) -> JsonTable<Template> {
        JsonTable::at(key.map_or_else(|| store.serve_path(), |key| store.key_path(key)).join("templates"))
    }

    pub fn new(id: String, name: Option<String>) -> Self {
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

    pub fn names(&self) -> Vec<&String> {
        self.name.iter().collect()
    }

    /// Returns the build that a tag names. A build's id will do as a tag.
    pub fn build(&self, tag: Option<&str>) -> Option<&Build> {
        let tag = tag.unwrap_or(DEFAULT_TAG).to_ascii_lowercase();
        let id = self.tags.get(&tag).map_or(&tag, |(id, _)| id);
        self.builds.iter().find(|build| build.id == *id)
    }

    pub fn tags_of(&self, build: &Build) -> Vec<&String> {
        self.tags.iter().filter(|(_, (id, _))| *id == build.id).map(|(tag, _)| tag).collect()
    }

    pub fn tag(&mut self, build: &str, tags: &[String]) -> Outcome<()> {
        let mut all = self.tags.clone();
        all.extend(tags.iter().map(|tag| (tag.clone(), (build.to_owned(), Time::now()))));
        if all.len() > MAX_TAGS {
            return Err(Failure::invalid(format!("a template has at most {MAX_TAGS} tags")));
        }
        self.tags = all;
        Ok(())
    }
}
