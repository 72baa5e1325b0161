//! `COPY`, `ADD` and `WORKDIR`, and the context that they read.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_image::dockerfile::{
    CopyInput, CopySource, CopyStep, Ignore, Instruction, Keyword, Variables, parse_mode, split,
};
use gabion_image::{Hashing, Layer};
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_net::Roots;
use gabion_net::client::{AddressScope, MAX_REDIRECTS, Payload, Url, request};
use gabion_policy::paths::below;
use gabion_policy::{Destination, Request, RequestPath, WorkspaceMode};
use gabion_store::{RootFilesystem, Stack, Store};
use gabion_view::{View, find_account, host_certificates};

use super::{Builder, Stage, read_text};
use gabion_sandbox::config::Config;
use gabion_sandbox::presets;

type Made = (Option<Layer>, Time);

/// The workspace as a sandbox would see it, less what `.dockerignore` leaves out.
pub(super) fn context(store: &Store, config: &mut Config, dockerfile: &Path) -> Result<CopySource> {
    config.settings.workspace_mode = Some(WorkspaceMode::ReadOnly);
    config.additions.searches_contents = true;
    let (mounts, top) = (MountTable::read()?, &config.workspace);
    let request = config.view_request("build", Identity::for_caller()?, store, &mounts);
    let view = View::of_system(&request).complete(&request)?;
    let withheld = view.masks.iter().filter(|(_, cover)| cover.withholds());
    let withheld =
        withheld.filter_map(|(path, cover)| Some((below(path, top)?.to_owned(), cover.replacement())));
    let lists = [dockerfile.with_added_extension("dockerignore"), top.join(".dockerignore")];
    let ignore = lists
        .iter()
        .find(|path| path.exists())
        .map(|path| Ignore::parse(&read_text(path)?, &text::path(path)));
    let root = RootFilesystem::new(Stack::new([tree::open_root(top).cannot_on("read", top)?]));
    Ok(CopySource {
        ignore: ignore.transpose()?.unwrap_or_default(),
        withheld: withheld.collect(),
        ..CopySource::new(root, IdMap::Single)
    })
}

/// The same for the same files, whatever their times.
pub(super) fn fingerprint(copy: &CopyStep<'_>) -> Result<String> {
    let mut sink = Hashing::new(io::sink());
    copy.write(&mut sink, false).map(|()| sink.digest())
}

fn is_url(word: &str) -> bool {
    word.starts_with("http://") || word.starts_with("https://")
}

