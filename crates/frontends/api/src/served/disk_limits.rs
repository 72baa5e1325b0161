//! Keeps snapshots, forks and reboots from adding to a sandbox's disk without end. The sandbox's own limit counts
//! only what it has written since the last of them.

use gabion_engine::disk_charge_of;
use gabion_http::{Failure, Outcome};
use gabion_policy::units::show_size;

use super::ServedSandbox;
use crate::server::Server;

/// A margin for what a sandbox writes before its limit stops it, and for tidying up after that.
const OVERSHOOT: u64 = 1 << 30;

impl ServedSandbox {
    fn check_files_within(&self, server: &Server, limit: u64, purpose: &str) -> Outcome<()> {
        let layers = self
            .stored
            .record
            .areas
            .iter()
            .flat_map(|area| &area.layers)
            .map(|id| server.store.layer_path(id));
        let directories: Vec<_> = layers.chain([self.stored.sandbox.path().to_owned()]).collect();
        if tokio::task::block_in_place(|| disk_charge_of(&directories)) > limit {
            return Err(Failure::no_space(format!(
                "the sandbox's files, with those that its snapshots saved, are over {}, so it cannot be {purpose}; \
                 the operator can raise that: gabion serve --disk",
                show_size(limit)
            )));
        }
        Ok(())
    }

    pub fn check_room_to_save(&self, server: &Server) -> Outcome<()> {
        self.check_files_within(server, server.ceiling.disk, "saved")
    }

    pub fn check_room_to_start(&self, server: &Server) -> Outcome<()> {
        self.check_files_within(
            server,
            server.ceiling.disk.saturating_mul(2).saturating_add(OVERSHOOT),
            "started",
        )?;
        self.check_volumes(server)
    }

    pub fn check_volumes(&self, server: &Server) -> Outcome<()> {
        for (id, _) in &self.service.volumes {
            check_volume(server, &self.entry.owner, id)?;
        }
        Ok(())
    }
}

/// Fails if a volume is over the limit on disk. Each sandbox can add up to its own limit, so such a volume is not
/// mounted again.
pub fn check_volume(server: &Server, key: &str, id: &str) -> Outcome<()> {
    server
        .check_volumes_here(key)
        .map_err(|_| Failure::unavailable("the sandbox's volumes are moving to another node"))?;
    server.meters.open(&server.store.volume_path(key, id), server.ceiling.disk, "the volume", 0).map(drop)
}
