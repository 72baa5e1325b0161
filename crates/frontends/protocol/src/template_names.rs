//! The names of templates, and the ids that they stand for.

use gabion_base::digest;

pub const BASE: &str = "base";
/// The name of the code interpreter's template, as the SDKs ask for it.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

/// Splits `NAME[:TAG]`.
pub fn split(reference: &str) -> (&str, Option<&str>) {
    reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)))
}

/// Derives a template's id from its key and its name, so that a name finds its record without a search.
pub fn id_of(key: &str, name: &str) -> String {
    format!("t{}", &digest(format!("{key} {}", name.to_ascii_lowercase()).as_bytes())[..19])
}

pub fn is_template_id(text: &str) -> bool {
    text.strip_prefix('t')
        .is_some_and(|rest| rest.len() == 19 && rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Returns the id of the template that `NAME[:TAG]` most likely stands for in a cluster. It is `None` for `base`,
/// which every node has.
pub fn template_id(key: &str, reference: &str) -> Option<String> {
    match split(reference).0 {
        BASE => None,
        id if is_template_id(id) || id == INTERPRETER_TEMPLATE => Some(id.to_owned()),
        name => Some(id_of(key, name)),
    }
}
