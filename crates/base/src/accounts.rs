//! Finds `USER[:GROUP]` in an image's `/etc/passwd` and `/etc/group`, as Docker does.

use std::path::PathBuf;

use crate::ids::Ids;
use crate::{Error, Result, text};

/// Of either file, no more than this is read.
pub const LARGEST_LIST: u64 = 8 << 20;
const MOST_GROUPS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub ids: Ids,
    pub groups: Vec<u32>,
    /// A number need not be listed.
    pub name: Option<String>,
    pub home: Option<PathBuf>,
}

/// Each line's fields, with the id that is its third.
fn entries(list: &[u8]) -> impl Iterator<Item = (Vec<&str>, u32)> {
    list.split(|byte| *byte == b'\n').filter_map(|line| {
        let fields: Vec<&str> = std::str::from_utf8(line).ok()?.trim().split(':').collect();
        let id = number(fields.get(2)?)?;
        Some((fields, id))
    })
}

fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

pub fn name_of(list: &[u8], id: u32) -> Option<String> {
    entries(list).find(|(_, known)| *known == id).map(|(fields, _)| fields[0].to_owned())
}

impl Account {
    /// The empty text is root.
    pub fn find(wanted: &str, users: &[u8], groups: &[u8]) -> Result<Self> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let missing = |kind: &str, name: &str, file: &str| {
            Error::new(format!("the image has no {kind} {}", text::escape(name)))
                .fix(format!("give a name from its /etc/{file}, or a number"))
        };
        let uid = if user.is_empty() { Some(0) } else { number(user) };
        let listed = entries(users).find(|(fields, id)| uid.map_or(fields[0] == user, |uid| uid == *id));
        let uid = listed.as_ref().map(|(_, id)| *id).or(uid).or((user == "root").then_some(0));
        let uid = uid.ok_or_else(|| missing("user", user, "passwd"))?;
        let field = |index: usize| listed.as_ref().and_then(|(fields, _)| fields.get(index).copied());
        let named = || entries(groups).find(|(fields, _)| fields[0] == group).map(|(_, id)| id);
        let gid = match group {
            "" => field(3).and_then(number).unwrap_or(0),
            _ => (number(group).or_else(named).or((group == "root").then_some(0)))
                .ok_or_else(|| missing("group", group, "group"))?,
        };
        let is_member = |(fields, _): &(Vec<&str>, u32)| {
            group.is_empty()
                && fields.get(3).is_some_and(|list| list.split(',').any(|name| Some(name) == field(0)))
        };
        let others = entries(groups).filter(is_member).map(|(_, id)| id).take(MOST_GROUPS);
        let home = field(5).filter(|home| home.starts_with('/') && !home.contains('\0'));
        Ok(Self {
            ids: Ids { uid, gid },
            groups: std::iter::once(gid).chain(others).collect(),
            name: field(0)
                .filter(|name| !name.contains('\0'))
                .or((uid == 0).then_some("root"))
                .map(str::to_owned),
            home: home.or((uid == 0).then_some("/root")).map(PathBuf::from),
        })
    }
}
