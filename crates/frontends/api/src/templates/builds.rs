//! Builds of templates. A client first requests a build, then starts it with its steps, and then polls its status.

use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::Time;
use gabion_engine::EXTENSIONS;
use gabion_engine::images::NoProgress;
use gabion_engine::images::template::{BaseImage, Recipe, TEMPLATE_REGISTRY, TemplateSource};
use gabion_http::{Empty, Failure, Outcome, Reply};
use gabion_image::Images;
use gabion_policy::image::Reference;
use gabion_policy::{Host, split_port};
use gabion_protocol::ids;
use gabion_protocol::template_names::{BASE, split};
use gabion_store::Store;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Notify;

use super::build_job::BuildJob;
use super::build_log::{self, BuildLog, LogEntry};
use super::dockerfile::{Dockerfile, Step};
use super::{Records, find, find_and_fetch, find_own, for_new_build, tags, uploads};
use crate::call::Call;
use crate::ceiling::Size;
use crate::records::notes::StartCommand;
use crate::records::template::{Build, DEFAULT_TAG, Status, Template, image_of};
use crate::server::Server;
use crate::{keys, log_level};

/// The image that the SDKs' `from_base_image` names, for which the template `base` stands in.
const E2B_BASE_IMAGE: &str = "e2bdev/base";

impl Build {
    fn mark_interrupted(&mut self) {
        let reason = "the server was restarted during the build; build it again";
        self.status = Status::Error;
        self.failure = Some((reason.to_owned(), None));
    }
}

/// Marks as failed the builds that an earlier server left under way. A node finds its own when their status is
/// asked for.
pub fn fail_interrupted_builds(store: &Store) {
    for key in keys::all(store) {
        for mut template in Template::table(store, Some(&key.name)).all() {
            let mut left = Vec::new();
            for build in template.builds.iter_mut().filter(|build| build.status == Status::Building) {
                build.mark_interrupted();
                left.push(TemplateSource::Image(image_of(&build.id)));
            }
            if !left.is_empty() {
                gabion_engine::images::template::release(store, EXTENSIONS, &left);
                let _ = template.save(&Records { store, library: None, owner: Some(&key.name) }, &key);
            }
        }
    }
}

/// The reply to a request for a build.
#[derive(Serialize)]
struct RequestedBuild<'a> {
    #[serde(rename = "templateID")]
    template_id: &'a str,
    #[serde(rename = "buildID")]
    build_id: &'a str,
    public: bool,
    names: Vec<&'a String>,
    aliases: Vec<&'a String>,
    tags: &'a [String],
}

