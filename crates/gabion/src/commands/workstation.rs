//! `workstation` and `prepare workstation`: a lasting sandbox with a browser, JupyterLab and VS Code.

use gabion_base::{Error, Result, text};
use gabion_engine::EXTENSIONS;
use gabion_engine::report;
use gabion_engine::sandboxes::{State, StoredSandbox};
use gabion_engine::workstation::{self, Addresses};
use gabion_engine::{Run, SandboxOptions};
use gabion_image::Progress;
use gabion_policy::Key;
use gabion_store::{Record, Store};

use crate::progress::ImageProgress;
use crate::{arguments, say};

/// Builds the workstation's image.
pub fn prepare(store: &Store, flags: Vec<(Key, String)>, progress: &ImageProgress) -> Result<()> {
    gabion_engine::allow_many_descriptors();
    let packed = say::size(workstation::prepare(store, EXTENSIONS, flags, progress)?.size());
    progress.note(&format!("the image workstation is ready, {packed} packed; start one: gabion workstation"));
    Ok(())
}

pub fn workstation(store: &Store, arguments: arguments::Create) -> Result<()> {
    let existing = arguments.new.name.as_deref().and_then(|name| StoredSandbox::find(store, name));
    let name = match existing {
        Some(stored) => reuse(stored, arguments.new)?,
        None => create(store, arguments.new)?,
    };
    let addresses = workstation::start_services(store, EXTENSIONS, &name)?;
    if arguments.format.json {
        return say::json(&addresses);
    }
    let Addresses { name, devtools, jupyter, editor } = addresses;
    let shell = format!("gabion shell {name}");
    let rows = [("DevTools", devtools), ("JupyterLab", jupyter), ("VS Code", editor), ("Shell", shell)];
    say::table(&rows.map(|(what, address)| [what.to_owned(), address]))
}

/// Makes and starts a new workstation, and returns its name.
fn create(store: &Store, new: arguments::New) -> Result<String> {
    let arguments::New { name, workdir, snapshot, quiet, policy } = new;
    let mut selection = SandboxOptions::from(policy);
    let progress = ImageProgress { is_quiet: quiet };
    if snapshot.is_none() && selection.flags.iter().all(|(key, _)| *key != Key::Image) {
        workstation::check_prepared(store, &progress)?;
        selection.flags.push((Key::Image, workstation::IMAGE.to_owned()));
    }
    workstation::add_port(&mut selection)?;
    let (config, past) =
        gabion_engine::prepare(store, EXTENSIONS, selection, snapshot.as_deref(), &progress)?;
    say::warn_about_settings(&config);
    let mut run = Run::lasting(config, name, workdir, past);
    let started = gabion_engine::start_lasting(store, &mut run)?;
    if let Some(reason) = &started.lost_memory {
        say::line(report::lost_memory(reason));
    }
    if !quiet {
        say::lines(report::banner(&run.config, &started));
    }
    Ok(started.name)
}

/// Starts or resumes a workstation that exists, so that the same command line works twice. Returns its name.
///
/// A flag that the sandbox was made without is refused, since it may be a denial.
fn reuse(mut stored: StoredSandbox, new: arguments::New) -> Result<String> {
    let name = stored.sandbox.name.clone();
    let quiet = new.quiet;
    if let Some(flag) = first_missing_flag(&stored.record, new) {
        return Err(Error::new(format!("{name} exists already, and was made without {flag}")).fix(
            "leave that out, or choose another name; `gabion allow` and `gabion deny` change its rules",
        ));
    }
    if let Some((run, started)) = stored.start(EXTENSIONS)? {
        say::warn_about_settings(&run.config);
        if !quiet {
            say::lines(report::banner(&run.config, &started));
        }
    } else if stored.state() == State::Paused {
        stored.set_paused(false)?;
    }
    Ok(name)
}

/// Returns the first of the given flags that the sandbox was not made with, as `--NAME VALUE`.
fn first_missing_flag(record: &Record, new: arguments::New) -> Option<String> {
    let selection = SandboxOptions::from(new.policy);
    for (key, value) in &selection.flags {
        let is_recorded =
            record.launch.flags.iter().any(|(name, recorded)| name == key.name() && recorded == value);
        if !is_recorded {
            return Some(format!("--{} {}", key.name(), text::word(value)));
        }
    }
    if let Some(workspace) = &selection.workspace
        && workspace.canonicalize().ok().as_ref() != Some(&record.workspace)
    {
        return Some(format!("--workspace {}", text::path(workspace)));
    }
    let recorded_snapshot = record.origin.as_ref().and_then(|saved| saved.name.as_ref());
    if let Some(snapshot) = &new.snapshot
        && Some(snapshot) != recorded_snapshot
    {
        return Some(format!("--snapshot {}", text::word(snapshot)));
    }
    let recorded_workdir = record.launch.workdir.as_ref().map(|path| &path.0);
    if let Some(workdir) = &new.workdir
        && Some(workdir) != recorded_workdir
    {
        return Some(format!("--workdir {}", text::path(workdir)));
    }
    None
}
