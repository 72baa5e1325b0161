//! Rewrites the arguments that bashkit's tools would misread into ones that they read as the real tools do.

use std::sync::LazyLock;

use regex::bytes::{Captures, Regex, RegexBuilder};

/// Definitions of jq's `del` and `delpaths` that keep the order of keys. bashkit's own move an object's last
/// key into the place of the deleted one.
const ORDERED_DELETION: &str = concat!(
    "def _drop($path): if $path == [] then null elif . == null then . ",
    "elif ($path | length) > 1 then (if .[$path[0]] == null then . else .[$path[0]] |= _drop($path[1:]) end) ",
    r#"elif type == "object" then with_entries(select(.key != $path[0])) else del(.[$path[0]]) end; "#,
    "def delpaths($paths): reduce ($paths | unique | reverse | .[]) as $path (.; _drop($path)); ",
    "def del(f): delpaths([path(f)]); ",
);

/// Matches one of sed's commands `a`, `i` and `c`. The first group runs up to the command's text, and the
/// second is that text.
static TEXT_COMMAND: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let address = r"(?:[+~\d]+|\$|/(?:\\.|[^/\\])*/I?)";
    let pattern = format!(
        r"((?:^|[;{{\n])\s*(?:{address}(?:,{address})?)?\s*!?\s*[aic](?:\\|\s))((?:\\(?s:.)|[^\n\\])*)"
    );
    RegexBuilder::new(&pattern).unicode(false).build().ok()
});

/// Rewrites the arguments of the tool `name`, which have been normalized.
pub fn correct(name: &str, arguments: &mut Vec<String>) {
    match name {
        // Without `-H`, bashkit's `find` would not enter a link that has a slash after it.
        "find"
            if arguments
                .iter()
                .take_while(|word| !word.starts_with('-'))
                .any(|start| start.ends_with('/')) =>
        {
            arguments.insert(0, "-H".to_owned());
        }
        "jq" => {
            let is_value = |index: usize| index >= 2 && arguments[index - 2].starts_with("--arg");
            let deletes = |word: &str| word.contains("del(") || word.contains("delpaths(");
            if let Some(index) =
                (0..arguments.len()).find(|index| deletes(&arguments[*index]) && !is_value(*index))
            {
                arguments[index].insert_str(0, ORDERED_DELETION);
            }
        }
        "sed" => {
            for script in arguments.iter_mut().filter(|word| word.contains('\\')) {
                *script = expand_text_escapes(script);
            }
        }
        _ => {}
    }
}

/// Expands `\n` and `\t` in the text of `a`, `i` and `c`, where bashkit's sed would take them for the
/// letters.
fn expand_text_escapes(script: &str) -> String {
    let Some(command) = &*TEXT_COMMAND else { return script.to_owned() };
    let rewritten = command.replace_all(script.as_bytes(), |found: &Captures<'_>| {
        let mut expanded = found[1].to_vec();
        let mut text = found[2].iter().copied();
        while let Some(byte) = text.next() {
            expanded.push(byte);
            if byte == b'\\'
                && let Some(escaped) = text.next()
            {
                expanded.push(match escaped {
                    b'n' => b'\n',
                    b't' => b'\t',
                    other => other,
                });
            }
        }
        expanded
    });
    String::from_utf8_lossy(&rewritten).into_owned()
}
