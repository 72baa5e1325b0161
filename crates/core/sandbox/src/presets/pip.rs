use std::path::PathBuf;

use gabion_base::path_from_env;

use super::tool::{Tools, output};
use super::{ini_values, read};

/// Prints pip's default index and the host of its files. Debian's Python has pip only as a wheel.
const ASK: &str = "import glob, sys, sysconfig
for place in sysconfig.get_config_var('WHEEL_PKG_DIR'), sysconfig.get_path('stdlib') + '/ensurepip/_bundled':
    sys.path += glob.glob(f'{place}/pip-*.whl') if place else []
from pip._internal.models.index import PyPI
print(PyPI.simple_url, 'https://' + PyPI.file_storage_domain)";

pub(super) fn urls(tools: &Tools<'_>) -> Vec<String> {
    let home = &tools.config.home;
    let settings = path_from_env("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config"));
    let files = [
        PathBuf::from("/etc/xdg/pip/pip.conf"),
        "/etc/pip.conf".into(),
        home.join(".pip/pip.conf"),
        settings.join("pip/pip.conf"),
    ];
    let text =
        files.into_iter().chain(path_from_env("PIP_CONFIG_FILE")).map(read).collect::<Vec<_>>().join("\n");
    let values = |key: &str| ini_values(&text, |found| found == key).into_iter().map(|(_, value)| value);
    let variables = |names: &'static [&str]| names.iter().filter_map(|name| std::env::var(name).ok());

    let index = values("index-url").chain(variables(&["PIP_INDEX_URL"])).last();
    let default = tools.remembered("python3", "", |mut python| output(python.args(["-I", "-c", ASK])));
    // The public index keeps its files on a second host, also when the user names it outright.
    let is_default =
        |index: &String| default.as_ref().and_then(|urls| super::rule_for(urls)) == super::rule_for(index);
    let main = index.filter(|index| !is_default(index)).or(default);
    let extra = values("extra-index-url").chain(values("find-links"));
    let extra = extra.chain(variables(&[
        "PIP_EXTRA_INDEX_URL",
        "UV_DEFAULT_INDEX",
        "UV_EXTRA_INDEX_URL",
        "UV_INDEX_URL",
    ]));
    main.into_iter()
        .chain(extra)
        .flat_map(|list| list.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
        .collect()
}
