//! A baseline is a copy of a project at one moment, without its secrets. A sandbox's overlay lies on a baseline and not
//! on the user's directory, because Linux leaves an overlay undefined when its lower layer changes.
//!
//! A baseline is a short stack of layers that never change. The bottom layer has the whole project, and each layer above
//! it has what changed since, so sandboxes share nearly all of their files. Each layer also has its part of the
//! [`Manifest`], which says what every file looked like on the host.
//!
//! | Module | Job |
//! | --- | --- |
//! | `project` | Describes what is to be copied, and which of it is secret |
//! | `scan` | Lists the project as it is now |
//! | `large` | Decides which files are linked and not copied |
//! | `copy` | Copies one file without tearing it |
//! | `layer` | Writes one layer |
//! | `capture` | Repeats those steps until the baseline shows one moment |
//! | `borrowed` | Copies the objects that a repository borrows from another |

mod borrowed;
mod capture;
mod copy;
mod large;
mod layer;
mod manifest;
mod parallel;
mod project;
mod scan;

pub use borrowed::{copy_borrowed, lenders};
pub use capture::{Capture, CaptureStep};
pub use copy::{CopyOutcome, SecretCheck, WaitPolicy, copy_consistently, has_secret_content};
pub use large::classify;
pub use layer::Progress;
pub use manifest::{Directory, File, Manifest, Stamp, Storage, Tree, TreeKind};
pub use project::{Exception, Project, Root};
pub use scan::scan;
