//! The checks of `gabion doctor`, which starts a real sandbox in each tier and reports what confined it.

use std::path::Path;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, text};
use gabion_guest::protocol::Stdio;
use gabion_jail::obstacles::{self, Obstacle};
use gabion_policy::{Isolation, VmAccel};
use gabion_store::Store;
use serde::Serialize;

use gabion_sandbox::config::{Config, SandboxOptions};
use gabion_sandbox::limits::{self, Resource};
use gabion_sandbox::messages::{Started, Summary, SupervisorReply};
use gabion_sandbox::supervisor::{Afterwards, Past, Run, start};

use crate::extensions::EXTENSIONS;

/// The outcome of a check.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Sandboxes run, but without all that the checked feature could give.
    Limited,
    Failed,
}

/// One line of the report.
#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), fix: None }
    }

    fn limited(name: &'static str, detail: impl Into<String>, fix: &str) -> Self {
        Self { name, status: Status::Limited, detail: detail.into(), fix: Some(fix.to_owned()) }
    }

    fn failed(name: &'static str, error: Error) -> Self {
        Self { name, status: Status::Failed, detail: error.message, fix: error.fix }
    }
}

/// What each Landlock level adds, of the rights that matter here. The mounts and namespaces already give
/// all but the last.
const LANDLOCK_LEVELS: [(u8, &str); 3] = [
    (3, "truncation"),
    (6, "signals and abstract sockets"),
    (9, "the host's sockets in live and rw directories"),
];

const LIGHT_TIERS: [Isolation; 2] = [Isolation::Wasm, Isolation::Simulated];
/// The WebAssembly module `(module (func (export "_start")))`.
const EMPTY_MODULE: &[u8] =
    b"\0asm\x01\0\0\0\x01\x04\x01\x60\0\0\x03\x02\x01\0\x07\x0a\x01\x06_start\0\0\x0a\x04\x01\x02\0\x0b";

/// Runs all checks, in the order in which they are shown.
pub fn run_checks() -> Vec<Check> {
    let release = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let mut checks = vec![Check::ok("kernel", release)];
    let store = match Store::open() {
        Ok(store) => store,
        Err(error) => {
            checks.push(Check::failed("state", error));
            return checks;
        }
    };
    let obstacles = obstacles::find(Some(store.path()));
    let is_state_usable = obstacles.iter().all(|obstacle| obstacle.name != "state");
    if is_state_usable {
        checks.push(check_state_directory(store.path()));
    }
    let config = Config::load(&store, EXTENSIONS, &SandboxOptions::default());
    let chosen_tier = config.as_ref().map(Config::isolation).unwrap_or_default();
    let accel = config.as_ref().ok().and_then(|config| config.settings.vm_accel);
    checks.push(check_settings(config));
    checks.extend(check_certificates());

    match run_trial(&store, Isolation::Process, None) {
        Ok(started) if is_state_usable => {
            checks.extend(check_confinement(&started));
            checks.push(check_subordinate_ids());
            for tier in [Isolation::Gvisor, Isolation::Microvm].into_iter().chain(LIGHT_TIERS) {
                checks.push(check_tier(&store, tier, accel, tier == chosen_tier));
            }
        }
        trial => {
            let status = if chosen_tier.capabilities().namespaces { Status::Failed } else { Status::Limited };
            for check in explain_obstacles(obstacles, trial.err()) {
                checks.push(Check { status, ..check });
            }
            for tier in LIGHT_TIERS {
                checks.push(check_tier(&store, tier, None, tier == chosen_tier));
            }
        }
    }
    checks
}

/// Returns a check only if the host has no CAs that Gabion can find.
fn check_certificates() -> Option<Check> {
    let (bundle, directories) = gabion_view::host_certificates();
    if !bundle.is_empty() || !directories.is_empty() {
        return None;
    }
    let detail = "no CAs were found, so agents, secrets and pulls cannot verify any server";
    Some(Check::limited("certificates", detail, "install ca-certificates, or set SSL_CERT_FILE to a bundle"))
}

fn check_settings(config: Result<Config>) -> Check {
    match config {
        Ok(Config { untrusted: Some(file), .. }) => {
            let detail = format!("{} widens the policy, and is not trusted", text::path(&file.path));
            Check::limited("settings", detail, "read it, then run: gabion trust")
        }
        Ok(_) => Check::ok("settings", "valid"),
        Err(error) => Check::failed("settings", error),
    }
}

/// Reports each obstacle, and then the failure of the trial, with the container's flags that clear them all.
fn explain_obstacles(obstacles: Vec<Obstacle>, failure: Option<Error>) -> Vec<Check> {
    let container_fix =
        obstacles::flags_for(&obstacles).map(|flags| format!("start the container with {flags}"));
    let has_obstacles = !obstacles.is_empty();
    let mut checks = Vec::new();
    for Obstacle { name, detail, fix, .. } in obstacles {
        checks.push(Check::failed(name, Error::new(detail).fix(fix)));
    }
    if let Some(mut error) = failure {
        if has_obstacles {
            error.fix = container_fix;
        }
        checks.push(Check::failed("sandbox", error));
    }
    checks
}

