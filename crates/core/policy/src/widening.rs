//! Finds the settings that would give a sandbox more than the user's own do. An untrusted `gabion.toml` is
//! used without them.

use gabion_base::text;

use crate::settings::{DEFAULT_LAYER_LIMIT, Key, Settings};
use crate::units;
use crate::values::Variable;

impl Settings {
    /// Takes out whatever would give a sandbox more than `base` does. Returns the settings that are left, and a
    /// description of each one that was taken out. A limit that `base` leaves unset is no limit.
    pub fn split_widenings(mut self, base: &Self) -> (Self, Vec<String>) {
        let mut widenings = Widenings::default();
        widenings.take_list(Key::Allow, &mut self.allow, &base.allow);
        widenings.take_list(Key::Publish, &mut self.publish, &base.publish);
        widenings.take_list(Key::HostPort, &mut self.host_ports, &base.host_ports);
        widenings.take_list(Key::Mount, &mut self.mounts, &base.mounts);
        widenings.take_shown(&mut self, base);
        widenings.take_list(Key::Secret, &mut self.secrets, &base.secrets);
        widenings.take_list(Key::SecretFrom, &mut self.secret_sources, &base.secret_sources);
        widenings.take_list(Key::Agent, &mut self.agents, &base.agents);
        widenings.take_image_settings(&mut self, base);
        widenings.take_switches(&mut self, base);
        widenings.take_list(Key::Mcp, &mut self.mcp, &base.mcp);
        // Even a fixed value can widen: `LD_PRELOAD` or a base URL redirects what the user trusts.
        widenings.take_list_with(
            Key::Env,
            &mut self.env,
            &base.env,
            |Variable { name, value }| match value {
                Some(value) => format!("{name}={value}"),
                None => name.clone(),
            },
        );
        widenings.take_isolation(&mut self, base);
        widenings.take_limits(&mut self, base);
        (self, widenings.0)
    }
}

/// The descriptions of the settings that have been taken out, each as `KEY VALUE`.
#[derive(Default)]
struct Widenings(Vec<String>);

impl Widenings {
    fn take_shown(&mut self, settings: &mut Settings, base: &Settings) {
        // A pattern may be wider than the user's own, although both stand for one path, as `.env` and `./.env` do.
        if settings.show.iter().all(|path| base.show.contains(path)) {
            self.take_list(Key::Show, &mut settings.show_patterns, &base.show_patterns);
        } else {
            // A pattern for directories has no path in `show` while no such directory exists.
            settings.show_patterns.retain(|pattern| pattern.is_for_directories);
            self.take_list(Key::Show, &mut settings.show_patterns, &base.show_patterns);
        }
        self.take_list_with(Key::Show, &mut settings.show, &base.show, |path| path.display().to_string());
        settings.show_patterns.clear();
        settings.pattern_arguments.retain(|argument| argument.is_to_hide);
    }

    fn take_image_settings(&mut self, settings: &mut Settings, base: &Settings) {
        self.take_list(Key::RegistryMirror, &mut settings.mirrors, &base.mirrors);
        self.take_list(Key::InsecureRegistry, &mut settings.insecure_registries, &base.insecure_registries);
        self.take_choice(Key::Image, &mut settings.image, &base.image);
        self.take_choice(Key::User, &mut settings.user, &base.user);
        let layer_limit = Some(base.layer_limit.unwrap_or(DEFAULT_LAYER_LIMIT));
        self.take_if_above(Key::LayerLimit, &mut settings.layer_limit, layer_limit, units::show_size);
    }

