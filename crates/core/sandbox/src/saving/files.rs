//! Turns a sandbox's files into layers. A stopped sandbox gives its directories up, and a paused one is copied.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, Time, tree};
use gabion_review::{CleanupPlan, Ledger, LowerLayers};
use gabion_store::{Area, ComposeMethod, CopiedFiles, KeptBaseline, Lease, SavedState, Stack, StoredPath};

use super::RestoreOver;
use crate::restart::leave_out_of_layers;
use crate::sandboxes::StoredSandbox;

/// File times advance in ticks of at most this length.
const MAX_FILE_CLOCK_TICK: Duration = Duration::from_millis(11);

/// For each area, the layer that it was last copied to and the files in that layer.
type AreaCopies = BTreeMap<StoredPath, (String, CopiedFiles)>;

impl StoredSandbox {
    pub(super) fn save_files(&mut self, lease: &Lease, over: RestoreOver) -> Result<SavedState> {
        let keeps_baseline = self.record.baseline.is_some()
            && (over == RestoreOver::SameBaseline
                || gabion_review::has_git_work(self.subject(), &Ledger::load(self.subject())?)?);
        if self.hold_channel.is_some() {
            self.save_by_copying(lease, keeps_baseline)
        } else {
            self.save_by_freezing(lease, keeps_baseline)
        }
    }

    /// Plans which paths the saved files do without, and which repositories they keep as the sandbox knows them.
    fn plan_cleanup(&self, keeps_baseline: bool) -> Result<CleanupPlan> {
        if !keeps_baseline {
            return gabion_review::plan_cleanup(self.subject(), LowerLayers::Unknown);
        }
        let repositories_with_work = Ledger::load(self.subject())?.repositories(&self.record);
        Ok(CleanupPlan { repositories_with_work, ..CleanupPlan::default() })
    }

    /// Saves a stopped sandbox by turning its upper directories into layers.
    fn save_by_freezing(&mut self, lease: &Lease, keeps_baseline: bool) -> Result<SavedState> {
        gabion_review::roll_back_renames(self.subject())?;
        // A sandbox with a baseline goes on with it, and there it still needs all that was synced into it.
        if self.record.baseline.is_none() {
            self.remove_obsolete_files(lease, LowerLayers::Unknown)?;
        }
        let cleanup = self.plan_cleanup(keeps_baseline)?;
        self.store.freeze(lease, &self.sandbox, &mut self.record)?;
        self.compact_layers(lease)?;
        let mut areas = self.record.areas.clone();
        for area in &mut areas {
            leave_out_of_layers(&self.store, lease, area, &cleanup.obsolete)?;
        }
        self.build_saved_state(lease, areas, cleanup, keeps_baseline)
    }

    fn compact_layers(&mut self, lease: &Lease) -> Result<()> {
        let mut compacted = self.record.clone();
        for area in &mut compacted.areas {
            self.store.compact(lease, area)?;
        }
        if compacted.areas != self.record.areas {
            self.sync_filesystem()?;
            self.sandbox.save_durably(&compacted)?;
            self.record = compacted;
        }
        Ok(())
    }

    /// Saves a paused sandbox by copying its upper directories. The copy shares unchanged files with the last one.
    pub(super) fn save_by_copying(&self, lease: &Lease, keeps_baseline: bool) -> Result<SavedState> {
        let store = &self.store;
        let began = Instant::now();
        // After this, a write through a mapping moves the file's change time again.
        self.sync_filesystem()?;
        let cleanup = self.plan_cleanup(keeps_baseline)?;
        let copies_path = self.sandbox.path().join("copies");
        let mut earlier_copies = read_copies(&copies_path).unwrap_or_default();
        let mut copies = AreaCopies::new();
        let mut areas = self.record.areas.clone();
        for area in &mut areas {
            leave_out_of_layers(store, lease, area, &cleanup.obsolete)?;
            let upper = area.upper.take();
            let stack = Stack::new(upper.and_then(|upper| tree::open_dir(&self.sandbox, &upper.0).ok()));
            if stack.entries().cannot_on("read the sandbox's", &area.target)?.is_empty() {
                continue;
            }
            let target = StoredPath(area.target.clone());
            let earlier = earlier_copies.remove(&target);
            let earlier = earlier.and_then(|(layer, files)| Some((store.open_layer(&layer).ok()?, files)));
            let is_obsolete = |path: &Path| cleanup.obsolete.contains(&area.target.join(path));
            let mut copied = CopiedFiles::default();
            let layer = store.compose(
                lease,
                &stack,
                ComposeMethod::Copy { earlier, made: &mut copied },
                &is_obsolete,
            )?;
            copies.insert(target, (layer.clone(), copied));
            area.layers.insert(0, layer);
            store.compact(lease, area)?;
        }
        let saved = self.build_saved_state(lease, areas, cleanup, keeps_baseline)?;
        // The copies reach the disk before anything says that they can be shared.
        self.sync_filesystem()?;
        if let Ok(bytes) = postcard::to_stdvec(&copies) {
            let _ = gabion_store::write_atomically(&copies_path, &bytes);
        }
        std::thread::sleep(MAX_FILE_CLOCK_TICK.saturating_sub(began.elapsed()));
        Ok(saved)
    }

    /// Describes the saved `areas`, and stores the ledger that goes with them.
    fn build_saved_state(
        &self,
        lease: &Lease,
        mut areas: Vec<Area>,
        cleanup: CleanupPlan,
        keeps_baseline: bool,
    ) -> Result<SavedState> {
        let record = self.record.clone();
        let baseline = match record.baseline {
            Some(baseline) if keeps_baseline => {
                self.store.sync_baseline(&baseline)?;
                Some(KeptBaseline { baseline, withheld: record.withheld, trusted: record.trusted })
            }
            _ => None,
        };
        let ledger = if record.project.is_some() || baseline.is_some() {
            gabion_review::renew_ledger(self.subject())?
        } else {
            gabion_review::add_missing_whiteouts(self.subject(), lease, &mut areas)?;
            gabion_review::carry_ledger_over(self.subject(), &cleanup.obsolete)?
        };
        let ledger_layer = match ledger {
            Some(bytes) => Some(self.store.make_file_layer(lease, |path| std::fs::write(path, bytes))?),
            None => None,
        };
        areas.retain(|area| !area.layers.is_empty());
        Ok(SavedState {
            name: None,
            created: Time::now(),
            source: self.sandbox.name.clone(),
            workspace: record.workspace,
            workspace_mode: record.workspace_mode,
            areas,
            repositories: cleanup.repositories_with_work,
            ledger: ledger_layer,
            project: record.project,
            baseline,
            image: record.image,
            isolation: record.isolation,
            vm_accel: record.vm_accel,
            memory: None,
        })
    }
}

fn read_copies(path: &Path) -> Option<AreaCopies> {
    postcard::from_bytes(&std::fs::read(path).ok()?).ok()
}
