//! Moves a sandbox, or a key's volumes, to another node through the registry. The source deletes nothing until it
//! has heard that the other node has the sandbox, and lets nobody use it while that is in doubt.

use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Time, lock};
use gabion_engine::images::parcels::ParcelItem;
use gabion_engine::operation::Operation;
use gabion_engine::sandboxes::State;
use gabion_engine::served::ServedSandboxSpec;
use gabion_http::{Failure, Outcome, observe};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_protocol::wire::{self, Claim, Recipient, RouterRequest};
use gabion_store::{AtDeadline, Service};
use serde_json::json;

use crate::node::Node;
use crate::node::claims::CLAIMED_FOR;
use crate::node::moves::Move;
use crate::records::notes::SandboxNotes;
use crate::sandboxes::lifecycle;
use crate::served::{ServedSandbox, launch};
use crate::server::Server;
use crate::server::index::{Admission, IndexEntry, marker};
use crate::{key_files, volumes};

/// Boots a stopped sandbox, if its client takes it to be running.
pub async fn start_again(server: &Server, entry: &Arc<IndexEntry>) {
    let Some((_guard, served)) = ServedSandbox::lock_and_read(server, entry).await else { return };
    let deadline = served.service.deadline;
    if served.state == State::Stopped
        && served.service.at_deadline != AtDeadline::Nothing
        && deadline > Time::now()
        && let Err(failure) = lifecycle::resume(server, served, deadline, true).await
    {
        observe::warn("not-restarted", json!({ "sandbox": entry.id, "message": failure.message }));
    }
}

/// Boots the sandboxes again when the node starts, since a pod's end takes all processes with it. Requests for a
/// sandbox wait until it is back.
pub async fn revive(server: &Arc<Server>, node: &Node) {
    let permits = Arc::new(tokio::sync::Semaphore::new(8));
    for entry in server.index.all().into_iter().filter(|entry| node.moves.check_here(&entry.id).is_ok()) {
        let server = server.clone();
        let permits = permits.clone();
        let closed = node.gates.close(&entry.id).await;
        tokio::spawn(async move {
            let _closed = closed;
            let _permit = permits.acquire().await;
            start_again(&server, &entry).await;
        });
    }
}

/// Moves a sandbox to the node `to`. The caller has closed its gate. After a failure the sandbox is still here, and
/// the caller starts it again.
pub async fn depart(server: &Server, node: &Node, entry: &Arc<IndexEntry>, to: &str) -> Outcome<()> {
    let Some((_guard, served)) = ServedSandbox::lock_and_read(server, entry).await else { return Ok(()) };
    let sandbox = entry.id.clone();
    let service = served.service.clone();
    let flags = served.flags().to_vec();
    let order = ServedSandboxSpec { name: sandbox.clone(), flags: Vec::new(), service: Service::default() };
    let moving =
        Move { id: format!("move-{}", ids::random(12)?), sandbox, to: to.to_owned(), service, flags };

    node.library.send(Some(&entry.owner), &moving.id, ParcelItem::Sandbox(Box::new(order))).await?;
    tokio::task::block_in_place(|| node.moves.departures.put(&entry.id, &moving))?;
    lock(&node.moves.doubtful).insert(entry.id.clone(), moving.clone());
    conclude(server, node, &moving).await
}

