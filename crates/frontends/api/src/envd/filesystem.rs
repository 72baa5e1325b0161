//! The service `filesystem.Filesystem`: all file calls but reading and writing.

use std::collections::BTreeMap;

use gabion_base::Time;
use gabion_engine::SupervisorRequest;
use gabion_guest::calls::{Action, Answer, Entry};
use gabion_http::{Empty, Failure, Outcome, Reply, Request, Response, to_json};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::calls::{FileCall, WATCHER};
use super::rpc;
use crate::served::ServedSandbox;

/// The request of any of the service's methods, with the fields of them all.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct FilesystemRequest {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    /// This is ignored: a volume is not a network mount here, so it can always be watched.
    #[serde(rename = "allowNetworkMounts", alias = "allow_network_mounts")]
    _allows_mounts: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EntryInfo<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    kind: String,
    path: &'a str,
    /// Protobuf's JSON has 64-bit integers as strings.
    size: String,
    mode: u32,
    permissions: String,
    owner: &'a str,
    group: &'a str,
    modified_time: Time,
    symlink_target: Option<&'a str>,
    is_symlink: bool,
    metadata: BTreeMap<String, String>,
}

/// One answer to a file call: an entry, or an event of a watch.
#[derive(Serialize)]
#[serde(untagged)]
enum AnswerInfo<'a> {
    Entry(EntryInfo<'a>),
    Event {
        name: &'a str,
        #[serde(rename = "type")]
        kind: String,
        entry: Option<EntryInfo<'a>>,
    },
}

#[derive(Serialize)]
struct EntryReply<'a> {
    entry: Option<AnswerInfo<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WatcherReply {
    watcher_id: String,
}

/// A message in the stream of `WatchDir`.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum WatchMessage<'a> {
    Start {},
    Keepalive {},
    Filesystem(&'a Option<AnswerInfo<'a>>),
}

pub(super) fn name_of(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

pub(super) fn metadata_of(entry: &Entry) -> BTreeMap<String, String> {
    entry.metadata.iter().cloned().collect()
}

fn describe(entry: &Entry) -> EntryInfo<'_> {
    let (kind, letter) = match (&entry.link, FileType::from_raw_mode(entry.mode)) {
        (Some((_, Some(true))), _) => ("DIRECTORY", 'L'),
        (Some((_, Some(false))), _) => ("FILE", 'L'),
        (Some((_, None)), _) => ("SYMLINK", 'L'),
        (None, FileType::Directory) => ("DIRECTORY", 'd'),
        (None, _) => ("FILE", '-'),
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, bit)| if entry.mode & (0o400 >> index) == 0 { '-' } else { bit });
    EntryInfo {
        name: name_of(entry),
        kind: format!("FILE_TYPE_{kind}"),
        path: &entry.path,
        size: entry.size.min(i64::MAX as u64).to_string(),
        mode: entry.mode & 0o777,
        permissions: std::iter::once(letter).chain(bits).collect(),
        owner: &entry.owner,
        group: &entry.group,
        modified_time: entry.modified,
        symlink_target: entry.link.as_ref().map(|(target, _)| target.as_str()),
        is_symlink: entry.link.is_some(),
        metadata: metadata_of(entry),
    }
}

fn describe_answer(answer: &Answer) -> Option<AnswerInfo<'_>> {
    match answer {
        Answer::Entry(entry) => Some(AnswerInfo::Entry(describe(entry))),
        Answer::Event { name, kind, entry } => {
            let kind = ["CREATE", "WRITE", "REMOVE", "RENAME", "CHMOD"][*kind as usize];
            Some(AnswerInfo::Event {
                name,
                kind: format!("EVENT_TYPE_{kind}"),
                entry: entry.as_ref().map(describe),
            })
        }
        Answer::Done | Answer::Failed { .. } => None,
    }
}