impl Builder<'_> {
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

    fn make(&mut self, stage: &Stage, instruction: &Instruction, copy: &CopyStep<'_>) -> Result<Made> {
        let make =
            |builder: &mut Self| builder.library.images.make_layer(|out| copy.write(out, true)).map(Some);
        self.layer(stage, instruction, &fingerprint(copy)?, make)
    }

    /// `None` if the image has its working directory.
    pub(super) fn make_directory(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
    ) -> Result<Option<Made>> {
        let (image, runtime) = (self.root_of(stage)?, &stage.configuration.config);
        if image.resolve(&runtime.absolute("")).is_ok_and(|real| image.is_directory(&real)) {
            return Ok(None);
        }
        let owner = Some(find_account(&image, &runtime.user)?.ids);
        self.make(
            stage,
            instruction,
            &CopyStep { owner, ..self.plain_copy(&image, Vec::new(), runtime.absolute("")) },
        )
        .map(Some)
    }

    pub(super) fn copy(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        variables: &Variables,
    ) -> Result<Made> {
        let flag = |name: &str| instruction.flag(name).map(|value| variables.word(value)).transpose();
        let written = instruction.list().unwrap_or_else(|| {
            split(&instruction.rest, variables.escape).into_iter().map(str::to_owned).collect()
        });
        let Some((destination, sources)) = written.split_last().filter(|(_, sources)| !sources.is_empty())
        else {
            return Err(Error::new("it needs a source and a destination"));
        };
        let (source, draft, is_add) = (
            self.source(stage, flag("from")?)?,
            self.library.images.draft()?,
            instruction.keyword == Keyword::Add,
        );
        let (mut documents, mut origins, checksum) =
            (instruction.documents.iter().peekable(), Vec::new(), flag("checksum")?);
        for word in sources {
            if let Some(document) = documents.next_if(|document| document.marker == *word) {
                let text = if document.expands {
                    variables.document(&document.text)?
                } else {
                    document.text.clone()
                };
                origins.push(CopyInput::Text(document.name.clone(), text));
                continue;
            }
            let (word, path) = (variables.word(word)?, draft.0.join(origins.len().to_string()));
            let is_repository = word.starts_with("git@")
                || word.starts_with("git://")
                || word.starts_with("ssh://")
                || (is_url(&word) && word.split('#').next().is_some_and(|url| url.ends_with(".git")));
            origins.push(match is_add && is_url(&word) {
                _ if is_add && is_repository => {
                    return Err(
                        Error::new("ADD of a git repository is not supported").fix("use RUN git clone")
                    );
                }
                true => CopyInput::Download(self.download(&word, &path, checksum.as_deref())?, path),
                false if checksum.is_some() => return Err(Error::new("--checksum is for a URL")),
                false => CopyInput::Files(&source, word),
            });
        }
        let (image, destination, mode) = (self.root_of(stage)?, variables.word(destination)?, flag("chmod")?);
        mode.iter().try_for_each(|mode| parse_mode(mode, 0, false).map(drop))?;
        let owner = |written: String| match written.parse() {
            Ok(id) => Ok(Ids { uid: id, gid: id }),
            Err(_) => find_account(&image, &written).map(|account| account.ids),
        };
        let excluded = instruction
            .flags
            .iter()
            .filter(|(name, _)| name == "exclude")
            .map(|(_, pattern)| variables.word(pattern));
        let unpacks = flag("unpack")?.map(|value| value == "true");
        let copy = CopyStep {
            is_into_directory: destination.ends_with('/')
                || destination.ends_with("/.")
                || destination == ".",
            owner: flag("chown")?.filter(|written| !written.is_empty()).map(owner).transpose()?,
            mode,
            excluded: Ignore::parse(&excluded.collect::<Result<Vec<_>>>()?.join("\n"), "--exclude")?,
            keeps_parents: flag("parents")?.is_some_and(|value| value == "true"),
            unpacks: (is_add && unpacks != Some(false), unpacks == Some(true)),
            ..self.plain_copy(&image, origins, stage.configuration.config.absolute(&destination))
        };
        self.make(stage, instruction, &copy)
    }

    /// Under the build's network rules. Returns the file's name.
    fn download(&self, written: &str, to: &Path, checksum: Option<&str>) -> Result<String> {
        let (policy, _) = presets::network_policy(self.library.images.store, &self.run.config)?;
        let (roots, mut url) = (Roots::new(host_certificates()), Url::parse(written)?);
        let name = url
            .target
            .split('?')
            .next()
            .unwrap_or_default()
            .rsplit('/')
            .next()
            .filter(|name| !["", ".", ".."].contains(name));
        let name = name.unwrap_or("download").to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let (host, (path, query)) =
                (url.host.with_canonical_loopback(), url.target.split_once('?').unwrap_or((&url.target, "")));
            let blocked = |reason: String, remedy: Option<String>| Error {
                fix: remedy.map(|flag| format!("to let it through, add: {flag}")),
                ..Error::new(format!("{} is blocked: {reason}", host.with_port(url.port)))
            };
            if !(host.is_loopback() && policy.host_ports.contains(&url.port)) {
                policy.decide(&host, url.port).map_err(|refusal| {
                    blocked(refusal.to_string(), policy.remedy(&refusal, &host, url.port))
                })?;
            }
            let path = RequestPath::parse(path).map_err(|reason| blocked(reason.to_owned(), None))?;
            let asked = Request {
                method: "GET".into(),
                path,
                query: Some(query.to_owned()).filter(|query| !query.is_empty()),
                updates: Vec::new(),
            };
            let place = Destination { host: host.clone(), port: url.port, address: None };
            policy.decide_request(&place, &asked).map_err(|refusal| blocked(refusal.to_string(), None))?;
            let reply =
                request(&roots, AddressScope::Within(&policy), "GET", &url, &[], Payload::Bytes(Vec::new()))?;
            if let Some(location) = reply.redirect() {
                url = url.join(location)?;
                continue;
            }
            let (status, limit) = (reply.status, self.library.images.layer_limit);
            let mut body = Hashing::new(reply.take(limit.saturating_add(1)));
            (status == 200).then_some(()).ok_or_else(|| {
                Error::new(format!("{} answered {status}", url.origin())).fix("check the URL")
            })?;
            File::create(to)
                .and_then(|mut file| io::copy(&mut body, &mut file))
                .cannot(&format!("download {}", text::escape(&name)))?;
            return match checksum.filter(|wanted| *wanted != body.digest()) {
                Some(_) => {
                    Err(Error::new(format!("{} has the checksum {}", text::escape(name), body.digest()))
                        .fix("find out why it has changed"))
                }
                None => Ok(name),
            };
        }
        Err(Error::new(format!("{} redirects over {MAX_REDIRECTS} times", url.origin())))
    }
}
