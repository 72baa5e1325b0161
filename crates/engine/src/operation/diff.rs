//! Shows what `apply` would do.

use std::cell::RefCell;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, raw, text};
use gabion_review::{Change, Changes, HistoryPlan, IgnoredFiles, Selection, names_history};
use gabion_store::Store;
use serde::{Deserialize, Serialize};

use super::preparation::open_expected;
use super::shown::{self, ShownChanges, Versions};
use super::{Frontend, paths_in_project};
use crate::report::{self, Colours, DiffReport};
use gabion_sandbox::sandboxes::StoredSandbox;

#[derive(Default, Serialize, Deserialize)]
pub struct DiffRequest {
    /// The name of the sandbox.
    pub name: String,
    /// The id of the sandbox that the caller has looked at. Another that has got its name since is refused.
    pub id: Option<String>,
    /// The files and directories to show, as the user typed them. With none, all are shown.
    #[serde(with = "raw::list")]
    pub paths: Vec<PathBuf>,
    /// Ignored files are shown one by one, and not counted by directory.
    pub shows_ignored: bool,
    pub form: DiffForm,
    pub has_colours: bool,
    /// The output is read by a person, and what it shows is remembered for `apply`. Otherwise it has to be a patch that `git apply` accepts.
    pub is_for_terminal: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiffForm {
    /// The list of changes, their patches, and the content of each commit.
    #[default]
    Full,
    /// The list of changes, with a count of each file's lines.
    Stat,
    /// Nothing but the patch of the files.
    Patch,
    Names,
    Json,
}

pub(super) fn diff(store: &Store, request: &DiffRequest, frontend: &dyn Frontend) -> Result<()> {
    let stored = open_expected(store, &request.name, request.id.as_deref())?;
    let paths = paths_in_project(&request.paths, &stored)?;
    let ignored = if request.shows_ignored { IgnoredFiles::All } else { IgnoredFiles::IfNamed };
    let selection = Selection { paths: &paths, ignored };
    let is_whole = paths.is_empty() && !matches!(request.form, DiffForm::Patch | DiffForm::Names);
    let remembered =
        if request.is_for_terminal { Some(ShownChanges::load_or_begin(&stored, is_whole)?) } else { None };
    let mut changes = stored.changes()?;
    let history = plan_history(&stored, request, &paths, &mut changes);
    selection.check_paths(&request.name, &changes, &history)?;
    changes.find_renames();
    for failure in &history.failures {
        frontend.warn(failure);
    }

    let mut report =
        DiffReport::new(&stored.record, &changes, &history, &selection, Colours(request.has_colours));
    if request.form != DiffForm::Json {
        report.fold_ignored_directories();
    }
    let Some(mut remembered) = remembered else {
        return show(&stored, request, &report, &changes, &history, frontend);
    };
    // This is saved first, since the user may apply from another terminal while the pager is open.
    remember(&mut remembered, &stored, request, &report, &changes, &history);
    save(&remembered, &stored, frontend);
    report.written = Some(RefCell::default());
    let outcome = show(&stored, request, &report, &changes, &history, frontend);

    // A running sandbox may have changed a file again just before its patch was written.
    let mut written = Versions::default();
    for (change, digest) in report.written.unwrap_or_default().into_inner() {
        written.add_file(&change, digest);
    }
    if remembered.add_contents(written) {
        save(&remembered, &stored, frontend);
    }
    outcome
}

/// Adds to `remembered` what the `report` is about to show.
fn remember(
    remembered: &mut ShownChanges,
    stored: &StoredSandbox,
    request: &DiffRequest,
    report: &DiffReport<'_>,
    changes: &Changes,
    history: &HistoryPlan,
) {
    let mut files = report.with_content();
    if request.paths.is_empty() {
        let is_only_counted = |change: &&Change| change.ignored.is_some() && !shown::is_known_by_time(change);
        files.extend(changes.listed().into_iter().filter(is_only_counted));
    }
    let mut versions = Versions::of_files(stored, changes, &files);
    for change in history.refs() {
        versions.add_ref(change);
    }
    // A bare patch leaves some files out, so its contents count only once they are written.
    if request.form == DiffForm::Full {
        remembered.add_contents(versions);
    } else {
        remembered.add_names(versions);
    }
}

/// A diff is still of use when it cannot be remembered, as on a full disk.
fn save(remembered: &ShownChanges, stored: &StoredSandbox, frontend: &dyn Frontend) {
    if let Err(error) = remembered.save(stored) {
        frontend.warn(&error.at("apply will not know what this diff has shown"));
    }
}

fn show(
    stored: &StoredSandbox,
    request: &DiffRequest,
    report: &DiffReport<'_>,
    changes: &Changes,
    history: &HistoryPlan,
    frontend: &dyn Frontend,
) -> Result<()> {
    match request.form {
        DiffForm::Json => {
            frontend.output(false, &mut |mut out| text::write_json(&mut out, &report.json(&request.name)))
        }
        DiffForm::Names => frontend.output(false, &mut |out| report.write_names(out)),
        DiffForm::Patch => show_patch(report, frontend),
        DiffForm::Full | DiffForm::Stat => {
            let overview = overview(stored, changes, history);
            if !request.is_for_terminal {
                frontend.notice(vec![overview.clone()]);
            }
            let may_page = !changes.count_changes().is_empty();
            frontend.output(may_page, &mut |out| write_for_reading(out, report, request, &overview))
        }
    }
}

/// Planning also finds the ignored files that the sandbox has committed, which `apply` brings like any other.
fn plan_history(
    stored: &StoredSandbox,
    request: &DiffRequest,
    paths: &[PathBuf],
    changes: &mut Changes,
) -> HistoryPlan {
    let is_wanted = |dot_git: &Path, is_ignored: bool| {
        if paths.is_empty() {
            request.shows_ignored || !is_ignored
        } else {
            paths.iter().any(|path| names_history(path, dot_git))
        }
    };
    let history = HistoryPlan::new(stored.subject(), changes, &[], is_wanted);
    if matches!(request.form, DiffForm::Patch | DiffForm::Names) {
        // These forms show files alone, whichever branch they would arrive on.
        changes.disregard_branches();
        return HistoryPlan::default();
    }
    history
}

/// One line that counts the changes.
fn overview(stored: &StoredSandbox, changes: &Changes, history: &HistoryPlan) -> String {
    let name = &stored.sandbox.name;
    let mut tally = changes.count_changes();
    if !history.refs().is_empty() {
        tally.history.commits = history.commit_count();
    }
    if !tally.is_empty() {
        format!("{name}: {}", report::describe_tally(&tally))
    } else if stored.service().is_some() {
        format!("{name}: it has no project; for its files: GET /gabion/v1/sandboxes/{name}/diff")
    } else {
        format!("{name}: no changes")
    }
}

fn write_for_reading(
    out: &mut dyn Write,
    report: &DiffReport<'_>,
    request: &DiffRequest,
    overview: &str,
) -> io::Result<()> {
    if request.is_for_terminal {
        report.write_title(out, overview)?;
    }
    if request.form == DiffForm::Stat {
        return report.write_line_counts(out);
    }
    report.write_list(out)?;
    if request.is_for_terminal {
        report.write_readable_patches(out)?;
        report.write_history(out, "")
    } else {
        // In a pipe the history is all comments, so that the output stays a patch of the files.
        report.write_commented_patch(out)?;
        report.write_history(out, "# ")
    }
}

fn show_patch(report: &DiffReport<'_>, frontend: &dyn Frontend) -> Result<()> {
    let mut too_large = Vec::new();
    frontend.output(false, &mut |out| {
        too_large = report.write_bare_patch(out, &|line| frontend.notice(vec![line]))?;
        Ok(())
    })?;
    match too_large.first() {
        Some(path) => Err(Error::new(format!("the patch lacks {path}, which is over 64 MiB or unreadable"))
            .fix("use gabion apply")),
        None => Ok(()),
    }
}
