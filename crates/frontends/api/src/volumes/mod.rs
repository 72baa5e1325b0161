//! Volumes: directories that outlast sandboxes, and that several sandboxes can have mounted at once.

pub mod content;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Result, Time, entry};
use gabion_http::{Failure, Outcome, Reply};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_protocol::wire::VOLUMES_NODE;
use gabion_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::call::Call;
use crate::node::keyring::Changes;
use crate::records::json_table::{self, JsonTable};
use crate::served::{ServedSandbox, disk_limits};
use crate::{key_files, keys};

#[derive(Serialize, Deserialize)]
pub struct Volume {
    id: String,
    name: String,
    created: Time,
}

/// A volume as a list shows it.
#[derive(Serialize)]
struct VolumeSummary<'a> {
    #[serde(rename = "volumeID")]
    volume_id: &'a str,
    name: &'a str,
}

/// A volume with what a client needs in order to reach its files.
#[derive(Serialize)]
struct VolumeDetail<'a> {
    #[serde(flatten)]
    summary: VolumeSummary<'a>,
    token: String,
    domain: &'a str,
}

pub fn table(store: &Store, key: &Key) -> JsonTable<Volume> {
    JsonTable::at(keys::directory(store, key, "volumes"))
}

/// Returns the map of ids that all of the server's sandboxes have.
fn id_map() -> Result<IdMap> {
    Ok(gabion_jail::image_id_map(Ids::ORDINARY)?.unwrap_or(IdMap::Single))
}

impl Volume {
    fn summary(&self) -> VolumeSummary<'_> {
        VolumeSummary { volume_id: &self.id, name: &self.name }
    }

    fn describe<'a>(&'a self, call: &'a Call) -> VolumeDetail<'a> {
        // The token starts with the key's name, since the calls that carry it have no API key.
        let token = format!("{}.{}", call.key.name, call.key.derive_token("volume", &self.id));
        VolumeDetail { summary: self.summary(), token, domain: &call.server.domain }
    }
}

fn find(call: &Call, id: &str) -> Outcome<Volume> {
    table(&call.server.store, &call.key).get(id)?.ok_or_else(|| Failure::missing("volume", id))
}

pub fn ids(store: &Store, key: &Key) -> Vec<String> {
    table(store, key).all().into_iter().map(|volume| volume.id).collect()
}

/// Removes a volume's files, if they are on this machine.
pub fn discard(store: &Store, key: &str, id: &str) -> Outcome<()> {
    let path = store.volume_path(key, id);
    let delete = || store.discard(&path).cannot("remove the volume")?.delete();
    if path.exists() {
        tokio::task::block_in_place(delete)?;
    }
    Ok(())
}

/// Returns the id of the volume with this name, if it can be mounted here.
pub fn for_mounting(call: &Call, name: &str) -> Outcome<String> {
    call.server.check_volumes_here(&call.key.name)?;
    let volume = table(&call.server.store, &call.key).all().into_iter().find(|volume| volume.name == name);
    let id = volume.ok_or_else(|| Failure::missing("volume", name))?.id;
    disk_limits::check_volume(&call.server, &call.key.name, &id)?;
    Ok(id)
}

pub async fn create(call: &Call) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct CreateRequest {
        name: String,
    }
    let store = &call.server.store;
    let CreateRequest { name } = call.json()?;
    if !ids::is_id(&name) {
        return Err(Failure::invalid(
            "a volume's name has up to 128 letters, digits, hyphens and underscores",
        ));
    }
    let volume = Volume { id: ids::uuid()?, name, created: Time::now() };
    let path = store.volume_path(&call.key.name, &volume.id);
    let node = call.server.node.as_ref();
    let plan = || {
        call.server.check_volumes_here(&call.key.name)?;
        if let Some(node) = node {
            node.check_open()?;
        }
        let all = table(store, &call.key).all();
        if all.iter().any(|known| known.name == volume.name) {
            return Err(Failure::conflict(format!("a volume called {} exists", volume.name)));
        }
        if all.len() >= call.key.quotas.volumes {
            return Err(Failure::over_quota("volumes", call.key.quotas.volumes, &call.key.name));
        }
        json_table::make_directory(&path)?;
        let Ids { uid, gid } = id_map()?.on_host(Ids::ORDINARY, Ids::of_caller());
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o777))
            .cannot("make the volume")?;
        entry::set_owner((rustix::fs::CWD, path.as_os_str()), (uid, gid)).cannot("make the volume")?;
        let mut changes =
            Changes::from([(format!("volumes.{}.json", volume.id), Some(json!(volume).to_string()))]);
        if let Some(node) = node {
            changes.insert(VOLUMES_NODE.to_owned(), Some(node.tag.clone()));
        }
        Ok((changes, ()))
    };
    key_files::change(call, plan).await?;
    Ok(Reply::created(volume.describe(call)))
}

pub fn list(call: &Call) -> Outcome<Reply> {
    call.query(&[])?;
    let mut all = table(&call.server.store, &call.key).all();
    all.sort_by_key(|volume| volume.created);
    Ok(Reply::ok(all.iter().map(Volume::summary).collect::<Vec<_>>()))
}

pub fn detail(call: &Call, id: &str) -> Outcome<Reply> {
    call.query(&[])?;
    Ok(Reply::ok(find(call, id)?.describe(call)))
}

pub async fn destroy(call: &Call, id: &str) -> Outcome<Reply> {
    let store = &call.server.store;
    let plan = || {
        let volume = find(call, id)?;
        let mut sandboxes = call
            .server
            .index
            .of_key(&call.key)
            .into_iter()
            .filter_map(|entry| ServedSandbox::read_unexpired(store, &entry));
        if let Some(user) =
            sandboxes.find(|served| served.service.volumes.iter().any(|(known, _)| known == id))
        {
            return Err(Failure::conflict(format!(
                "the sandbox {} has the volume mounted; kill it first",
                user.id()
            )));
        }
        let mut changes = Changes::from([(format!("volumes.{}.json", volume.id), None)]);
        let is_last = ids(store, &call.key) == [id];
        if is_last {
            changes.insert(VOLUMES_NODE.to_owned(), None);
        }
        Ok((changes, ()))
    };
    key_files::change(call, plan).await?;
    discard(store, &call.key.name, id)?;
    Ok(Reply::no_content())
}
