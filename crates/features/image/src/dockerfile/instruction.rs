//! Parses one instruction of a Dockerfile, with its continuation lines, its flags and its here-documents.

use gabion_base::{Error, Result, text};

use super::words::split;

/// The first word of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keyword {
    Add,
    Arg,
    Cmd,
    Copy,
    Entrypoint,
    Env,
    Expose,
    From,
    Healthcheck,
    Label,
    Maintainer,
    Onbuild,
    Run,
    Shell,
    Stopsignal,
    User,
    Volume,
    Workdir,
}

/// The name of each keyword, and the flags that it takes.
const KEYWORDS: [(&str, Keyword, &[&str]); 18] = [
    ("ADD", Keyword::Add, &["checksum", "chmod", "chown", "exclude", "keep-git-dir", "link", "unpack"]),
    ("ARG", Keyword::Arg, &[]),
    ("CMD", Keyword::Cmd, &[]),
    ("COPY", Keyword::Copy, &["chmod", "chown", "exclude", "from", "link", "parents"]),
    ("ENTRYPOINT", Keyword::Entrypoint, &[]),
    ("ENV", Keyword::Env, &[]),
    ("EXPOSE", Keyword::Expose, &[]),
    ("FROM", Keyword::From, &["platform"]),
    (
        "HEALTHCHECK",
        Keyword::Healthcheck,
        &["interval", "retries", "start-interval", "start-period", "timeout"],
    ),
    ("LABEL", Keyword::Label, &[]),
    ("MAINTAINER", Keyword::Maintainer, &[]),
    ("ONBUILD", Keyword::Onbuild, &[]),
    ("RUN", Keyword::Run, &["mount", "network"]),
    ("SHELL", Keyword::Shell, &[]),
    ("STOPSIGNAL", Keyword::Stopsignal, &[]),
    ("USER", Keyword::User, &[]),
    ("VOLUME", Keyword::Volume, &[]),
    ("WORKDIR", Keyword::Workdir, &[]),
];

/// The lines that follow an instruction with `<<EOF`.
#[derive(Clone, Debug)]
pub struct HereDocument {
    /// The word that starts it, as it stands among the arguments, such as `<<-"EOF"`.
    pub marker: String,
    /// The line that ends it, such as `EOF`.
    pub name: String,
    pub text: String,
    /// Whether variables are expanded in it, which they are unless its name is quoted.
    pub expands: bool,
}

/// One instruction. No variable in it has been expanded yet.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// The number of the line on which it starts.
    pub line: usize,
    pub keyword: Keyword,
    /// The names and values of its flags. A flag that is given with no value has the value `true`.
    pub flags: Vec<(String, String)>,
    /// Its arguments, which are all that follows the flags.
    pub rest: String,
    pub documents: Vec<HereDocument>,
    /// The whole instruction, on one line except for its here-documents.
    pub text: String,
}

/// The lines that are left to parse, each with its number.
pub(super) type NumberedLines<'a> =
    std::iter::Peekable<std::iter::Zip<std::ops::RangeFrom<usize>, std::str::Lines<'a>>>;

pub(super) fn numbered_lines(text: &str) -> NumberedLines<'_> {
    (1..).zip(text.lines()).peekable()
}

/// Takes the next line that is neither blank nor a comment.
pub(super) fn next_code_line<'a>(lines: &mut NumberedLines<'a>) -> Option<(usize, &'a str)> {
    lines.find(|(_, line)| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
}

fn split_first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (word, rest.trim_start())
}

impl Instruction {
    /// Parses a trigger, which is an instruction that an image has kept from its `ONBUILD`.
    pub fn parse_trigger(text: &str, line: usize, escape: char) -> Result<Self> {
        let mut lines = numbered_lines(text);
        let (_, first_line) = lines.next().unwrap_or_default();
        let trigger = Self::parse(line, first_line, &mut lines, escape)?;
        if [Keyword::From, Keyword::Maintainer, Keyword::Onbuild].contains(&trigger.keyword) {
            return Err(Error::new("ONBUILD cannot have FROM, MAINTAINER or ONBUILD"));
        }
        Ok(trigger)
    }

