//! Writes the SDKs' steps as a Dockerfile. Each argument is quoted, so that none can become a flag or another
//! instruction, with which a client could name the operator's images or secrets.

use gabion_engine::images::furnish::USER;
use gabion_engine::images::template::Recipe;
use gabion_http::{Failure, Outcome};
use serde::Deserialize;
use serde_json::json;

const MAX_STEPS: usize = 500;
/// How many lines the builder puts in front of these: its own `FROM` and `SHELL`.
const LINES_BEFORE: usize = 2;
const RUN: &str = r#"RUN ["/bin/bash", "-l", "-c", "#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    pub force: Option<bool>,
    /// This and the next two fields are ignored, since they have done their work in the client.
    #[serde(rename = "forceUpload")]
    _uploads_again: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _follows_links: Option<bool>,
    #[serde(rename = "gzip")]
    _is_packed: Option<bool>,
}

#[derive(Default)]
pub struct Dockerfile {
    pub text: String,
    /// The hashes of the archives that it copies from.
    pub uploads: Vec<String>,
    /// For each line, its step, counted from 1.
    steps: Vec<usize>,
}

/// Quotes an argument. Variables in it are still expanded.
fn quoted(text: &str) -> Outcome<String> {
    if text.contains(|character: char| character.is_control() && character != '\t') {
        return Err(Failure::unsupported("a line break in a step other than RUN"));
    }
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
}

fn check_user(name: &str) -> Outcome<&str> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
    if !is_plain {
        return Err(Failure::invalid(format!("`{name}` is not a user")));
    }
    Ok(name)
}

impl Dockerfile {
    /// Translates `steps`. `name` is the name of the image, and `user` is the user that it starts with.
    pub fn from_steps(name: &str, steps: &[Step], user: Option<&str>) -> Outcome<Self> {
        if steps.len() > MAX_STEPS {
            return Err(Failure::invalid(format!("a build has at most {MAX_STEPS} steps")));
        }
        let mut file = Self::default();
        let mut user = user.unwrap_or(USER);
        for (index, step) in steps.iter().enumerate() {
            let lines = file.lines(name, step, &mut user).map_err(|failure| Failure {
                message: format!("step {}: {}", index + 1, failure.message),
                ..failure
            })?;
            file.steps.extend(lines.iter().map(|_| index + 1));
            file.text.extend(lines.into_iter().map(|line| line + "\n"));
        }
        Ok(file)
    }

    /// Returns the lines for one step, and keeps track of the current `user` and of the uploads.
    fn lines<'a>(&mut self, name: &str, step: &'a Step, user: &mut &'a str) -> Outcome<Vec<String>> {
        let arguments: Vec<&str> = step.args.iter().map(String::as_str).collect();
        let given = |index: usize| arguments.get(index).copied().filter(|text| !text.is_empty());
        Ok(match (step.kind.to_ascii_uppercase().as_str(), &arguments[..]) {
            ("RUN", [script] | [script, _]) => {
                // The script is written as a JSON list, since a line of a Dockerfile cannot hold every script.
                let run = format!("{RUN}{}]", json!(script));
                match given(1) {
                    Some(other) => vec![format!("USER {}", check_user(other)?), run, format!("USER {user}")],
                    None => vec![run],
                }
            }
            ("COPY", [source, target, ..]) if arguments.len() <= 4 => {
                self.uploads
                    .push(step.files_hash.clone().ok_or_else(|| Failure::invalid("COPY needs filesHash"))?);
                let is_octal =
                    |mode: &str| mode.len() <= 5 && mode.bytes().all(|digit| (b'0'..=b'7').contains(&digit));
                let mode = match given(3) {
                    Some(mode) if is_octal(mode) => format!(" --chmod={mode}"),
                    Some(_) => return Err(Failure::invalid("the mode is not octal")),
                    None => String::new(),
                };
                let from = Recipe::part(name, self.uploads.len() - 1);
                let owner = check_user(given(2).unwrap_or(user))?;
                vec![format!(
                    "COPY --from={from} --chown={owner}{mode} {}",
                    json!([quoted(source)?.replace('$', "\\$"), quoted(target)?])
                )]
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let assign =
                    |[name, value]: &[&str; 2]| Ok(format!("ENV {}={}", quoted(name)?, quoted(value)?));
                pairs.as_chunks().0.iter().map(assign).collect::<Outcome<_>>()?
            }
            ("WORKDIR", [path]) => vec![format!("WORKDIR {}", quoted(path)?)],
            ("USER", [other]) => {
                *user = check_user(other)?;
                vec![format!("USER {user}")]
            }
            _ => return Err(Failure::unsupported("this type of step, or these arguments for it")),
        })
    }

    /// Rewrites a line that the builder shows, without what the server has added to the client's step.
    pub fn to_client_form(line: &str) -> String {
        if let Some(script) = line.strip_prefix(RUN) {
            return format!("RUN {}", script.replacen("\"]", "\"", 1));
        }
        if let Some(flags) = line.strip_prefix("COPY --from=")
            && let Some((_, rest)) = flags.split_once(' ')
        {
            return format!("COPY {}", rest.replace("\\\"", ""));
        }
        line.to_owned()
    }

    /// Returns the client's step that a line of the builder's file belongs to, or `None` for the builder's own lines.
    pub fn step_at(&self, line: usize) -> Option<usize> {
        self.steps.get(line.checked_sub(LINES_BEFORE + 1)?).copied()
    }
}
