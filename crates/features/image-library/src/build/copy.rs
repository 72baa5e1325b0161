//! Carries out `COPY`, `ADD` and `WORKDIR`, which write their layers from outside any sandbox.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::ids::Ids;
use gabion_base::{Error, Result};
use gabion_image::Hashing;
use gabion_image::dockerfile::{
    CopyInput, CopySource, CopyStep, HereDocument, Ignore, Instruction, Keyword, Variables, parse_mode, split,
};
use gabion_store::RootFilesystem;
use gabion_view::find_account;

use super::git_url::{GitSource, is_git_repository};
use super::step::StepOutput;
use super::{Builder, Stage, boolean_flag, expand_flag, expand_flags};

/// Returns a digest of what `copy` writes. It is the same for the same files, whatever their times.
pub(super) fn fingerprint(copy: &CopyStep<'_>) -> Result<String> {
    let mut sink = Hashing::new(io::sink());
    copy.write(&mut sink, false)?;
    Ok(sink.digest())
}

impl Builder<'_> {
    /// Returns a copy into `image` that has none of the options of `COPY`.
    pub(super) fn plain_copy<'a>(
        &self,
        image: &'a RootFilesystem,
        origins: Vec<CopyInput<'a>>,
        destination: PathBuf,
    ) -> CopyStep<'a> {
        CopyStep {
            image,
            map: self.library.map,
            origins,
            destination,
            is_into_directory: false,
            owner: None,
            mode: None,
            excluded: Ignore::default(),
            keeps_parents: false,
            unpacks: (false, false),
            limit: self.library.images.layer_limit,
        }
    }

    fn make_copy_layer(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        copy: &CopyStep<'_>,
    ) -> Result<StepOutput> {
        let inputs = fingerprint(copy)?;
        self.cached_layer(stage, instruction, &inputs, |builder| {
            let layer = builder.library.images.make_layer(|out| copy.write(out, true))?;
            Ok(Some(layer))
        })
    }

    /// Makes the stage's working directory. Returns `None` if the image has it already.
    pub(super) fn make_working_directory(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
    ) -> Result<Option<StepOutput>> {
        let image = self.library.open_filesystem(&stage.layers)?;
        let run_config = &stage.configuration.config;
        let directory = run_config.absolute("");
        if image.resolve(&directory).is_ok_and(|real| image.is_directory(&real)) {
            return Ok(None);
        }
        let owner = find_account(&image, &run_config.user)?.ids;
        let copy = CopyStep { owner: Some(owner), ..self.plain_copy(&image, Vec::new(), directory) };
        Ok(Some(self.make_copy_layer(stage, instruction, &copy)?))
    }

    /// Carries out a `COPY` or an `ADD`.
    pub(super) fn copy(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        variables: &Variables,
    ) -> Result<StepOutput> {
        let words = match instruction.list() {
            Some(words) => words,
            None => split(&instruction.rest, variables.escape).into_iter().map(str::to_owned).collect(),
        };
        let (destination, sources) = match words.split_last() {
            Some((destination, sources)) if !sources.is_empty() => (destination, sources),
            _ => return Err(Error::new("it needs a source and a destination")),
        };
        let downloads = self.library.images.draft()?;
        let gathered = self.gather_inputs(stage, instruction, variables, sources, &downloads.0)?;
        let inputs = gathered.iter().map(GatheredInput::to_copy_input).collect();
        let image = self.library.open_filesystem(&stage.layers)?;
        let destination = variables.word(destination)?;
        let mut copy = self.plain_copy(&image, inputs, stage.configuration.config.absolute(&destination));
        copy.is_into_directory =
            destination.ends_with('/') || destination.ends_with("/.") || destination == ".";
        apply_flags(&mut copy, instruction, variables)?;
        self.make_copy_layer(stage, instruction, &copy)
    }

    /// Finds out what each of `words` stands for, and fetches into `downloads` what lies on a server.
    fn gather_inputs(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        variables: &Variables,
        words: &[String],
        downloads: &Path,
    ) -> Result<Vec<GatheredInput>> {
        let is_add = instruction.keyword == Keyword::Add;
        let from = expand_flag(instruction, "from", variables)?;
        let source = self.open_source(stage, from.as_deref())?;
        let checksum = expand_flag(instruction, "checksum", variables)?;
        let keeps_git_directory = boolean_flag(instruction, "keep-git-dir", variables)? == Some(true);
        let mut documents = instruction.documents.iter().peekable();
        let mut inputs = Vec::new();
        for word in words {
            if let Some(document) = documents.next_if(|document| document.marker == *word) {
                inputs.push(GatheredInput::Text(document.name.clone(), document_text(document, variables)?));
                continue;
            }
            let word = variables.word(word)?;
            let path = downloads.join(inputs.len().to_string());
            if is_add && is_git_repository(&word) {
                let repository = GitSource::parse(&word, checksum.as_deref(), keeps_git_directory)?;
                let tree = self.clone_repository(&repository, &path)?;
                inputs.push(GatheredInput::Files(Rc::new(tree), repository.subdirectory));
            } else if is_add && is_url(&word) {
                let name = self.download(stage, &word, &path, checksum.as_deref())?;
                inputs.push(GatheredInput::Download(name, path));
            } else if checksum.is_some() {
                return Err(Error::new("--checksum is for a URL"));
            } else {
                inputs.push(GatheredInput::Files(source.clone(), word));
            }
        }
        Ok(inputs)
    }
}

