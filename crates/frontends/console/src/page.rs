//! The page's files, which are part of the binary.

use crate::reply::{self, Reply};

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "blocked.js",
    "changes.js",
    "describe.js",
    "dom.js",
    "format.js",
    "keys.js",
    "list.js",
    "main.js",
    "notices.js",
    "patch.js",
    "screen.js",
    "sidebar.js",
    "summary.js",
    "terminal.js",
    "timeline.js",
];

/// Returns the reply for the file at this path of a URL, if the page has one there.
pub fn file(path: &str) -> Option<Reply> {
    let requested = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == requested)?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(reply::content(content_type, text.as_bytes().into()))
}
