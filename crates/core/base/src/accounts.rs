//! Finds `USER[:GROUP]` in an image's `/etc/passwd` and `/etc/group`, as Docker does.

use std::path::PathBuf;

use crate::ids::Ids;
use crate::{Error, ErrorKind, Result, text};

/// The most bytes that are read of `/etc/passwd` or `/etc/group`.
pub const MAX_ACCOUNT_FILE_SIZE: u64 = 8 << 20;
const MAX_GROUPS: usize = 1024;

// The positions of fields in a line, from passwd(5) and group(5).
const ID_FIELD: usize = 2;
const PASSWD_GID_FIELD: usize = 3;
const PASSWD_HOME_FIELD: usize = 5;
const GROUP_MEMBERS_FIELD: usize = 3;

/// The identity with which a command runs in an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub ids: Ids,
    /// The primary group, and then the supplementary ones.
    pub groups: Vec<u32>,
    /// The user's name. A user that is given as a number need not be listed, and then has none.
    pub name: Option<String>,
    pub home: Option<PathBuf>,
}

/// A line of `/etc/passwd` or `/etc/group`.
struct Entry<'a> {
    fields: Vec<&'a str>,
    id: u32,
}

impl<'a> Entry<'a> {
    fn name(&self) -> &'a str {
        self.fields[0]
    }

    fn field(&self, index: usize) -> Option<&'a str> {
        self.fields.get(index).copied()
    }

    /// Whether this line of `/etc/group` lists `user` as a member.
    fn has_member(&self, user: &str) -> bool {
        self.field(GROUP_MEMBERS_FIELD).is_some_and(|members| members.split(',').any(|name| name == user))
    }
}

/// Parses either file, and skips the lines that have no valid id.
fn entries(file: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    file.split(|byte| *byte == b'\n').filter_map(|line| {
        let fields: Vec<&str> = std::str::from_utf8(line).ok()?.trim().split(':').collect();
        let id = parse_id(fields.get(ID_FIELD)?)?;
        Some(Entry { fields, id })
    })
}

/// Parses a uid or gid. The largest number is none, because system calls take it to mean "unchanged".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// Returns the name that an id has in `file`, which is the content of `/etc/passwd` or `/etc/group`.
pub fn name_of(file: &[u8], id: u32) -> Option<String> {
    entries(file).find(|entry| entry.id == id).map(|entry| entry.name().to_owned())
}

/// Returns the uid of a user, who is given by name or number, and the user's line if there is one.
fn find_user<'a>(user: &str, users: &'a [u8]) -> Result<(u32, Option<Entry<'a>>)> {
    let number = if user.is_empty() { Some(0) } else { parse_id(user) };
    if let Some(uid) = number {
        return Ok((uid, entries(users).find(|entry| entry.id == uid)));
    }
    match entries(users).find(|entry| entry.name() == user) {
        Some(entry) => Ok((entry.id, Some(entry))),
        None if user == "root" => Ok((0, None)),
        None => Err(not_listed("user", user, "passwd")),
    }
}

/// Returns the gid of a group, which is given by name or number.
fn find_group(group: &str, groups: &[u8]) -> Result<u32> {
    if let Some(gid) = parse_id(group) {
        return Ok(gid);
    }
    match entries(groups).find(|entry| entry.name() == group) {
        Some(entry) => Ok(entry.id),
        None if group == "root" => Ok(0),
        None => Err(not_listed("group", group, "group")),
    }
}

fn not_listed(kind: &str, name: &str, file: &str) -> Error {
    Error::new(format!("the image has no {kind} {}", text::escape(name)))
        .with_kind(ErrorKind::UnknownUser)
        .fix(format!("give a name from its /etc/{file}, or a number"))
}

impl Account {
    /// Looks up `USER[:GROUP]` in the contents of `/etc/passwd` and `/etc/group`. An empty user is root. The
    /// account has supplementary groups only if no group is given.
    pub fn find(user_and_group: &str, users: &[u8], groups: &[u8]) -> Result<Self> {
        let (user, group) = user_and_group.split_once(':').unwrap_or((user_and_group, ""));
        let (uid, entry) = find_user(user, users)?;
        let field = |index: usize| entry.as_ref()?.field(index);
        let listed_name = entry.as_ref().map(Entry::name);

        let gid = if group.is_empty() {
            field(PASSWD_GID_FIELD).and_then(parse_id).unwrap_or(0)
        } else {
            find_group(group, groups)?
        };
        let mut all_groups = vec![gid];
        if group.is_empty()
            && let Some(name) = listed_name
        {
            let memberships = entries(groups).filter(|entry| entry.has_member(name));
            all_groups.extend(memberships.map(|entry| entry.id).take(MAX_GROUPS));
        }

        let mut name = listed_name.filter(|name| !name.contains('\0'));
        let mut home = field(PASSWD_HOME_FIELD).filter(|home| home.starts_with('/') && !home.contains('\0'));
        if uid == 0 {
            name = name.or(Some("root"));
            home = home.or(Some("/root"));
        }
        Ok(Self {
            ids: Ids { uid, gid },
            groups: all_groups,
            name: name.map(str::to_owned),
            home: home.map(PathBuf::from),
        })
    }
}
