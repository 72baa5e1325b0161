use gabion_base::path_from_env;

use super::tool::{Tools, output};
use super::{ini_values, read};

pub(super) fn urls(tools: &Tools<'_>) -> Vec<String> {
    let variable = |name: &str| {
        [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| std::env::var(name).ok())
    };
    let user_file = ["npm_config_userconfig", "NPM_CONFIG_USERCONFIG"].into_iter().find_map(path_from_env);
    let settings = read(user_file.unwrap_or_else(|| tools.config.home.join(".npmrc")));
    let scoped = ini_values(&settings, |key| key.ends_with(":registry")).into_iter().map(|(_, url)| url);
    let of_system = ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"].map(read).concat();
    let ask = || {
        tools.remembered("npm", &of_system, |mut npm| {
            output(npm.args(["config", "get", "registry", "--userconfig=/dev/null", "--logs-max=0"]))
        })
    };
    let own = ini_values(&settings, |key| key == "registry").pop().map(|(_, url)| url);
    variable("npm_config_registry").or(own).or_else(ask).into_iter().chain(scoped).collect()
}
