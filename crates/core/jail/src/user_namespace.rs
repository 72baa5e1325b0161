//! Puts Gabion's own processes into a user namespace, in which they can reach every file that their user's
//! sandboxes write.
//!
//! A sandbox can `chmod 0` its directories, or give them to a subordinate id, and that must not hide them
//! from the disk limit or from review.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use gabion_base::ids::{Ids, Range};
use gabion_base::{Context, Error, Result, text};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::id_maps::{ID_COUNT, map_single_id};
use crate::obstacles::user_namespace_error;
use crate::sys;

/// The ids that Gabion runs as in a Kubernetes pod.
const POD_CALLER: Ids = Ids { uid: Ids::ORDINARY.uid + 1, gid: Ids::ORDINARY.gid + 1 };
/// A pod's user namespace has only 65,536 ids, so its range includes [`POD_CALLER`]. That is the id that
/// stands for a sandbox's usual user, who is the caller anyway.
const POD_RANGE: Range = Range { first: Ids { uid: 1, gid: 1 }, count: ID_COUNT - 1 };

/// The result of the first call of [`enter_once`].
static ENTERED: OnceLock<Result<Result<Range>>> = OnceLock::new();

/// Lets this process into every file that its user owns, whatever the mode. With `with_subordinate_ids`, that
/// includes the files of the user's subordinate ids. The first call decides, and root needs no namespace.
pub fn enter_user_namespace(with_subordinate_ids: bool) -> Result<()> {
    if Ids::of_caller().uid != 0 {
        // A namespace without the subordinate ids is no failure here.
        let _subordinate_ids = enter_once(with_subordinate_ids)?;
    }
    Ok(())
}

/// Enters the namespace unless this process has tried already. Returns the subordinate ids that are mapped in
/// it, or an inner error that says why there are none.
pub(crate) fn enter_once(with_subordinate_ids: bool) -> Result<Result<Range>> {
    ENTERED.get_or_init(|| enter(with_subordinate_ids)).clone()
}

fn enter(with_subordinate_ids: bool) -> Result<Result<Range>> {
    let caller = Ids::of_caller();
    let subordinate_ids = if with_subordinate_ids {
        enter_with_subordinate_ids(caller)
    } else {
        Err(Error::new("no image was asked for"))
    };
    if subordinate_ids.is_err() {
        sys::unshare(UnshareFlags::NEWUSER).map_err(user_namespace_error)?;
        map_single_id("self", caller, caller).map_err(user_namespace_error)?;
    }
    Ok(subordinate_ids)
}

/// One line of `/etc/subuid` or `/etc/subgid` (see subuid(5)).
struct Allotment {
    is_callers: bool,
    first: u32,
    count: u32,
}

impl Allotment {
    /// Reads a whole list. A line is the caller's if it has the caller's name or uid.
    fn read_all(path: &str, caller_name: &str, caller_uid: &str) -> Vec<Self> {
        let parse = |line: &str| {
            let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
            let is_callers = owner == caller_name || owner == caller_uid;
            Some(Self { is_callers, first: first.parse().ok()?, count: count.parse().ok()? })
        };
        std::fs::read_to_string(path).unwrap_or_default().lines().filter_map(parse).collect()
    }

    /// Returns whether this gives the caller enough ids, among which are neither root's nor the caller's own.
    fn is_usable(&self, caller_id: u32) -> bool {
        let includes = |id: u32| id.checked_sub(self.first).is_some_and(|offset| offset < ID_COUNT);
        self.is_callers
            && self.count >= ID_COUNT
            && self.first.checked_add(ID_COUNT).is_some()
            && !includes(0)
            && !includes(caller_id)
    }

    fn is_pod_range(&self) -> bool {
        self.is_callers && self.first == 1 && self.count == POD_RANGE.count
    }
}

/// Returns the name of the user with this uid, or else `$USER`, or else the uid.
fn user_name(uid: &str) -> String {
    let passwd = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let line = passwd.lines().find(|line| line.split(':').nth(2) == Some(uid));
    match line.and_then(|line| line.split(':').next()) {
        Some(name) => name.to_owned(),
        None => std::env::var("USER").unwrap_or_else(|_| uid.to_owned()),
    }
}

