//! Lists, describes and deletes templates.

use gabion_base::Time;
use gabion_http::{Failure, Outcome, PageItem, Reply, to_json};
use gabion_protocol::template_names::{BASE, split};
use serde::{Deserialize, Serialize};

use super::{build_log, find, find_own, release};
use crate::call::Call;
use crate::records::template::{Build, Status, Template};
use crate::served::ENVD_VERSION;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BuildInfo<'a> {
    #[serde(flatten)]
    fields: BuildFields<'a>,
    created_at: Time,
    updated_at: Time,
}

/// The fields of a build that its template's description has too.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BuildFields<'a> {
    #[serde(rename = "buildID")]
    build_id: &'a str,
    status: Status,
    cpu_count: u64,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    max_cpu_count: u64,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: u64,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    envd_version: &'static str,
    tags: Vec<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<Time>,
}

/// A template, with the fields of both versions of the route.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TemplateInfo<'a> {
    /// The default build, or else the latest.
    #[serde(flatten)]
    build: BuildFields<'a>,
    #[serde(rename = "templateID")]
    template_id: &'a str,
    names: Vec<&'a String>,
    aliases: Vec<&'a String>,
    public: bool,
    is_default: bool,
    created_at: Time,
    updated_at: Time,
    /// This is always null.
    created_by: (),
    last_spawned_at: Option<Time>,
    spawn_count: u64,
    build_count: u64,
    build_status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<BuildInfo<'a>>,
}

#[derive(Serialize)]
struct TemplateDetail<'a> {
    #[serde(flatten)]
    template: TemplateInfo<'a>,
    builds: Vec<BuildInfo<'a>>,
}

#[derive(Serialize)]
struct AliasReply<'a> {
    #[serde(rename = "templateID")]
    template_id: &'a str,
    public: bool,
}

#[derive(Serialize)]
struct UpdateReply<'a> {
    names: Vec<&'a String>,
}

fn describe_build<'a>(call: &Call, template: &'a Template, build: &'a Build) -> BuildInfo<'a> {
    let ceiling = &call.server.ceiling;
    let size = ceiling.granted(build.size);
    let max_size = ceiling.granted(build.largest);
    let fields = BuildFields {
        build_id: &build.id,
        status: build.status,
        cpu_count: size.cpu_count,
        memory_mb: size.memory_mb,
        max_cpu_count: max_size.cpu_count,
        max_memory_mb: max_size.memory_mb,
        disk_size_mb: ceiling.disk >> 20,
        envd_version: ENVD_VERSION,
        tags: template.tags_of(build),
        finished_at: build.finished,
    };
    BuildInfo { fields, created_at: build.created, updated_at: build.finished.unwrap_or(build.created) }
}

/// Returns `None` for a template that has no build.
fn describe<'a>(call: &Call, template: &'a Template) -> Option<TemplateInfo<'a>> {
    let default_build = template.build(None);
    let (spawn_count, last_spawned_at) = call.server.builds.spawns(&call.key, &template.id);
    let build = default_build.or(template.builds.last())?;
    Some(TemplateInfo {
        build: describe_build(call, template, build).fields,
        template_id: &template.id,
        names: template.names(),
        aliases: template.names(),
        public: template.is_for_all_keys,
        is_default: template.is_for_all_keys,
        created_at: template.created,
        updated_at: template.updated,
        created_by: (),
        last_spawned_at,
        spawn_count,
        build_count: template.build_count,
        build_status: build.status,
        default_build: default_build.map(|build| describe_build(call, template, build)),
    })
}

/// Lists the key's templates, without those that have only snapshots.
pub fn list(call: &Call, is_paged: bool) -> Outcome<Reply> {
    let query = call.query(if is_paged { &["teamID", "nextToken", "limit"] } else { &["teamID"] })?;
    if query.get("teamID").is_some_and(|team| team != call.key.name) {
        return Err(Failure::forbidden("a key sees only its own templates, and its name is its team's id"));
    }
    let mut all = call.templates().all()?;
    all.retain(|template| template.builds.iter().any(|build| build.sandbox.is_none()));
    if !is_paged {
        return Ok(Reply::ok(all.iter().filter_map(|template| describe(call, template)).collect::<Vec<_>>()));
    }
    let items = all.iter().map(|template| PageItem {
        created: template.created,
        id: template.id.clone(),
        value: template,
    });
    Reply::page(&query, items.collect(), false, |template| describe(call, template))
}

/// Lists the templates that all keys have.
pub fn defaults(call: &Call) -> Outcome<Reply> {
    call.query(&[])?;
    let base = Template::of_all_keys(BASE, super::base_build(&call.server));
    let mut all = vec![base];
    all.extend(call.server.templates(None).all()?);
    Ok(Reply::ok(all.iter().filter_map(|template| describe(call, template)).collect::<Vec<_>>()))
}

pub fn alias(call: &Call, name: &str) -> Outcome<Reply> {
    call.query(&[])?;
    let (template_name, tag) = split(name);
    let template = find(call, template_name)?;
    if tag.is_some() && template.build(tag).is_none() {
        return Err(Failure::missing("template", name));
    }
    Ok(Reply::ok(AliasReply { template_id: &template.id, public: template.is_for_all_keys }))
}

pub fn detail(call: &Call, name: &str) -> Outcome<Reply> {
    call.query(&[])?;
    let template = find(call, name)?;
    let info = describe(call, &template).ok_or_else(|| Failure::missing("template", name))?;
    let builds = template.builds.iter().rev().map(|build| describe_build(call, &template, build)).collect();
    Ok(Reply::ok(TemplateDetail { template: info, builds }))
}

pub fn builds(call: &Call, name: &str) -> Outcome<Reply> {
    let query = call.query(&["nextToken", "limit", "statuses", "tags"])?;
    let template = find(call, name)?;
    let statuses = query.choices("statuses", &["waiting", "building", "ready", "error"])?;
    let tags = query.list("tags");
    let is_wanted = |build: &&Build| {
        (statuses.is_empty() || statuses.iter().any(|status| to_json(build.status) == *status))
            && (tags.is_empty() || template.tags_of(build).iter().any(|tag| tags.contains(&tag.as_str())))
    };
    let items = template.builds.iter().filter(is_wanted).map(|build| PageItem {
        created: build.created,
        id: build.id.clone(),
        value: build,
    });
    Reply::page(&query, items.collect(), false, |build| Some(describe_build(call, &template, build)))
}

pub fn update(call: &Call, name: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct UpdateRequest {
        public: Option<bool>,
    }
    let template = find_own(call, name)?;
    match call.json::<UpdateRequest>()?.public {
        Some(true) => Err(Failure::unsupported("publishing a template to other keys")),
        _ => Ok(Reply::ok(UpdateReply { names: template.names() })),
    }
}

/// Deletes a template with all its builds. A snapshot's id has a tag in it, but stands for its whole template.
pub async fn delete(call: &Call, name: &str) -> Outcome<Reply> {
    let store = &call.server.store;
    let template = call.with_records(|| {
        let (template_name, tag) = split(name);
        let template = find_own(call, template_name)?;
        if tag.is_some() && template.build(tag).is_none() {
            return Err(Failure::missing("template", name));
        }
        call.templates().remove(&template.id)?;
        Ok(template)
    })?;
    for build in &template.builds {
        call.server.builds.cancel(&build.id);
    }
    for build in &template.builds {
        build_log::remove(store, &call.key, &build.id);
    }
    release(&call.server, &call.key, template.sources()).await?;
    Ok(Reply::no_content())
}
