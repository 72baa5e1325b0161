//! The server's log, and its metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gabion_base::{Time, text};
use serde_json::{Value, json};

use crate::lock;
use crate::server::Server;

/// In seconds.
const BUCKETS: [f64; 8] = [0.005, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, f64::INFINITY];

/// An object a line. A terminal gets the same as text.
fn log(level: &str, event: &str, fields: Value) {
    let (mut line, Value::Object(mut fields)) = (Vec::new(), fields) else { return };
    fields.retain(|_, value| !value.is_null());
    if rustix::termios::isatty(rustix::stdio::stderr()) {
        // A server that was started with `&` shares its terminal with the user's work.
        if event == "request" && level == "info" {
            return;
        }
        let message =
            fields.remove("message").map(|message| format!("; {}", message.as_str().unwrap_or_default()));
        let show = |(name, value): (&String, &Value)| {
            format!(" {name}={}", value.as_str().map_or(value.to_string(), str::to_owned))
        };
        let text = format!(
            "gabion: {event}{}{}",
            fields.iter().map(show).collect::<String>(),
            message.unwrap_or_default()
        );
        line.extend(text::escape(text).bytes().chain(*b"\n"));
    } else {
        fields.extend(
            [("time", json!(Time::now())), ("level", json!(level)), ("event", json!(event))]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        let _ = text::write_json(&mut line, &fields);
    }
    let _ = std::io::stderr().write_all(&line);
}

pub fn info(event: &str, fields: Value) {
    log("info", event, fields);
}

pub fn warn(event: &str, fields: Value) {
    log("warn", event, fields);
}

/// Names a record that is passed over, once.
pub(crate) fn damaged(error: &gabion_base::Error) {
    static NAMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&NAMED).insert(error.message.clone()) {
        warn("damaged-record", json!({ "message": error.message }));
    }
}

#[derive(Default)]
struct Requests {
    by_status: BTreeMap<u16, u64>,
    by_time: [u64; BUCKETS.len()],
    seconds: f64,
}

#[derive(Default)]
pub struct Gauges {
    /// By the part of the API.
    requests: Mutex<BTreeMap<&'static str, Requests>>,
    pub connections: AtomicU64,
    pub refused_connections: AtomicU64,
    pub created: AtomicU64,
}

impl Gauges {
    pub fn count(&self, part: &'static str, status: u16, took: Duration) {
        let mut all = lock(&self.requests);
        let (requests, seconds) = (all.entry(part).or_default(), took.as_secs_f64());
        *requests.by_status.entry(status).or_default() += 1;
        requests
            .by_time
            .iter_mut()
            .zip(BUCKETS)
            .for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        requests.seconds += seconds;
    }
}

/// In Prometheus's text format.
#[derive(Default)]
pub struct Metrics(pub String);

impl Metrics {
    /// Each sample has its labels in braces, and its value.
    pub fn family(&mut self, name: &str, kind: &str, help: &str, samples: Vec<(String, String)>) {
        let _ = writeln!(self.0, "# HELP gabion_{name} {help}\n# TYPE gabion_{name} {kind}");
        self.0.extend(samples.into_iter().map(|(labels, value)| format!("gabion_{name}{labels} {value}\n")));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: usize) {
        self.family(name, "gauge", help, vec![(String::new(), value.to_string())]);
    }

    pub fn by_state(&mut self, name: &str, help: &str, counts: &[(&str, usize)]) {
        let sample = |(state, count): &(&str, usize)| (format!("{{state=\"{state}\"}}"), count.to_string());
        self.family(name, "gauge", help, counts.iter().map(sample).collect());
    }
}

pub(crate) fn metrics(server: &Server) -> String {
    let (mut all, [running, paused]) = (Metrics::default(), server.index.count_states(&server.store));
    all.by_state("sandboxes", "Sandboxes of all keys.", &[("running", running), ("paused", paused)]);
    all.gauge("sandboxes_max", "The most that the server holds.", server.options.most_sandboxes);
    all.gauge("builds", "Builds under way.", server.builds.under_way());
    with_gauges(all, &server.gauges)
}

pub fn with_gauges(mut all: Metrics, gauges: &Gauges) -> String {
    let mut family = |name: &str, kind: &str, help: &str, samples| all.family(name, kind, help, samples);
    let read = |gauge: &AtomicU64| vec![(String::new(), gauge.load(Ordering::Relaxed).to_string())];
    family("sandboxes_created_total", "counter", "Sandboxes created or forked.", read(&gauges.created));
    family("connections", "gauge", "Open connections of clients.", read(&gauges.connections));
    family(
        "connections_refused_total",
        "counter",
        "Connections past the limit.",
        read(&gauges.refused_connections),
    );
    let (mut counts, mut times) = (Vec::new(), Vec::new());
    for (part, Requests { by_status, by_time, seconds }) in lock(&gauges.requests).iter() {
        counts.extend(
            by_status.iter().map(|(status, count)| {
                (format!("{{part=\"{part}\",status=\"{status}\"}}"), count.to_string())
            }),
        );
        let bucket = |(bound, count): (&f64, &u64)| {
            (
                format!("_bucket{{part=\"{part}\",le=\"{}\"}}", bound.to_string().replace("inf", "+Inf")),
                count.to_string(),
            )
        };
        times.extend(BUCKETS.iter().zip(by_time).map(bucket));
        times.push((format!("_sum{{part=\"{part}\"}}"), seconds.to_string()));
        times.push((format!("_count{{part=\"{part}\"}}"), by_time[BUCKETS.len() - 1].to_string()));
    }
    family("requests_total", "counter", "Requests that were answered.", counts);
    family("request_seconds", "histogram", "Time until the head of the reply.", times);
    all.0
}
