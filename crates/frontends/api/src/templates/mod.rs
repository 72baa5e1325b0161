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

use gabion_base::Time;
use gabion_engine::images::template::TemplateSource;
use gabion_engine::operation::Operation;
use gabion_http::{Failure, Outcome};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_protocol::template_names::{BASE, INTERPRETER_TEMPLATE, id_of, split};

use crate::call::Call;
use crate::records::template::{BASE_IMAGE, Build, DEFAULT_TAG, Status, Template};
use crate::server::Server;
use records::Records;

pub use builds::fail_interrupted_builds;

/// How many records are kept of the builds that no tag names.
const MAX_PAST_BUILDS: usize = 32;

/// Checks a template's name or a tag, and returns it in lower case, in which they are compared.
fn normalize_name(kind: &str, text: &str) -> Outcome<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
    if !is_plain || !(1..=128).contains(&text.len()) {
        return Err(Failure::invalid(format!("a {kind} has up to 128 letters, digits and any of - _ . /")));
    }
    Ok(text.to_ascii_lowercase())
}

impl Template {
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
            "; the operator can prepare it: gabion prepare code-interpreter"
        } else {
            ""
        };
        Failure { message: missing.message + advice, ..missing }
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
        node.library.fetch(owner, &template.id, build.source()?).await?;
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