/// A [`CopyInput`] that keeps its tree open.
enum GatheredInput {
    Files(Rc<CopySource>, String),
    Text(String, String),
    Download(String, PathBuf),
}

impl GatheredInput {
    fn to_copy_input(&self) -> CopyInput<'_> {
        match self {
            Self::Files(source, word) => CopyInput::Files(source, word.clone()),
            Self::Text(name, text) => CopyInput::Text(name.clone(), text.clone()),
            Self::Download(name, path) => CopyInput::Download(name.clone(), path.clone()),
        }
    }
}

fn document_text(document: &HereDocument, variables: &Variables) -> Result<String> {
    if document.expands { variables.document(&document.text) } else { Ok(document.text.clone()) }
}

fn is_url(word: &str) -> bool {
    word.starts_with("http://") || word.starts_with("https://")
}

/// Sets the options of `copy` from `--chmod`, `--unpack`, `--chown`, `--exclude` and `--parents`.
fn apply_flags(copy: &mut CopyStep<'_>, instruction: &Instruction, variables: &Variables) -> Result<()> {
    if let Some(mode) = expand_flag(instruction, "chmod", variables)? {
        // The mode is only checked here, since its value may depend on each file's own mode.
        parse_mode(&mode, 0, false)?;
        copy.mode = Some(mode);
    }
    let unpack = boolean_flag(instruction, "unpack", variables)?;
    let unpacks_files = instruction.keyword == Keyword::Add && unpack != Some(false);
    let unpacks_downloads = unpack == Some(true);
    copy.unpacks = (unpacks_files, unpacks_downloads);
    if let Some(owner) = expand_flag(instruction, "chown", variables)?
        && !owner.is_empty()
    {
        copy.owner = Some(find_owner(copy.image, &owner)?);
    }
    let patterns = expand_flags(instruction, "exclude", variables)?;
    copy.excluded = Ignore::parse(&patterns.join("\n"), "--exclude")?;
    copy.keeps_parents = boolean_flag(instruction, "parents", variables)? == Some(true);
    Ok(())
}

/// Resolves the value of `--chown`. A bare number is both the user's id and the group's.
fn find_owner(image: &RootFilesystem, owner: &str) -> Result<Ids> {
    match owner.parse() {
        Ok(id) => Ok(Ids { uid: id, gid: id }),
        Err(_) => Ok(find_account(image, owner)?.ids),
    }
}