/// Records a build that waits to be started, in a new template if the name is new.
pub fn request(call: &Call) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct BuildRequest {
        #[serde(alias = "alias")]
        name: String,
        tags: Option<Vec<String>>,
        cpu_count: Option<u64>,
        #[serde(rename = "memoryMB")]
        memory_mb: Option<u64>,
        max_cpu_count: Option<u64>,
        #[serde(rename = "maxMemoryMB")]
        max_memory_mb: Option<u64>,
        min_free_disk_mb: Option<u64>,
    }
    let ceiling = &call.server.ceiling;
    let asked: BuildRequest = call.json()?;
    let size = Size { cpu_count: asked.cpu_count, memory_mb: asked.memory_mb };
    let largest = Size { cpu_count: asked.max_cpu_count, memory_mb: asked.max_memory_mb };
    ceiling.check_size(size)?;
    ceiling.check_size(largest)?;
    size.check_within(largest)?;
    if asked.min_free_disk_mb.is_some_and(|wanted| wanted > ceiling.disk >> 20) {
        return Err(Failure::invalid(format!(
            "minFreeDiskMb is over this server's ceiling of {}",
            ceiling.disk >> 20
        )));
    }
    let (name, tag) = split(&asked.name);
    let mut tags =
        tags::check_all(&asked.tags.into_iter().flatten().chain(tag.map(str::to_owned)).collect::<Vec<_>>())?;
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.to_owned());
    }
    let build = Build { size, largest, tags, ..Build::new(ids::uuid()?, Time::now()) };
    let template = call.with_records(|| {
        let mut template = for_new_build(call, Some(name), &build.tags)?;
        // The tags are only tried here, on a copy. The build gets them when it is ready.
        template.clone().tag(&build.id, &build.tags)?;
        template.builds.push(build.clone());
        template.build_count += 1;
        template.save(&call.templates(), &call.key)?;
        Outcome::Ok(template)
    })?;
    let reply = RequestedBuild {
        template_id: &template.id,
        build_id: &build.id,
        public: false,
        names: template.names(),
        aliases: template.names(),
        tags: &build.tags,
    };
    Ok(Reply::new(StatusCode::ACCEPTED, reply))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct StartRequest {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Value>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

/// Whether the operator lets builds pull this image. A pull leaves from the host, so it needs their permission.
fn may_pull(server: &Server, name: &Reference) -> bool {
    let (host, port) = split_port(name.registry.server());
    let port = port.map_or(Ok(443), str::parse).unwrap_or_default();
    let by_name =
        |host: Host| server.ceiling.network.decide(&host, port).is_ok_and(|rule| rule.host() == Some(host));
    server.ceiling.pulls_from.contains(&name.registry) || Host::parse(host).is_ok_and(by_name)
}

/// Returns what a build starts from and, if that is a template, that template's build.
async fn resolve_base(call: &Call, request: &StartRequest) -> Outcome<(BaseImage, Option<Build>)> {
    let image = request
        .from_image
        .as_deref()
        .filter(|name| !name.is_empty())
        .map(Reference::parse)
        .transpose()
        .map_err(Failure::from_client_error)?;
    let template = match (request.from_template.as_deref().filter(|name| !name.is_empty()), image) {
        (Some(template), None) => template,
        (None, Some(image)) if image.registry.is_hub() && image.repository == E2B_BASE_IMAGE => BASE,
        (None, Some(image)) if image.registry.to_string() == TEMPLATE_REGISTRY => {
            return Err(Failure::forbidden("that image is the server's own"));
        }
        (None, Some(image)) => {
            return Ok((
                BaseImage::Image { may_pull: may_pull(&call.server, &image), name: image.to_string() },
                None,
            ));
        }
        _ => return Err(Failure::invalid("a build needs either fromImage or fromTemplate")),
    };
    let build = if request.from_template.is_some() {
        find_and_fetch(call, template).await?.1
    } else {
        super::base_build(&call.server)
    };
    match build.source()?.clone() {
        TemplateSource::Image(name) => Ok((BaseImage::Template(name), Some(build))),
        TemplateSource::Snapshot(_) => Err(Failure::unsupported("building on a snapshot")),
    }
}

/// Returns the user that a template's image sets. It is empty if there is none, and for any other kind of base.
fn template_user(store: &Store, base: &BaseImage) -> Outcome<String> {
    let BaseImage::Template(name) = base else { return Ok(String::new()) };
    let images = Images::open(store, &NoProgress, 0)?;
    Ok(images.get(&Reference::parse(name)?)?.configuration.config.user)
}

fn find_uploads(call: &Call, hashes: &[String]) -> Outcome<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for hash in hashes {
        let path = uploads::path(&call.server.store, &call.key, hash)?;
        if !path.exists() {
            return Err(Failure::invalid(format!("the files {hash} were not uploaded")));
        }
        paths.push(path);
    }
    Ok(paths)
}

/// Checks a build's start and ready commands. Returns `None` if it has neither.
fn parse_start_command(command: Option<String>, ready: Option<String>) -> Outcome<Option<StartCommand>> {
    let command = command.filter(|text| !text.is_empty());
    let ready = ready.filter(|text| !text.is_empty());
    if command.is_none() && ready.is_none() {
        return Ok(None);
    }
    if [&command, &ready].into_iter().flatten().any(|text| text.len() > 16 * 1024 || text.contains('\0')) {
        return Err(Failure::invalid("the start or ready command is over 16 KiB, or has a NUL in it"));
    }
    Ok(Some(StartCommand { command, ready }))
}

/// Returns the build with this id, if it waits to be started and the key's quota has room for it.
fn waiting_build<'a>(call: &Call, template: &'a mut Template, id: &str) -> Outcome<&'a mut Build> {
    let position = template
        .builds
        .iter()
        .position(|build| build.id == id)
        .ok_or_else(|| Failure::missing("build", id))?;
    if template.builds[position].status != Status::Waiting {
        return Err(Failure::conflict("the build has been started already"));
    }
    super::check_quota(call, template, &template.builds[position].tags)?;
    Ok(&mut template.builds[position])
}

