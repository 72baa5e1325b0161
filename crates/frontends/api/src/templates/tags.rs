//! Tags, which name a template's builds.

use gabion_base::Time;
use gabion_http::{Failure, Outcome, Reply};
use gabion_protocol::template_names::split;
use serde::{Deserialize, Serialize};

use super::{find, find_own, find_ready, normalize_name, release};
use crate::call::Call;
use crate::records::template::{DEFAULT_TAG, MAX_TAGS};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TagsRequest {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

#[derive(Serialize)]
struct AssignedTags {
    tags: Vec<String>,
    #[serde(rename = "buildID")]
    build_id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TagInfo {
    tag: String,
    #[serde(rename = "buildID")]
    build_id: String,
    created_at: Time,
}

pub(super) fn check_all(tags: &[String]) -> Outcome<Vec<String>> {
    if tags.len() > MAX_TAGS {
        return Err(Failure::invalid("there are too many tags"));
    }
    tags.iter().map(|tag| normalize_name("tag", tag)).collect()
}

pub async fn assign(call: &Call) -> Outcome<Reply> {
    let TagsRequest { target, tags } = call.json()?;
    let tags = check_all(&tags)?;
    let (build, released) = call.with_records(|| {
        let mut template = find_own(call, split(&target).0)?;
        let (_, build) = find_ready(call, &target)?;
        template.tag(&build.id, &tags)?;
        let released = template.save(&call.templates(), &call.key)?;
        Outcome::Ok((build, released))
    })?;
    release(&call.server, &call.key, released).await?;
    Ok(Reply::created(AssignedTags { tags, build_id: build.id }))
}

pub async fn remove(call: &Call) -> Outcome<Reply> {
    let TagsRequest { target, tags } = call.json()?;
    let tags = check_all(&tags)?;
    if tags.iter().any(|tag| tag == DEFAULT_TAG) {
        return Err(Failure::invalid("the tag `default` cannot be removed; delete the template"));
    }
    let released = call.with_records(|| {
        let mut template = find_own(call, &target)?;
        template.tags.retain(|tag, _| !tags.contains(tag));
        template.save(&call.templates(), &call.key)
    })?;
    release(&call.server, &call.key, released).await?;
    Ok(Reply::no_content())
}

pub fn list(call: &Call, name: &str) -> Outcome<Reply> {
    call.query(&[])?;
    let tags = find(call, name)?.tags.into_iter();
    let tags = tags.map(|(tag, (build_id, created_at))| TagInfo { tag, build_id, created_at });
    Ok(Reply::ok(tags.collect::<Vec<_>>()))
}