fn find_subordinate_ids(caller: Ids) -> Result<Range> {
    let uid = caller.uid.to_string();
    let name = user_name(&uid);
    let uids = Allotment::read_all("/etc/subuid", &name, &uid);
    let gids = Allotment::read_all("/etc/subgid", &name, &uid);
    if caller == POD_CALLER
        && uids.iter().any(Allotment::is_pod_range)
        && gids.iter().any(Allotment::is_pod_range)
    {
        return Ok(POD_RANGE);
    }
    if let Some(uids) = uids.iter().find(|allotment| allotment.is_usable(caller.uid))
        && let Some(gids) = gids.iter().find(|allotment| allotment.is_usable(caller.gid))
    {
        return Ok(Range { first: Ids { uid: uids.first, gid: gids.first }, count: ID_COUNT });
    }
    // The fix suggests a range above all that have been handed out.
    let ends =
        uids.iter().chain(&gids).map(|allotment| u64::from(allotment.first) + u64::from(allotment.count));
    let first_free = ends.fold(100_000, u64::max);
    let span = format!("{first_free}-{}", first_free + u64::from(ID_COUNT) - 1);
    let name = text::word(name);
    Err(Error::new(format!("/etc/subuid and /etc/subgid do not give {name} {ID_COUNT} subordinate ids"))
        .fix(format!("run: sudo usermod --add-subuids {span} --add-subgids {span} {name}")))
}

/// Finds `newuidmap` or `newgidmap`. It is never taken from `PATH`, where a project may have put its own.
fn find_helper(name: &str) -> Result<PathBuf> {
    for directory in ["/usr/bin", "/bin", "/usr/local/bin", "/run/wrappers/bin"] {
        let path = Path::new(directory).join(name);
        if path.exists() {
            return Ok(path);
        }
    }
    Err(Error::new(format!("{name} is not installed"))
        .fix("install the package uidmap, or on Fedora shadow-utils"))
}

/// Enters a user namespace in which the caller's ids and its subordinate ids stand for themselves.
fn enter_with_subordinate_ids(caller: Ids) -> Result<Range> {
    let range = find_subordinate_ids(caller)?;
    let newuidmap = find_helper("newuidmap")?;
    let newgidmap = find_helper("newgidmap")?;

    // The helpers work only from outside the namespace, so a child holds it until they are done. That child
    // exits when the pipe closes.
    let (reader, writer) = io::pipe().cannot("make a pipe")?;
    sys::restore_default_action(libc::SIGCHLD);
    let Some(holder) = sys::fork(UnshareFlags::NEWUSER).map_err(user_namespace_error)? else {
        sys::run_with_one_descriptor(
            reader,
            |reader| if rustix::io::read(reader, &mut [0]).is_ok() { 0 } else { 1 },
        )
    };

    // The helpers run side by side, and both are waited for even if one fails.
    let uid_helper = spawn_helper(&newuidmap, holder, caller.uid, range.first.uid, range.count);
    let gid_helper = spawn_helper(&newgidmap, holder, caller.gid, range.first.gid, range.count);
    let uids_mapped = uid_helper.and_then(wait_for_helper);
    let gids_mapped = gid_helper.and_then(wait_for_helper);
    let entered = uids_mapped.and(gids_mapped).and_then(|()| join_user_namespace_of(holder));
    drop(writer);
    let _ = rustix::process::waitpid(Some(holder), WaitOptions::empty());

    let fix = "check that newuidmap and newgidmap are set-id, and that this is no container or other user namespace";
    entered.cannot("map the subordinate ids").map_err(|error| error.fix(fix))?;
    gabion_base::entry::note_subordinate_ids_mapped();
    Ok(range)
}

/// Starts a helper that maps `caller_id`, and `count` ids from `first`, to themselves in the namespace of
/// `holder`.
fn spawn_helper(helper: &Path, holder: Pid, caller_id: u32, first: u32, count: u32) -> io::Result<Child> {
    let mut command = Command::new(helper);
    command.arg(holder.as_raw_nonzero().to_string());
    if !(first..first + count).contains(&caller_id) {
        command.args([caller_id, caller_id, 1].map(|number| number.to_string()));
    }
    command.args([first, first, count].map(|number| number.to_string()));
    command.env_clear().stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
}

fn wait_for_helper(helper: Child) -> io::Result<()> {
    let output = helper.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(text::escape(output.stderr.trim_ascii())));
    }
    Ok(())
}

fn join_user_namespace_of(holder: Pid) -> io::Result<()> {
    let namespace = std::fs::File::open(format!("/proc/{}/ns/user", holder.as_raw_nonzero()))?;
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}