    /// Parses the instruction that starts with `first_line`, and takes any further lines of it from `lines`.
    pub(super) fn parse(
        line: usize,
        first_line: &str,
        lines: &mut NumberedLines<'_>,
        escape: char,
    ) -> Result<Self> {
        let text = join_continued_lines(first_line, lines, escape);
        let (first_word, mut rest) = split_first_word(&text);
        let Some((name, keyword, _)) =
            KEYWORDS.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(first_word))
        else {
            return Err(unknown_keyword(first_word, escape));
        };

        let mut flags = Vec::new();
        while let Some(word) = split(rest, escape).first()
            && let Some(assignment) = word.strip_prefix("--")
        {
            let (flag, value) = assignment.split_once('=').unwrap_or((assignment, "true"));
            flags.push((flag.to_owned(), value.to_owned()));
            rest = rest[word.len()..].trim_start();
        }
        if rest.is_empty() {
            return Err(Error::new(format!("{name} needs an argument")));
        }

        let mut instruction = Self {
            line,
            keyword,
            flags,
            rest: rest.to_owned(),
            documents: Vec::new(),
            text: text.trim_end().to_owned(),
        };
        let (word_after_keyword, _) = split_first_word(rest);
        let effective_name = if keyword == Keyword::Onbuild { word_after_keyword } else { name };
        let takes_documents =
            ["ADD", "COPY", "RUN"].iter().any(|name| name.eq_ignore_ascii_case(effective_name));
        if takes_documents && instruction.list().is_none() {
            instruction.read_documents(lines, escape)?;
        }
        Ok(instruction)
    }

    /// Refuses an instruction that Gabion cannot build. That is no part of parsing, since a build may skip its stage.
    pub fn check_supported(&self, escape: char) -> Result<()> {
        let Some((name, _, known_flags)) = KEYWORDS.iter().find(|(_, keyword, _)| *keyword == self.keyword)
        else {
            return Ok(());
        };
        for (flag, value) in &self.flags {
            check_flag(name, known_flags, flag, value)?;
        }
        // A trigger runs only in a later build, but a mistake in it is reported in this one.
        if self.keyword == Keyword::Onbuild {
            Self::parse_trigger(self.trigger(), self.line, escape)?.check_supported(escape)?;
        }
        Ok(())
    }

    /// Takes from `lines` the here-document of each `<<NAME` among the arguments.
    fn read_documents(&mut self, lines: &mut NumberedLines<'_>, escape: char) -> Result<()> {
        let words = split(&self.rest, escape);
        for (index, word) in words.iter().enumerate() {
            let next_word = words.get(index + 1).copied().unwrap_or_default();
            let Some(start) = DocumentStart::parse(word, next_word) else { continue };
            if !lines.clone().any(|(_, line)| start.strip(line) == start.name) {
                // With a space after it, `<<` may be the shell's shift.
                if start.has_space {
                    continue;
                }
                return Err(Error::new("its here-document has no end")
                    .fix(format!("end it with a line that is only {}", text::escape(&start.name))));
            }
            let mut text = String::new();
            for (_, line) in lines.by_ref() {
                let line = start.strip(line);
                if line == start.name {
                    break;
                }
                text.push_str(line);
                text.push('\n');
            }
            let DocumentStart { name, is_quoted, .. } = start;
            self.text += &format!("\n{text}{name}");
            self.documents.push(HereDocument { marker: (*word).to_owned(), name, text, expands: !is_quoted });
        }
        Ok(())
    }

    /// Returns the arguments, if they are written as a JSON list.
    pub fn list(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.rest).ok()
    }

    /// Returns the value of a flag. If it is given twice, the later value counts.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().rfind(|(flag, _)| flag == name).map(|(_, value)| value.as_str())
    }

    /// Returns the instruction that follows the keyword of an `ONBUILD`.
    pub fn trigger(&self) -> &str {
        let (_keyword, rest) = split_first_word(&self.text);
        rest
    }

    /// Returns the script of a `RUN`. A here-document that stands alone is the script itself. Any others are left in
    /// the script, for the shell to read.
    pub fn script(&self) -> String {
        if let [only] = &self.documents[..]
            && only.marker == self.rest
        {
            return only.text.clone();
        }
        let mut script = self.rest.clone();
        for HereDocument { text, name, .. } in &self.documents {
            script += &format!("\n{text}{name}");
        }
        script
    }
}