/// Replies with an object that has one list, in `field`. The list is written item by item, since a tree of JSON
/// values would be many times its size.
fn list_response(field: &str, batch: &[Answer]) -> Response {
    let items = batch
        .iter()
        .filter_map(describe_answer)
        .map(|item| to_json(item).to_string())
        .collect::<Vec<_>>()
        .join(",");
    gabion_http::respond(
        hyper::StatusCode::OK,
        "application/json",
        gabion_http::whole(format!("{{\"{field}\":[{items}]}}")),
    )
}

pub(super) async fn answer(
    served: ServedSandbox,
    user: Option<String>,
    method: &str,
    request: &mut Request,
) -> Outcome<Response> {
    let asked: FilesystemRequest =
        if method == "WatchDir" { rpc::only_message(request).await } else { rpc::message(request).await }?;
    let watch = |is_polled| Action::Watch {
        is_recursive: asked.recursive,
        has_entries: asked.include_entry,
        is_polled,
    };
    let action = match method {
        "GetWatcherEvents" | "RemoveWatcher" => {
            return poll_watcher(&served, &asked.watcher_id, method == "RemoveWatcher").await;
        }
        // An empty path would stand for the whole home directory.
        "Move" | "Remove" if asked.path.is_empty() || (method == "Move" && asked.destination.is_empty()) => {
            return Err(Failure::invalid("the path is empty"));
        }
        "Stat" => Action::Stat,
        "MakeDir" => Action::MakeDirectory,
        "Move" => Action::MoveTo(asked.destination),
        "Remove" => Action::Remove,
        "ListDir" => Action::List { depth: asked.depth.max(1) },
        "WatchDir" => watch(false),
        "CreateWatcher" => watch(true),
        _ => return Err(Failure::no_route(&request.head.method, request.head.uri.path())),
    };
    let mut answers = FileCall::start(&served, user, asked.path, action).await?;
    let batch = answers.batch().await?;
    Ok(match method {
        "ListDir" => list_response("entries", &batch),
        "WatchDir" => stream_events(answers, request)?,
        "CreateWatcher" => Reply::ok(WatcherReply { watcher_id: watcher_id(&served, answers.job) }).into(),
        "Remove" => Reply::ok(Empty {}).into(),
        _ => Reply::ok(EntryReply { entry: batch.first().and_then(describe_answer) }).into(),
    })
}

fn watcher_id(served: &ServedSandbox, job: u32) -> String {
    format!("w{}-{job}", served.stored.record.generation)
}

/// Returns a watcher's events since the last poll, or with `removes` ends the watcher.
async fn poll_watcher(served: &ServedSandbox, id: &str, removes: bool) -> Outcome<Response> {
    let mut watchers =
        served.commands().await?.into_iter().filter(|command| command.label.as_deref() == Some(WATCHER));
    let job = watchers
        .find(|watcher| watcher_id(served, watcher.id) == id)
        .ok_or_else(|| Failure::missing("watcher", id))?
        .id;
    let mut answers =
        FileCall::from_reply(served.ask(&SupervisorRequest::Attach(job), super::refusal).await?)?;
    if removes {
        answers.feed(Vec::new()).await?;
        while answers.bytes().await?.is_some() {}
        return Ok(Reply::ok(Empty {}).into());
    }
    // The batch is read in a task of its own, so that a client that disconnects cannot leave half of it for the next.
    let batch = tokio::spawn(async move {
        answers.feed(vec![0]).await?;
        answers.batch().await
    });
    Ok(list_response("events", &batch.await.map_err(|_| Failure::gone())??))
}

/// Streams the events of a watch until the client goes or the watch fails.
fn stream_events(mut answers: FileCall, request: &Request) -> Outcome<Response> {
    let (listener, response) = rpc::stream(request, WatchMessage::Start {}, WatchMessage::Keepalive {})?;
    tokio::spawn(async move {
        let failure = loop {
            let answer = tokio::select! {
                answer = answers.next() => answer,
                () = listener.closed() => return,
            };
            let event = match answer {
                Ok(event) => event,
                Err(failure) => break failure,
            };
            let frame = rpc::frame(WatchMessage::Filesystem(&describe_answer(&event)));
            if !listener.send(frame).await {
                return;
            }
        };
        listener.send(rpc::last_frame(Err(&failure))).await;
    });
    Ok(response)
}