/// Starts a build that has been requested. It goes on in the background after the reply.
pub async fn start(call: &Call, template: &str, id: &str) -> Outcome<Reply> {
    let server = &call.server;
    let request: StartRequest = call.json()?;
    if request.from_image_registry.is_some() {
        return Err(Failure::unsupported(
            "`fromImageRegistry`, since pulled images are shared between keys; the operator can pull it",
        ));
    }
    let (from, base_build) = resolve_base(call, &request).await?;
    let name = image_of(id);
    let user = template_user(&server.store, &from)?;
    let user = if user.is_empty() { None } else { Some(user.as_str()) };
    let dockerfile = Dockerfile::from_steps(&name, &request.steps, user)?;
    let uploads = find_uploads(call, &dockerfile.uploads)?;
    let own_start = parse_start_command(request.start_cmd, request.ready_cmd)?;
    let cancelled = Arc::new(Notify::new());
    let (template, build, log) = call.with_records(|| {
        server.builds.check_room_for(&call.key)?;
        let mut template = find_own(call, template)?;
        let build = waiting_build(call, &mut template, id)?;
        build.status = Status::Building;
        build.has_host_tools = base_build.as_ref().is_some_and(|base| base.has_host_tools);
        build.node = server.node.as_ref().map(|node| node.tag.clone());
        build.start = own_start.or(base_build.and_then(|base| base.start));
        let build = build.clone();
        let log = BuildLog::begin(&server.store, &call.key, id)?;
        template.save(&call.templates(), &call.key)?;
        server.builds.note_started(id, &call.key, cancelled.clone());
        Outcome::Ok((template.id, build, log))
    })?;
    let recipe = Recipe {
        name,
        from,
        has_host_tools: build.has_host_tools,
        steps: dockerfile.text.clone(),
        uploads,
        flags: server.ceiling.flags.clone(),
        owner: call.key.name.clone(),
        uses_cache: request.force != Some(true) && request.steps.iter().all(|step| step.force != Some(true)),
    };
    let job = BuildJob { server: server.clone(), key: call.key.clone(), template, build, dockerfile, log };
    tokio::spawn(job.run(recipe, cancelled));
    Ok(Reply::new(StatusCode::ACCEPTED, Empty {}))
}

/// Finds a template in order to report on a build. In a cluster, only the node that runs a build may report on it,
/// or mark it as failed after a restart.
fn find_for_status(call: &Call, name: &str, id: &str) -> Outcome<Template> {
    let Some(node) = &call.server.node else { return find(call, name) };
    call.with_records(|| {
        let is_under_way = call.server.builds.is_under_way(id);
        let mut template = find(call, name)?;
        match template.builds.iter_mut().find(|build| build.id == id && build.status == Status::Building) {
            Some(Build { node: Some(other), .. }) if *other != node.tag => {
                return Err(Failure::elsewhere(other));
            }
            Some(build) if !is_under_way => build.mark_interrupted(),
            _ => return Ok(template),
        }
        template.save(&call.templates(), &call.key)?;
        Outcome::Ok(template)
    })
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusReply<'a> {
    #[serde(rename = "templateID")]
    template_id: &'a str,
    #[serde(rename = "buildID")]
    build_id: &'a str,
    status: Status,
    logs: Vec<&'a str>,
    log_entries: &'a [LogEntry],
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<FailureReason<'a>>,
}

#[derive(Serialize)]
struct FailureReason<'a> {
    message: String,
    step: &'a str,
}

pub fn status(call: &Call, template: &str, id: &str) -> Outcome<Reply> {
    let query = call.query(&["logsOffset", "limit", "level"])?;
    let template = find_for_status(call, template, id)?;
    let build =
        template.builds.iter().find(|build| build.id == id).ok_or_else(|| Failure::missing("build", id))?;
    let min_rank = log_level::min_rank(&query)?;
    let entries = build_log::read(&call.server.store, &call.key, id)
        .filter(|entry| log_level::rank(&entry.level) >= min_rank);
    let entries = entries.skip(query.value("logsOffset")?.unwrap_or(0)).take(query.limit(1000, 1000)?);
    let entries: Vec<LogEntry> = tokio::task::block_in_place(|| entries.collect());
    Ok(Reply::ok(StatusReply {
        template_id: &template.id,
        build_id: id,
        status: build.status,
        logs: entries.iter().map(|entry| entry.message.as_str()).collect(),
        log_entries: &entries,
        reason: build.failure.as_ref().map(|(message, step)| FailureReason {
            message: gabion_base::text::escape(message),
            step: step.as_deref().unwrap_or("base"),
        }),
    }))
}
