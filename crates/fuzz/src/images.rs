//! Targets for what a registry sends besides layers, and for what images and Dockerfiles hold.

use gabion_base::accounts::{Account, name_of};
use gabion_base::{Error, digest};
use gabion_image::dockerfile::{Dockerfile, Ignore, Instruction, Variables};
use gabion_image::{Configuration, Descriptor, Image, challenge_parameters};
use gabion_net::client::Url;
use gabion_policy::image::hex_of;
use gabion_policy::split_port;

use crate::input::messages;
use crate::refusal::check_refusal;

/// Reads an image from a pretended registry. Each message is a document, in which `@` stands for the digest of the previous one.
/// The last document is read first.
pub fn manifest(input: &[u8]) {
    let mut documents: Vec<(String, Vec<u8>)> = Vec::new();
    for message in messages(input).take(8) {
        let previous_digest = documents.last().map_or("", |(digest, _)| digest).as_bytes();
        let document = message.split(|byte| *byte == b'@').collect::<Vec<_>>().join(previous_digest);
        documents.push((format!("sha256:{}", digest(&document)), document));
    }
    let fetch = |wanted: &Descriptor, _| {
        // The digest becomes a part of a URL, and the name of a file.
        assert!(hex_of(&wanted.digest).is_some());
        let found = documents.iter().find(|(digest, _)| *digest == wanted.digest);
        found.map(|(_, document)| document.clone()).ok_or_else(|| Error::new("it is missing"))
    };
    let first = documents.last().map(|(_, document)| document.clone()).unwrap_or_default();
    let Some((image, _)) = check_refusal(Image::read(first, &fetch)) else { return };
    assert!(
        image.layers.iter().all(|layer| hex_of(&layer.packed.digest).and(hex_of(&layer.diff_id)).is_some())
    );
    let Image { configuration, .. } = &image;
    let _ = (image.size(), configuration.created().map(|time| (time.to_string(), time.local())));
    assert!(configuration.config.volumes().iter().all(|volume| volume.is_absolute()));
    for trigger in &configuration.config.on_build {
        check_refusal(Instruction::parse_trigger(trigger, 1, '\\'));
    }
}

/// Parses the input as the value of a `WWW-Authenticate` header, and of a `Location` header.
pub fn headers(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let base = Url::parse("https://good.test/v2/a?b").unwrap();
    let realm = challenge_parameters(&text).get("realm").map(|realm| Url::parse(realm));
    for url in realm.into_iter().chain([base.join(&text)]) {
        let Some(url) = check_refusal(url) else { continue };
        let origin = url.origin();
        // The port that is dialled must be the one that is shown.
        let shown = split_port(origin.split_once("://").unwrap().1).1.filter(|port| !port.is_empty());
        assert!(shown.is_none_or(|port| port.parse() == Ok(url.port)), "{origin}");
        assert!(url.target.starts_with('/') && !url.target.contains([' ', '\r', '\n']));
    }
}

/// Parses the same text as a Dockerfile, as a `.dockerignore` and as an image's lists of accounts.
pub fn dockerfile(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    check_refusal(Ignore::parse(&text, "ignore"));
    check_refusal(Account::find(text.lines().next().unwrap_or_default(), input, input));
    name_of(input, 0);
    let Some(file) = check_refusal(Dockerfile::parse(&text).map_err(|refusal| refusal.error)) else { return };
    let variables = Variables {
        escape: file.escape,
        values: vec![("A".into(), "a é/b".into()), ("E".into(), "".into())],
    };
    let mut configuration = Configuration::empty();
    for step in file.arguments.iter().chain(file.stages.iter().flat_map(|stage| &stage.steps)) {
        let _ = (step.list(), step.script(), step.trigger());
        check_refusal(step.check_supported(file.escape));
        check_refusal(variables.words(&step.rest));
        check_refusal(variables.pairs(&step.rest));
        for document in &step.documents {
            check_refusal(variables.document(&document.text));
        }
        check_refusal(configuration.apply_instruction(step, &variables));
    }
}
