//! The images that sandboxes start from: found or pulled, built, unpacked under the right ids, and named.
//!
//! `gabion_image` has the formats and the registry client. This crate joins those to sandboxes.

pub mod build;
mod choice;
pub mod furnish;
mod library;
pub mod parcels;
pub mod served;
pub mod template;

pub use choice::choose_image;
pub use library::{Library, NoProgress, new_name};
