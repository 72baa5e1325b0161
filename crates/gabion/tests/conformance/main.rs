//! The walls, tested through the real binary. Each "cannot" has a twin, in which the same probe succeeds
//! once it is allowed or outside the sandbox. `tests/run` runs this as root, as an ordinary user, and on an
//! emulated stock system.
#![allow(clippy::unwrap_used, clippy::panic)]

mod agents;
mod audit;
mod baseline;
mod conflicts;
mod crashes;
mod damage;
mod databases;
mod delegation;
mod diff;
mod dockerfiles;
mod files;
mod git;
mod git_secrets;
mod hints;
mod history;
mod images;
mod injection;
mod inside_logins;
mod interruptions;
mod kernels;
mod lasting;
mod layers;
mod leftovers;
mod limits;
mod manage;
mod mcp;
mod merges;
mod network;
mod processes;
mod properties;
mod registries;
mod renames;
mod replays;
mod repositories;
mod requests;
mod review;
mod secret_contents;
mod secrets;
mod serve;
mod settings;
mod snapshots;
mod steering;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod sync;
mod terminal;
mod together;
mod tools;
mod transcripts;
mod unseen;
