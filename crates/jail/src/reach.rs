//! Gives Gabion's own processes a way into all that their user's sandboxes write.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use gabion_base::ids::{Ids, Range};
use gabion_base::{Context, Error, Result, text};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::identity::{map_one, no_user_namespace};
use crate::sys;

/// An image's ids go up to nobody's.
pub(crate) const IDS_WANTED: u32 = 65_536;
const IN_A_POD: Ids = Ids { uid: Ids::ORDINARY.uid + 1, gid: Ids::ORDINARY.gid + 1 };
const HELPERS: [&str; 2] = ["newuidmap", "newgidmap"];

/// What the process has entered: with the subordinate ids, or with the reason why not.
static ENTERED: OnceLock<Result<Result<Range>>> = OnceLock::new();

/// Lets this process into every file that its user owns, whatever the mode. A sandbox can `chmod 0` its
/// directories, and that must not hide them from the disk limit or from review. With `is_wide`, that includes the
/// files of the user's subordinate ids. The first call decides.
pub fn reach_own_files(is_wide: bool) -> Result<()> {
    if Ids::of_caller().uid == 0 { Ok(()) } else { enter(is_wide).map(drop) }
}

/// The user's subordinate ids, which this process then reaches. The inner error says why there are none.
pub(crate) fn enter(is_wide: bool) -> Result<Result<Range>> {
    let enter = || {
        let caller = Ids::of_caller();
        let range = if is_wide { subordinate(caller) } else { Err(Error::new("no image was asked for")) };
        let wide = range.and_then(|range| enter_wide(caller, range).map(|()| range));
        if wide.is_err() {
            sys::unshare(UnshareFlags::NEWUSER)
                .and_then(|()| map_one("self", caller, caller))
                .map_err(no_user_namespace)?;
        }
        Ok(wide)
    };
    ENTERED.get_or_init(enter).clone()
}

fn subordinate(caller: Ids) -> Result<Range> {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let (users, uid) = (read("/etc/passwd"), caller.uid.to_string());
    let listed = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = listed
        .and_then(|line| line.split(':').next())
        .map(str::to_owned)
        .or_else(|| std::env::var("USER").ok());
    let name = name.unwrap_or_else(|| uid.clone());
    let lists = ["/etc/subuid", "/etc/subgid"].map(read);
    let grants = |list: &String| -> Vec<(bool, u32, u32)> {
        let grant = |line: &str| {
            let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
            Some((owner == name || owner == uid, first.parse().ok()?, count.parse().ok()?))
        };
        list.lines().filter_map(grant).collect()
    };
    let first = |list: &String, own: u32| {
        let is_fit = |(is_own, first, count): &(bool, u32, u32)| {
            let has = |id: u32| id.checked_sub(*first).is_some_and(|offset| offset < IDS_WANTED);
            *is_own && *count >= IDS_WANTED && first.checked_add(IDS_WANTED).is_some() && !has(0) && !has(own)
        };
        grants(list).into_iter().find(is_fit).map(|(_, first, _)| first)
    };
    // A pod's user namespace has only 65,536 ids. There the caller is the one that stands for the usual user anyway.
    let shared = Range { first: Ids { uid: 1, gid: 1 }, count: IDS_WANTED - 1 };
    let grants_all = |list: &String| grants(list).contains(&(true, 1, shared.count));
    if caller == IN_A_POD && lists.iter().all(grants_all) {
        return Ok(shared);
    }
    let Some((uid, gid)) = first(&lists[0], caller.uid).zip(first(&lists[1], caller.gid)) else {
        let ends = lists.iter().flat_map(grants).map(|(_, first, count)| u64::from(first) + u64::from(count));
        let free = ends.chain([100_000]).max().unwrap_or_default();
        let (span, name) = (format!("{free}-{}", free + u64::from(IDS_WANTED) - 1), text::word(name));
        return Err(Error::new(format!(
            "/etc/subuid and /etc/subgid do not give {name} {IDS_WANTED} subordinate ids"
        ))
        .fix(format!("run: sudo usermod --add-subuids {span} --add-subgids {span} {name}")));
    };
    Ok(Range { first: Ids { uid, gid }, count: IDS_WANTED })
}

/// Never from `PATH`, where a project may have put its own.
fn helper(name: &str) -> Result<PathBuf> {
    let places = ["/usr/bin", "/bin", "/usr/local/bin", "/run/wrappers/bin"];
    places.iter().map(|place| PathBuf::from(place).join(name)).find(|path| path.exists()).ok_or_else(|| {
        Error::new(format!("{name} is not installed"))
            .fix("install the package uidmap, or on Fedora shadow-utils")
    })
}

/// The helpers work only from outside, so a child holds the namespace until they have.
fn enter_wide(caller: Ids, range: Range) -> Result<()> {
    let helpers = HELPERS.into_iter().map(helper).collect::<Result<Vec<_>>>()?;
    let (reader, writer) = io::pipe().cannot("make a pipe")?;
    sys::restore_default_action(libc::SIGCHLD);
    let Some(holder) = sys::fork(UnshareFlags::NEWUSER).map_err(no_user_namespace)? else {
        sys::stripped(reader, |reader| rustix::io::read(reader, &mut [0]).is_err().into())
    };
    let start = |(helper, (own, first)): (&PathBuf, (u32, u32))| {
        let apart = (!(first..first + range.count).contains(&own)).then_some([own, own, 1]);
        let numbers = apart.into_iter().flatten().chain([first, first, range.count]);
        let mut command = Command::new(helper);
        command
            .arg(holder.as_raw_nonzero().to_string())
            .args(numbers.map(|number| number.to_string()))
            .env_clear();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
    };
    let started: Vec<_> = helpers
        .iter()
        .zip([(caller.uid, range.first.uid), (caller.gid, range.first.gid)])
        .map(start)
        .collect();
    let outcomes: Vec<_> = started.into_iter().map(|child| child?.wait_with_output()).collect();
    let mapped = outcomes.into_iter().try_for_each(|outcome| match outcome? {
        outcome if outcome.status.success() => Ok(()),
        outcome => Err(io::Error::other(text::escape(outcome.stderr.trim_ascii()))),
    });
    let entered = mapped.and_then(|()| join(holder));
    drop(writer);
    let _ = rustix::process::waitpid(Some(holder), WaitOptions::empty());
    entered.inspect(|()| gabion_base::entry::note_wide_reach()).cannot("map the subordinate ids").map_err(|error| {
        error.fix("check that newuidmap and newgidmap are set-id, and that this is no container or other user namespace")
    })
}

fn join(holder: Pid) -> io::Result<()> {
    let namespace = std::fs::File::open(format!("/proc/{}/ns/user", holder.as_raw_nonzero()))?;
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}
