//! Lists, describes and deletes templates.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{BASE, Build, Template, find, find_own, journal, release, split};
use crate::control::Call;
use crate::envd;
use crate::http::{Failure, Outcome, Reply};

fn describe_build(call: &Call, template: &Template, build: &Build) -> Value {
    let (ceiling, (cores, memory)) = (&call.server.ceiling, call.server.ceiling.granted(build.size));
    let mut fields = json!({
        "buildID": build.id,
        "status": build.status,
        "createdAt": build.created,
        "updatedAt": build.finished.unwrap_or(build.created),
        "cpuCount": cores,
        "memoryMB": memory,
        "maxCpuCount": ceiling.granted(build.largest).0,
        "maxMemoryMB": ceiling.granted(build.largest).1,
        "diskSizeMB": ceiling.disk >> 20,
        "envdVersion": envd::VERSION,
        "tags": template.tags_of(build),
    });
    build.finished.into_iter().for_each(|time| fields["finishedAt"] = json!(time));
    fields
}

/// With the fields of both generations of the route.
fn describe(call: &Call, template: &Template) -> Option<Value> {
    let (usual, (spawns, last_spawn)) =
        (template.build(None), call.server.builds.spawns(&call.key, &template.id));
    let build = usual.or(template.builds.last())?;
    let mut fields = describe_build(call, template, build);
    let own = json!({
        "templateID": template.id,
        "names": template.names(),
        "aliases": template.names(),
        "public": template.is_for_all_keys,
        "isDefault": template.is_for_all_keys,
        "createdAt": template.created,
        "updatedAt": template.updated,
        "createdBy": null,
        "lastSpawnedAt": last_spawn,
        "spawnCount": spawns,
        "buildCount": template.build_count,
        "buildStatus": build.status,
    });
    fields.as_object_mut()?.extend(own.as_object()?.clone());
    if usual.is_some() {
        fields["defaultBuild"] = describe_build(call, template, build);
    }
    Some(fields)
}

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
    let items = all.iter().map(|template| (template.created, template.id.clone(), template));
    Reply::page(&query, items.collect(), false, |template| describe(call, template))
}

pub fn defaults(call: &Call) -> Outcome<Reply> {
    call.query(&[])?;
    let base = Template::of_all_keys(BASE, super::base_build(&call.server));
    let all = std::iter::once(base).chain(call.server.templates(None).all()?);
    Ok(Reply::ok(all.filter_map(|template| describe(call, &template)).collect::<Vec<_>>()))
}

pub fn alias(call: &Call, name: &str) -> Outcome<Reply> {
    let (template, tag) = (call.query(&[]).and_then(|_| find(call, split(name).0))?, split(name).1);
    if tag.is_some() && template.build(tag).is_none() {
        return Err(Failure::missing("template", name));
    }
    Ok(Reply::ok(json!({ "templateID": template.id, "public": template.is_for_all_keys })))
}

pub fn detail(call: &Call, name: &str) -> Outcome<Reply> {
    let template = call.query(&[]).and_then(|_| find(call, name))?;
    let mut detail = describe(call, &template).ok_or_else(|| Failure::missing("template", name))?;
    detail["builds"] =
        template.builds.iter().rev().map(|build| describe_build(call, &template, build)).collect();
    Ok(Reply::ok(detail))
}

pub fn builds(call: &Call, name: &str) -> Outcome<Reply> {
    let (query, template) = (call.query(&["nextToken", "limit", "statuses", "tags"])?, find(call, name)?);
    let (statuses, tags) =
        (query.choices("statuses", &["waiting", "building", "ready", "error"])?, query.list("tags"));
    let is_wanted = |build: &&Build| {
        (statuses.is_empty() || statuses.iter().any(|status| json!(build.status) == *status))
            && (tags.is_empty() || template.tags_of(build).iter().any(|tag| tags.contains(&tag.as_str())))
    };
    let items =
        template.builds.iter().filter(is_wanted).map(|build| (build.created, build.id.clone(), build));
    Reply::page(&query, items.collect(), false, |build| Some(describe_build(call, &template, build)))
}

pub fn update(call: &Call, name: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Asked {
        public: Option<bool>,
    }
    let template = find_own(call, name)?;
    match call.json::<Asked>()?.public {
        Some(true) => Err(Failure::unsupported("publishing a template to other keys")),
        _ => Ok(Reply::ok(json!({ "names": template.names() }))),
    }
}

/// A snapshot's id has a tag in it, and stands for its whole template.
pub async fn delete(call: &Call, name: &str) -> Outcome<Reply> {
    let store = &call.server.store;
    let template = call.with_records(|| {
        let (template, tag) = (find_own(call, split(name).0)?, split(name).1);
        if tag.is_some() && template.build(tag).is_none() {
            return Err(Failure::missing("template", name));
        }
        call.templates().remove(&template.id)?;
        Ok(template)
    })?;
    template.builds.iter().for_each(|build| call.server.builds.cancel(&build.id));
    template.builds.iter().for_each(|build| journal::remove(store, &call.key, &build.id));
    release(&call.server, &call.key, template.sources()).await.map(|()| Reply::nothing())
}
