//! From the text to stages of instructions. Whatever cannot be built is refused here, before any step has run.

use gabion_base::{Error, Result, text};

use super::words::split;

const MOST_INSTRUCTIONS: usize = 4096;
const MOST_STAGES: usize = 128;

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

/// Each with its flags.
const KEYWORDS: [(&str, Keyword, &[&str]); 18] = [
    ("ADD", Keyword::Add, &["checksum", "chmod", "chown", "exclude", "link", "unpack"]),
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

#[derive(Clone, Debug)]
pub struct HereDocument {
    /// As it stands among the words, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    pub text: String,
    pub expands: bool,
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub line: usize,
    pub keyword: Keyword,
    /// One with no value has `true`.
    pub flags: Vec<(String, String)>,
    /// What follows the flags.
    pub rest: String,
    pub documents: Vec<HereDocument>,
    /// All of it, on one line but for its here-documents.
    pub text: String,
}

pub struct Stage {
    pub from: Instruction,
    pub image: String,
    /// In lower case.
    pub name: Option<String>,
    pub steps: Vec<Instruction>,
}

pub struct Dockerfile {
    pub escape: char,
    /// Those before the first stage.
    pub arguments: Vec<Instruction>,
    pub stages: Vec<Stage>,
}

type Lines<'a> = std::iter::Peekable<std::iter::Zip<std::ops::RangeFrom<usize>, std::str::Lines<'a>>>;

fn is_blank(line: &str) -> bool {
    line.trim().is_empty() || line.trim_start().starts_with('#')
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (word, rest.trim_start())
}

impl Dockerfile {
    /// `name` stands for the file in errors.
    pub fn parse(source: &str, name: &str) -> Result<Self> {
        let mut file = Self { escape: '\\', arguments: Vec::new(), stages: Vec::new() };
        let (mut lines, mut count): (Lines<'_>, _) = ((1..).zip(source.lines()).peekable(), 0);
        while let Some((number, (key, value))) =
            lines.peek().and_then(|(number, line)| Some((*number, directive(line)?)))
        {
            file.direct(&key, value).map_err(|error| error.at(format!("{name}:{number}")))?;
            lines.next();
        }
        while let Some((number, line)) = lines.find(|(_, line)| !is_blank(line)) {
            count += 1;
            let read =
                Instruction::read(number, line, &mut lines, file.escape).and_then(
                    |instruction| match count {
                        ..=MOST_INSTRUCTIONS => file.add(instruction),
                        _ => Err(Error::new(format!("there are over {MOST_INSTRUCTIONS} instructions"))),
                    },
                );
            read.map_err(|error| error.at(format!("{name}:{number}")))?;
        }
        if file.stages.is_empty() {
            return Err(Error::new("there is no FROM")
                .fix("start with one, such as: FROM debian")
                .at(format!("{name}:1")));
        }
        Ok(file)
    }

    fn direct(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("escape", "\\" | "`") => self.escape = value.chars().next().unwrap_or('\\'),
            ("escape", _) => return Err(Error::new("the escape character has to be \\ or `")),
            ("syntax", _) if !value.contains("docker/dockerfile") => {
                return Err(Error::new(format!("the syntax {} is not supported", text::escape(value)))
                    .fix("use docker/dockerfile"));
            }
            _ => {}
        }
        Ok(())
    }

    fn add(&mut self, instruction: Instruction) -> Result<()> {
        match (instruction.keyword, self.stages.last_mut()) {
            (Keyword::From, _) => {
                let (image, name) = match split(&instruction.rest, self.escape)[..] {
                    [image] => (image.to_owned(), None),
                    [image, word, name] if word.eq_ignore_ascii_case("as") => {
                        (image.to_owned(), Some(name.to_lowercase()))
                    }
                    _ => return Err(Error::new("FROM has too many words").fix("write FROM IMAGE [AS NAME]")),
                };
                if let Some(name) = name.as_ref().filter(|name| self.stage(name, usize::MAX).is_some()) {
                    return Err(Error::new(format!(
                        "there is a stage called {} already",
                        text::escape(name)
                    ))
                    .fix("rename one"));
                }
                if self.stages.len() == MOST_STAGES {
                    return Err(Error::new(format!("there are over {MOST_STAGES} stages")));
                }
                self.stages.push(Stage { from: instruction, image, name, steps: Vec::new() });
            }
            (_, Some(stage)) => stage.steps.push(instruction),
            (Keyword::Arg, None) => self.arguments.push(instruction),
            (_, None) => {
                return Err(Error::new("only ARG may come before the first FROM").fix("put a FROM above it"));
            }
        }
        Ok(())
    }

    /// By its name, among the first `before`.
    pub fn stage(&self, name: &str, before: usize) -> Option<usize> {
        self.stages.iter().take(before).position(|stage| stage.name.as_deref() == Some(&name.to_lowercase()))
    }
}

fn directive(line: &str) -> Option<(String, &str)> {
    let (key, value) = line.trim().strip_prefix('#')?.split_once('=')?;
    Some((key.trim().to_lowercase(), value.trim()))
        .filter(|(key, _)| ["check", "escape", "syntax"].contains(&key.as_str()))
}

impl Instruction {
    /// One that an image has kept for `ONBUILD`.
    pub fn of_trigger(text: &str, line: usize, escape: char) -> Result<Self> {
        let mut lines: Lines<'_> = (1..).zip(text.lines()).peekable();
        let trigger = Self::read(line, lines.next().unwrap_or_default().1, &mut lines, escape)?;
        if [Keyword::From, Keyword::Maintainer, Keyword::Onbuild].contains(&trigger.keyword) {
            return Err(Error::new("ONBUILD cannot have FROM, MAINTAINER or ONBUILD"));
        }
        Ok(trigger)
    }

    fn read(line: usize, first: &str, lines: &mut Lines<'_>, escape: char) -> Result<Self> {
        let mut text = first.trim_start().to_owned();
        while let Some(length) = text.trim_end().strip_suffix(escape).map(str::len) {
            text.truncate(length);
            let Some((_, more)) = lines.find(|(_, line)| !is_blank(line)) else { break };
            text += more;
        }
        let (word, mut rest) = first_word(&text);
        let Some((name, keyword, known)) =
            KEYWORDS.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(word))
        else {
            let meant = gabion_policy::nearest(&word.to_uppercase(), KEYWORDS.map(|(name, ..)| name));
            let fix = meant
                .map_or(format!("if it goes on from the line above, end that with {escape}"), |meant| {
                    format!("did you mean {meant}?")
                });
            return Err(Error::new(format!(
                "there is no instruction called {}",
                text::escape(word.chars().take(60).collect::<String>())
            ))
            .fix(fix));
        };
        let mut flags = Vec::new();
        while let Some(word) = split(rest, escape).first().filter(|word| word.starts_with("--")) {
            let (flag, value) = word[2..].split_once('=').unwrap_or((&word[2..], "true"));
            check_flag(name, known, flag, value)?;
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
        let inner = if keyword == Keyword::Onbuild { first_word(rest).0 } else { name };
        if ["ADD", "COPY", "RUN"].iter().any(|name| name.eq_ignore_ascii_case(inner))
            && instruction.list().is_none()
        {
            instruction.read_documents(lines, escape)?;
        }
        if keyword == Keyword::Onbuild {
            Self::of_trigger(instruction.trigger(), line, escape)?;
        }
        Ok(instruction)
    }

    fn read_documents(&mut self, lines: &mut Lines<'_>, escape: char) -> Result<()> {
        let words = split(&self.rest, escape);
        for (index, word) in words.iter().enumerate() {
            let Some(after) =
                word.trim_start_matches(|digit: char| digit.is_ascii_digit()).strip_prefix("<<")
            else {
                continue;
            };
            let (strips_tabs, attached) = (after.starts_with('-'), after.trim_start_matches('-'));
            let written = if attached.is_empty() { words.get(index + 1).unwrap_or(&"") } else { attached };
            let written = written.split(['>', ';', '|', '&', ')']).next().unwrap_or_default();
            let name = written.replace(['"', '\'', '\\'], "");
            let strip =
                |line: &str| if strips_tabs { line.trim_start_matches('\t') } else { line }.to_owned();
            let ends = lines.clone().any(|(_, line)| strip(line) == name);
            // With a space after it, it may be the shell's shift.
            if name.is_empty() || name.starts_with('<') || (attached.is_empty() && !ends) {
                continue;
            }
            if !ends {
                return Err(Error::new("its here-document has no end")
                    .fix(format!("end it with a line that is only {}", text::escape(&name))));
            }
            let text: String = lines
                .by_ref()
                .map(|(_, line)| strip(line))
                .take_while(|line| *line != name)
                .map(|line| line + "\n")
                .collect();
            self.text += &format!("\n{text}{name}");
            self.documents.push(HereDocument {
                marker: (*word).to_owned(),
                expands: written == name,
                name,
                text,
            });
        }
        Ok(())
    }

    /// Its arguments, if they are a JSON list.
    pub fn list(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.rest).ok()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// What follows `ONBUILD`.
    pub fn trigger(&self) -> &str {
        first_word(&self.text).1
    }

    /// The command for a shell, with its here-documents.
    pub fn script(&self) -> String {
        match &self.documents[..] {
            [only] if only.marker == self.rest => only.text.clone(),
            documents => {
                documents.iter().fold(self.rest.clone(), |script, HereDocument { text, name, .. }| {
                    format!("{script}\n{text}{name}")
                })
            }
        }
    }
}

fn check_flag(keyword: &str, known: &[&str], flag: &str, value: &str) -> Result<()> {
    let refuse = |what: String, fix: String| {
        Err(Error::new(format!("{keyword} --{} is not supported", text::escape(what))).fix(fix))
    };
    let kind =
        value.trim_matches('"').split(',').find_map(|option| option.strip_prefix("type=")).unwrap_or("bind");
    match flag {
        _ if known.is_empty() => refuse(flag.to_owned(), format!("{keyword} takes no flags")),
        _ if !known.contains(&flag) => refuse(flag.to_owned(), format!("it takes --{}", known.join(", --"))),
        "network" if !["default", "none"].contains(&value) => {
            refuse(format!("network={value}"), "give the build --allow or --host-port instead".to_owned())
        }
        "mount" if !["bind", "cache", "secret", "tmpfs"].contains(&kind) => {
            refuse(format!("mount=type={kind}"), "use bind, cache, secret or tmpfs".to_owned())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_refusal_names_a_line(text in "((FROM a|RUN|COPY|ONBUILD|#|--é| |<<|-|E|\"|'|\\\\|\\[|=|\n|\t){0,8}\n){0,6}") {
            let refusal = Dockerfile::parse(&text, "file").err();
            prop_assert!(refusal.is_none_or(|error| error.message.split(':').nth(1).is_some_and(|line| line.parse::<usize>().is_ok())));
        }
    }
}