/// Asks the destination to take the sandbox, which it does only once, and removes the sandbox here if it has.
pub async fn conclude(server: &Server, node: &Node, moving: &Move) -> Outcome<()> {
    let id = &moving.sandbox;
    let key = moving.service.owner.as_deref().unwrap_or_default();
    let answered = if server.store.has_sandbox(id) {
        node.relay(Recipient::Node(moving.to.clone()), key, "arrive", json!(moving)).await?
    } else {
        // The sandbox has been handed over already, or has expired.
        Some(Ok(serde_json::Value::Null))
    };
    let taken = match answered {
        Some(Ok(refusal)) => match refusal.as_str() {
            Some(reason) => Err(Failure::unavailable(reason)),
            None => Ok(moving.to.clone()),
        },
        // The destination failed before it could look whether an earlier attempt had got through.
        Some(Err(failure)) => return Err(failure),
        None => {
            let holders: Vec<String> = node.ask(&RouterRequest::Holders(id.clone())).await?;
            let gone = || Failure::unavailable("the node that it was moving to has gone");
            holders.into_iter().find(|tag| *tag != node.tag).ok_or_else(gone)
        }
    };
    if let Ok(to) = &taken {
        remove_departed(server, node, key, id, to).await?;
    }
    tokio::task::block_in_place(|| node.moves.departures.remove(id))?;
    lock(&node.moves.doubtful).remove(id);
    let _ = node.library.delete(Some(key), &moving.id);
    taken.map(drop)
}

/// Removes all that this node has of a sandbox that the node `to` has taken, and redirects its requests there.
async fn remove_departed(server: &Server, node: &Node, key: &str, id: &str, to: &str) -> Outcome<()> {
    lock(&node.moves.gone).insert(id.to_owned(), (to.to_owned(), Time::now()));
    let recent = server.index.get(id).filter(|entry| Time::now().since(entry.created) < CLAIMED_FOR);
    if let Some(attempt) = recent.and_then(|entry| entry.attempt.clone()) {
        let claim = Claim { attempt, proposed: to.to_owned(), refused: vec![node.tag.clone()] };
        let _ = node.ask::<()>(&RouterRequest::Reclaim(claim)).await;
    }
    if server.store.has_sandbox(id) {
        server.workers.run(Operation::Remove { name: id.to_owned(), force: true }).await?;
    }
    server.index.forget(id);
    let _ = std::fs::remove_file(marker(&server.store, key, id));
    for log in server.store.logs().iter().filter(|log| log.name == id) {
        let _ = std::fs::remove_file(&log.path);
    }
    lock(&node.guests).remove(id);
    observe::info("moved", json!({ "sandbox": id, "key": key, "to": to }));
    Ok(())
}

/// Removes what there is of a sandbox that has not arrived whole.
async fn remove_partial(server: &Server, id: &str) -> Outcome<()> {
    server.index.forget(id);
    if server.store.has_sandbox(id) {
        server.workers.run(Operation::Remove { name: id.to_owned(), force: true }).await?;
    }
    Ok(())
}

/// Fetches a moving sandbox from the registry, and adds it to the index.
async fn receive_sandbox(server: &Server, node: &Node, key: &Key, moving: &Move) -> Outcome<()> {
    let Move { sandbox: id, service, flags, .. } = moving;
    // A crash may have left a part of the sandbox. A whole one stays, since clients may have used it.
    if server.index.get(id).is_some() && marker(&server.store, &key.name, id).exists() {
        return Ok(());
    }
    remove_partial(server, id).await?;
    let mut notes: SandboxNotes = serde_json::from_str(&service.notes).cannot("read the sandbox's notes")?;
    let created = notes.created.unwrap_or(Time::now());
    let entry = IndexEntry::new(id.clone(), key.name.clone(), created, notes.attempt.clone());
    let follows_volumes = !service.volumes.is_empty();
    if follows_volumes && node.volumes_elsewhere(&key.name).is_some() {
        return Err(Failure::unavailable("its volumes are on another node"));
    }
    let (_guard, entry) = server.index.insert(entry, Admission::Moved { follows_volumes })?;
    let order = launch::order(server, id, service, &mut notes, flags)?;
    node.library.receive(Some(&key.name), &moving.id, ParcelItem::Sandbox(Box::new(order))).await?;
    entry.note_start(service);
    Ok(entry.write_marker(&server.store)?)
}