/// What a word such as `<<-"EOF"` says about its here-document.
struct DocumentStart {
    name: String,
    is_quoted: bool,
    /// Whether it is `<<-`, which takes the tabs off the start of each line.
    strips_tabs: bool,
    /// Whether the name is the next word, and not a part of this one.
    has_space: bool,
}

impl DocumentStart {
    /// Returns `None` unless `word` starts a here-document.
    fn parse(word: &str, next_word: &str) -> Option<Self> {
        // The number of a file descriptor may come first.
        let after_operator =
            word.trim_start_matches(|first: char| first.is_ascii_digit()).strip_prefix("<<")?;
        let attached = after_operator.trim_start_matches('-');
        let has_space = attached.is_empty();
        let name_and_rest = if has_space { next_word } else { attached };
        let written_name = name_and_rest.split(['>', ';', '|', '&', ')']).next().unwrap_or_default();
        let name = written_name.replace(['"', '\'', '\\'], "");
        // `<<<` is the shell's here-string.
        if name.is_empty() || name.starts_with('<') {
            return None;
        }
        Some(Self {
            is_quoted: name != written_name,
            name,
            strips_tabs: after_operator.starts_with('-'),
            has_space,
        })
    }

    fn strip<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }
}

/// Joins a line that ends with the escape character to the next, for as long as that goes on.
fn join_continued_lines(first_line: &str, lines: &mut NumberedLines<'_>, escape: char) -> String {
    let mut text = first_line.trim_start().to_owned();
    while let Some(without_escape) = text.trim_end().strip_suffix(escape) {
        text.truncate(without_escape.len());
        let Some((_, next_line)) = next_code_line(lines) else { break };
        text += next_line;
    }
    text
}

fn unknown_keyword(word: &str, escape: char) -> Error {
    let fix = match gabion_policy::nearest(&word.to_uppercase(), KEYWORDS.map(|(name, ..)| name)) {
        Some(nearest) => format!("did you mean {nearest}?"),
        None => format!("if it goes on from the line above, end that with {escape}"),
    };
    let shown: String = word.chars().take(60).collect();
    Error::new(format!("there is no instruction called {}", text::escape(shown))).fix(fix)
}

/// Parses the value of the flag or option `name` as Go's `strconv.ParseBool` does, which is what BuildKit uses.
pub fn parse_boolean(name: &str, value: &str) -> Result<bool> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err(Error::new(text::escape(format!("{name} has to be true or false, and not `{value}`")))),
    }
}

/// Refuses a flag that the keyword does not take, or a value that Gabion cannot build with.
fn check_flag(keyword: &str, known_flags: &[&str], flag: &str, value: &str) -> Result<()> {
    let refuse = |what: &str, fix: &str| {
        Err(Error::new(format!("{keyword} --{} is not supported", text::escape(what))).fix(fix))
    };
    if known_flags.is_empty() {
        return refuse(flag, &format!("{keyword} takes no flags"));
    }
    if !known_flags.contains(&flag) {
        return refuse(flag, &format!("it takes --{}", known_flags.join(", --")));
    }
    if flag == "network" && !["default", "none"].contains(&value) {
        return refuse(&format!("network={value}"), "give the build --allow or --host-port instead");
    }
    if flag == "mount" {
        let mut options = value.trim_matches('"').split(',');
        let mount_type = options.find_map(|option| option.strip_prefix("type=")).unwrap_or("bind");
        let is_known =
            ["bind", "cache", "secret", "tmpfs"].iter().any(|known| known.eq_ignore_ascii_case(mount_type));
        // A type that comes from a variable is checked when its step is reached.
        if !is_known && !mount_type.contains('$') {
            return refuse(&format!("mount=type={mount_type}"), "use bind, cache, secret or tmpfs");
        }
    }
    Ok(())
}