/// Tries a tier other than the default one. It is no failure if one that the settings do not choose cannot run.
fn check_tier(store: &Store, tier: Isolation, accel: Option<VmAccel>, is_chosen: bool) -> Check {
    let name = tier.name();
    let began = std::time::Instant::now();
    let started = match run_trial(store, tier, accel) {
        Ok(started) => started,
        Err(error) => {
            let status = if is_chosen { Status::Failed } else { Status::Limited };
            return Check { status, ..Check::failed(name, error) };
        }
    };
    if tier.capabilities().virtual_processor && accel == Some(VmAccel::Emulated) {
        let detail = "it runs emulated, which is slow, and no security boundary";
        Check::limited(name, detail, "take vm-accel out of the settings")
    } else if !tier.capabilities().namespaces && started.landlock == 0 {
        let detail = "a trial ran, with no Landlock behind its interpreter";
        Check::limited(name, detail, "use Linux 5.19 or later, with `landlock` in the `lsm=` boot option")
    } else if !tier.capabilities().namespaces {
        Check::ok(name, "a trial ran")
    } else {
        let differences: Vec<_> = gabion_tiers::differences::of(tier).map(|(_, name)| name).collect();
        let seconds = began.elapsed().as_secs_f64();
        Check::ok(name, format!("a trial ran in {seconds:.1}s; it differs in {}", differences.join(", ")))
    }
}

fn check_subordinate_ids() -> Check {
    match gabion_jail::image_id_map(gabion_jail::Ids::ORDINARY).flatten() {
        Ok(_) => Check::ok("images", "65536 ids, for root, sudo and other users"),
        Err(Error { message, fix, .. }) => {
            let effect = "packages install, but all files have one owner, and su and chown do nothing";
            let detail = format!("a single id, so {effect}: {message}");
            Check { name: "images", status: Status::Limited, detail, fix }
        }
    }
}

fn check_state_directory(path: &Path) -> Check {
    let shown = text::path(path);
    if rustix::fs::statfs(path).is_ok_and(|filesystem| filesystem.f_type == nix::libc::TMPFS_MAGIC) {
        let detail = format!("{shown} is in memory, so changes are lost at a restart");
        return Check::limited("state", detail, "set GABION_HOME to a new directory on a disk");
    }
    Check::ok("state", shown)
}

/// Runs a command with the default settings, in an empty project.
fn run_trial(store: &Store, tier: Isolation, accel: Option<VmAccel>) -> Result<Started> {
    let project = std::env::temp_dir().join(format!("gabion-doctor-{}", gabion_base::Time::now().0));
    std::fs::create_dir(&project).cannot_on("make", &project)?;
    let outcome = run_trial_in(store, &project, tier, accel);
    let _ = std::fs::remove_dir_all(&project);
    outcome
}

fn run_trial_in(store: &Store, project: &Path, tier: Isolation, accel: Option<VmAccel>) -> Result<Started> {
    let mut config = Config::with_defaults(store, EXTENSIONS, project)?;
    config.settings.isolation = Some(tier);
    config.settings.vm_accel = accel;
    let command = if tier.capabilities().shell == gabion_policy::Shell::None {
        std::fs::write(project.join("trial.wasm"), EMPTY_MODULE).cannot_on("write", project)?;
        vec!["trial.wasm".into()]
    } else {
        vec!["sh".into(), "-c".into(), "mkdir a && mv a b && rmdir b".into()]
    };
    let run = Run {
        config,
        name: None,
        command,
        directory: None,
        stdio: Stdio::default(),
        is_input_null: true,
        afterwards: Afterwards::Remove,
        past: Past::None,
        memory: None,
    };
    let (started, summary) = wait_for_trial(&mut start(store, &run)?)?;
    let _ = std::fs::remove_file(store.log_path(&started.id, &started.name));
    if let Some(error) = summary.error {
        return Err(error);
    }
    if summary.code != 0 {
        return Err(Error::new(format!("a trial command exited {}", summary.code)));
    }
    Ok(started)
}

fn wait_for_trial(supervisor: &mut Channel) -> Result<(Started, Summary)> {
    let ended_early = || Error::new("the supervisor ended early");
    let mut started = None;
    loop {
        match supervisor.receive().cannot("hear the supervisor")? {
            Some(SupervisorReply::Started(report)) => started = Some(report),
            Some(SupervisorReply::Report(_)) if started.is_some() => {}
            Some(SupervisorReply::Finished(summary)) => {
                return Ok((started.ok_or_else(ended_early)?, summary));
            }
            Some(SupervisorReply::Failed(error)) => return Err(error),
            _ => return Err(ended_early()),
        }
    }
}

/// Reports what confined the trial in the default tier.
fn check_confinement(started: &Started) -> Vec<Check> {
    let mut checks = vec![
        Check::ok("processes", "user, mount, PID, network, IPC, UTS and cgroup namespaces; seccomp"),
        Check::ok("files", "copy-on-write overlays"),
        check_landlock(started.landlock),
        Check::ok("network", "no way out but the gateway"),
        Check::ok("audit", "every exec, through seccomp notifications"),
    ];
    for limit in started.limits.iter().filter(|limit| limit.resource != Resource::Timeout) {
        let name = limit.resource.name();
        let detail = format!("{} by default, held by {}", limit.value, limit.enforcement.describe());
        if limit.enforcement.is_fallback()
            && let Some((backend, obstacle)) = &started.cgroup_obstacle
        {
            let detail = format!("{detail}, and --{name} is refused: {obstacle}");
            checks.push(Check::limited(name, detail, limits::cgroup_fix(*backend)));
        } else {
            checks.push(Check::ok(name, detail));
        }
    }
    checks
}

fn check_landlock(level: u8) -> Check {
    let missing: Vec<&str> =
        LANDLOCK_LEVELS.iter().filter(|(needed, _)| level < *needed).map(|(_, rights)| *rights).collect();
    if missing.is_empty() {
        return Check::ok("landlock", format!("level {level}"));
    }
    let detail = format!("level {level}, which does not cover {}", missing.join("; "));
    Check::limited("landlock", detail, "keep sockets out of what you share live, or use Linux 7.1")
}
