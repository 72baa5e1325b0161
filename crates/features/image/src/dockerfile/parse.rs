//! Parses a Dockerfile into stages of instructions. Only faults of syntax are refused here, since a build may skip
//! any stage.

use gabion_base::{Error, Result, text};

use super::instruction::{Instruction, Keyword, next_code_line, numbered_lines};
use super::words::split;

const MAX_INSTRUCTIONS: usize = 4096;
const MAX_STAGES: usize = 128;

/// A `FROM`, and the instructions up to the next one.
pub struct Stage {
    pub from: Instruction,
    /// The image or the earlier stage that it starts from, as it was written.
    pub image: String,
    /// The name after `AS`, in lower case.
    pub name: Option<String>,
    pub steps: Vec<Instruction>,
}

pub struct Dockerfile {
    /// The escape character, which a directive can change.
    pub escape: char,
    /// The `ARG` instructions before the first stage.
    pub arguments: Vec<Instruction>,
    pub stages: Vec<Stage>,
}

/// Why a Dockerfile cannot be parsed.
pub struct SyntaxError {
    /// The number of the line that is at fault.
    pub line: usize,
    pub error: Error,
}

impl Dockerfile {
    pub fn parse(source: &str) -> std::result::Result<Self, SyntaxError> {
        let mut file = Self { escape: '\\', arguments: Vec::new(), stages: Vec::new() };
        let mut lines = numbered_lines(source);
        while let Some(&(number, line)) = lines.peek()
            && let Some((key, value)) = parse_directive(line)
        {
            file.apply_directive(&key, value).map_err(|error| SyntaxError { line: number, error })?;
            lines.next();
        }

        let mut count = 0;
        while let Some((number, line)) = next_code_line(&mut lines) {
            let at_line = |error: Error| SyntaxError { line: number, error };
            let instruction = Instruction::parse(number, line, &mut lines, file.escape).map_err(at_line)?;
            count += 1;
            if count > MAX_INSTRUCTIONS {
                return Err(at_line(Error::new(format!("there are over {MAX_INSTRUCTIONS} instructions"))));
            }
            file.add_instruction(instruction).map_err(at_line)?;
        }
        if file.stages.is_empty() {
            let error = Error::new("there is no FROM").fix("start with one, such as: FROM debian");
            return Err(SyntaxError { line: 1, error });
        }
        Ok(file)
    }

    fn apply_directive(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("escape", "\\") => self.escape = '\\',
            ("escape", "`") => self.escape = '`',
            ("escape", _) => return Err(Error::new("the escape character has to be \\ or `")),
            ("syntax", _) if !value.contains("docker/dockerfile") => {
                return Err(Error::new(format!("the syntax {} is not supported", text::escape(value)))
                    .fix("use docker/dockerfile"));
            }
            _ => {}
        }
        Ok(())
    }

    fn add_instruction(&mut self, instruction: Instruction) -> Result<()> {
        if instruction.keyword == Keyword::From {
            return self.begin_stage(instruction);
        }
        match self.stages.last_mut() {
            Some(stage) => stage.steps.push(instruction),
            None if instruction.keyword == Keyword::Arg => self.arguments.push(instruction),
            None => {
                return Err(Error::new("only ARG may come before the first FROM").fix("put a FROM above it"));
            }
        }
        Ok(())
    }

    fn begin_stage(&mut self, from: Instruction) -> Result<()> {
        let (image, name) = match split(&from.rest, self.escape)[..] {
            [image] => (image.to_owned(), None),
            [image, word, name] if word.eq_ignore_ascii_case("as") => {
                (image.to_owned(), Some(name.to_lowercase()))
            }
            _ => return Err(Error::new("FROM has too many words").fix("write FROM IMAGE [AS NAME]")),
        };
        if let Some(name) = &name
            && self.stage(name, self.stages.len()).is_some()
        {
            let name = text::escape(name);
            return Err(Error::new(format!("there is a stage called {name} already")).fix("rename one"));
        }
        if self.stages.len() == MAX_STAGES {
            return Err(Error::new(format!("there are over {MAX_STAGES} stages")));
        }
        self.stages.push(Stage { from, image, name, steps: Vec::new() });
        Ok(())
    }

    /// Returns the index of the stage with this name, if that index is less than `before`.
    pub fn stage(&self, name: &str, before: usize) -> Option<usize> {
        self.stages.iter().take(before).position(|stage| stage.name.as_deref() == Some(&name.to_lowercase()))
    }
}

/// Parses a directive, which is a comment of the form `# KEY=VALUE` at the top of the file.
fn parse_directive(line: &str) -> Option<(String, &str)> {
    let (key, value) = line.trim().strip_prefix('#')?.split_once('=')?;
    let key = key.trim().to_lowercase();
    if !["check", "escape", "syntax"].contains(&key.as_str()) {
        return None;
    }
    Some((key, value.trim()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_refusal_names_a_line(text in "((FROM a|RUN|COPY|ONBUILD|#|--é| |<<|-|E|\"|'|\\\\|\\[|=|\n|\t){0,8}\n){0,6}") {
            let refusal = Dockerfile::parse(&text).err();
            prop_assert!(refusal.is_none_or(|error| (1..=text.lines().count().max(1)).contains(&error.line)));
        }
    }
}