    fn take_switches(&mut self, settings: &mut Settings, base: &Settings) {
        self.take_if_turned_on(Key::Ask, &mut settings.ask, base.ask);
        self.take_if_turned_on(Key::Delegate, &mut settings.delegate, base.delegate);
        self.take_if_turned_on(Key::Clipboard, &mut settings.clipboard, base.clipboard);
        // A trace looks on the host for every path that the project's programs try, and offers them as one list of flags.
        self.take_if_turned_on(Key::Trace, &mut settings.trace, base.trace);
        // Turning the sync back on gives the sandbox files that it would not have had.
        if settings.no_follow == Some(false) && base.no_follow == Some(true) {
            settings.no_follow = None;
            self.note(Key::NoFollow, "false");
        }
    }

    fn take_isolation(&mut self, settings: &mut Settings, base: &Settings) {
        if let Some(weaker) = settings.isolation.take_if(|tier| *tier < base.isolation.unwrap_or_default()) {
            self.note(Key::Isolation, weaker.name());
        }
        let accel = Some(base.vm_accel.unwrap_or_default());
        self.take_if_above(Key::VmAccel, &mut settings.vm_accel, accel, |accel| accel.name().into());
        let mode = Some(base.workspace_mode.unwrap_or_default());
        self.take_if_above(Key::WorkspaceMode, &mut settings.workspace_mode, mode, |mode| mode.to_string());
    }

    fn take_limits(&mut self, settings: &mut Settings, base: &Settings) {
        self.take_if_above(Key::Memory, &mut settings.memory, base.memory, units::show_size);
        self.take_if_above(Key::Cpus, &mut settings.cpus, base.cpus, units::show_cpus);
        self.take_if_above(Key::Pids, &mut settings.pids, base.pids, |count| count.to_string());
        self.take_if_above(Key::Disk, &mut settings.disk, base.disk, units::show_size);
        // A timeout of zero is no limit, so it is wider than any other.
        let max_timeout = base.timeout.filter(|limit| !limit.is_zero());
        if max_timeout.is_some() && settings.timeout.is_some_and(|limit| limit.is_zero()) {
            settings.timeout = None;
            self.note(Key::Timeout, "0");
        }
        self.take_if_above(Key::Timeout, &mut settings.timeout, max_timeout, units::show_duration);
    }

    /// Empties a list, and notes the values that `base` lacks. Those that `base` has need no repeating.
    fn take_list<T: PartialEq + ToString>(&mut self, key: Key, values: &mut Vec<T>, base: &[T]) {
        self.take_list_with(key, values, base, ToString::to_string);
    }

    /// Like [`Self::take_list`], with `show` to format a value.
    fn take_list_with<T: PartialEq>(
        &mut self,
        key: Key,
        values: &mut Vec<T>,
        base: &[T],
        show: impl Fn(&T) -> String,
    ) {
        for value in values.drain(..) {
            if !base.contains(&value) {
                self.note(key, &show(&value));
            }
        }
    }

    /// Unsets a value that is neither more nor less than another, and notes it if it differs from `base`.
    fn take_choice<T: PartialEq + ToString>(&mut self, key: Key, value: &mut Option<T>, base: &Option<T>) {
        let Some(chosen) = value.take() else { return };
        if Some(&chosen) != base.as_ref() {
            self.note(key, &chosen.to_string());
        }
    }

    /// Unsets and notes a switch that is on, unless it is on in `base` too.
    fn take_if_turned_on(&mut self, key: Key, value: &mut Option<bool>, base: Option<bool>) {
        self.take_if_above(key, value, Some(base.unwrap_or(false)), |is_on| is_on.to_string());
    }

    /// Unsets and notes a value that is greater than `max`, if there is a `max`.
    fn take_if_above<T: Ord + Copy>(
        &mut self,
        key: Key,
        value: &mut Option<T>,
        max: Option<T>,
        show: impl Fn(T) -> String,
    ) {
        if let Some(wider) = value.take_if(|value| max.is_some_and(|max| *value > max)) {
            self.note(key, &show(wider));
        }
    }

    fn note(&mut self, key: Key, value: &str) {
        self.0.push(format!("{} {}", key.name(), text::escape(value)));
    }
}