/// Takes a sandbox that another node sends. Returns the reason if it is certain that the sandbox has not been
/// taken.
pub async fn arrive(server: &Server, node: &Node, key: Key, moving: Move) -> Outcome<Option<String>> {
    let Move { id: move_id, sandbox: id, service, .. } = &moving;
    if !ids::is_id(id) || !ids::is_id(move_id) || service.owner.as_ref() != Some(&key.name) {
        return Err(Failure::invalid("the move is malformed"));
    }
    let _closed = node.gates.close(id).await;
    if node.moves.arrivals.get(move_id)?.is_some() {
        return Ok(None);
    }
    if lock(&node.moves.doubtful).contains_key(id) {
        return Ok(Some("its earlier move from there has not been concluded".to_owned()));
    }
    if let Err(failure) = receive_sandbox(server, node, &key, &moving).await {
        remove_partial(server, id).await?;
        return Ok(Some(failure.message));
    }
    // Syncing the filesystem also brings the marker to the disk.
    let root = std::fs::File::open(server.store.path()).cannot("sync the state directory")?;
    tokio::task::block_in_place(|| {
        rustix::fs::syncfs(root).cannot("sync the state directory")?;
        node.moves.arrivals.put(move_id, &(move_id.clone(), Time::now()))
    })?;
    lock(&node.moves.gone).remove(id);
    if node.is_guest(id) {
        lock(&node.guests).insert(id.clone());
    }
    if let Some(entry) = server.index.get(id) {
        start_again(server, &entry).await;
    }
    Ok(None)
}

/// The id of each volume, with its tag in the registry.
type VolumeTags = Vec<(String, String)>;

/// Moves a key's volumes to the node `to`. The caller has closed their gate, and has stopped the sandboxes that
/// have them mounted.
pub async fn send_volumes(server: &Arc<Server>, node: &Node, key: &Key, to: &str) -> Outcome<()> {
    let store = &server.store;
    let owner = Some(key.name.as_str());
    let mut volume_tags = VolumeTags::new();
    let sent = async {
        for id in volumes::ids(store, key) {
            let tag = format!("move-{}", ids::random(12)?);
            let path = store.volume_path(&key.name, &id);
            node.library.send(owner, &tag, ParcelItem::Volume(path)).await?;
            volume_tags.push((id, tag));
        }
        let answered =
            node.relay(Recipient::Node(to.to_owned()), &key.name, "volumes", json!(volume_tags)).await?;
        answered.unwrap_or_else(|| Err(Failure::unavailable("the node that they were moving to has gone")))
    };
    let sent = sent.await;
    for (_, tag) in &volume_tags {
        let _ = node.library.delete(owner, tag);
    }
    sent?;
    // A reply that was lost may hide that the volumes are the other node's now, so nothing goes on here until that is known.
    let hand_over = || Ok(([(wire::VOLUMES_NODE.to_owned(), Some(to.to_owned()))].into(), ()));
    while node.volumes_elsewhere(&key.name).is_none()
        && let Err(failure) = key_files::amend(server, node, &key.name, hand_over).await
    {
        if node.keyring.get(&key.name).is_none() {
            return Err(failure);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    observe::info("moved", json!({ "key": key.name, "volumes": volume_tags.len(), "to": to }));
    for (id, _) in &volume_tags {
        volumes::discard(store, &key.name, id)?;
    }
    Ok(())
}

/// Fetches the volumes that another node has sent to the registry.
pub async fn take_volumes(server: &Server, node: &Node, key: &Key, volume_tags: VolumeTags) -> Outcome<()> {
    node.check_open()?;
    let _closed = node.gates.close(&wire::volumes_of(&key.name)).await;
    if node.volumes_elsewhere(&key.name).is_none() {
        return Err(Failure::conflict("the volumes are here already"));
    }
    for (id, tag) in volume_tags.iter().filter(|(id, tag)| ids::is_id(id) && ids::is_id(tag)) {
        // An attempt that was given up may have left an older copy.
        volumes::discard(&server.store, &key.name, id)?;
        let path = server.store.volume_path(&key.name, id);
        node.library.receive(Some(&key.name), tag, ParcelItem::Volume(path)).await?;
    }
    Ok(())
}
