//! The log and the metrics of a server or a router.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gabion_base::{Time, lock, text};
use serde_json::{Map, Value, json};

/// The upper bounds of the histogram of requests' times, in seconds.
const BUCKETS: [f64; 8] = [0.005, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, f64::INFINITY];

/// Writes an event to standard error: as a line of JSON, or as text if that is a terminal. Null fields are left out.
fn log(level: &str, event: &str, fields: Value) {
    let Value::Object(mut fields) = fields else { return };
    fields.retain(|_, value| !value.is_null());
    let mut line = Vec::new();
    if rustix::termios::isatty(rustix::stdio::stderr()) {
        // A server that was started with `&` shares its terminal with the user's work.
        if event == "request" && level == "info" {
            return;
        }
        line.extend(text::escape(format_for_terminal(event, fields)).bytes());
        line.push(b'\n');
    } else {
        fields.insert("time".to_owned(), json!(Time::now()));
        fields.insert("level".to_owned(), json!(level));
        fields.insert("event".to_owned(), json!(event));
        let _ = text::write_json(&mut line, &fields);
    }
    let _ = std::io::stderr().write_all(&line);
}

fn format_for_terminal(event: &str, mut fields: Map<String, Value>) -> String {
    let message = fields.remove("message");
    let mut text = format!("gabion: {event}");
    for (name, value) in &fields {
        // A string is shown without its quotes.
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        text += &format!(" {name}={value}");
    }
    if let Some(message) = message {
        text += &format!("; {}", message.as_str().unwrap_or_default());
    }
    text
}

pub fn info(event: &str, fields: Value) {
    log("info", event, fields);
}

pub fn warn(event: &str, fields: Value) {
    log("warn", event, fields);
}

/// Logs that a damaged record is being skipped, once for each record.
pub fn damaged(error: &gabion_base::Error) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&LOGGED).insert(error.message.clone()) {
        warn("damaged-record", json!({ "message": error.message }));
    }
}

/// The statistics of the requests to one part of the API.
#[derive(Default)]
struct RequestStats {
    by_status: BTreeMap<u16, u64>,
    /// For each of [`BUCKETS`], how many requests took no longer.
    by_time: [u64; BUCKETS.len()],
    seconds: f64,
}

/// The counters behind the metrics that the server and the router have in common.
#[derive(Default)]
pub struct Gauges {
    /// The statistics of requests, by the part of the API.
    requests: Mutex<BTreeMap<&'static str, RequestStats>>,
    pub connections: AtomicU64,
    pub refused_connections: AtomicU64,
    /// How many sandboxes have been created or forked.
    pub created: AtomicU64,
}

impl Gauges {
    /// Counts a request that has been answered.
    pub fn count(&self, part: &'static str, status: u16, took: Duration) {
        let mut all = lock(&self.requests);
        let requests = all.entry(part).or_default();
        let seconds = took.as_secs_f64();
        *requests.by_status.entry(status).or_default() += 1;
        for (count, bound) in requests.by_time.iter_mut().zip(BUCKETS) {
            if seconds <= bound {
                *count += 1;
            }
        }
        requests.seconds += seconds;
    }
}

/// A page of metrics in Prometheus's text format.
#[derive(Default)]
pub struct Metrics(pub String);

impl Metrics {
    /// Adds a family of metrics. Each sample is what follows the name, such as labels in braces, and then the
    /// value.
    pub fn family(&mut self, name: &str, kind: &str, help: &str, samples: Vec<(String, String)>) {
        let _ = writeln!(self.0, "# HELP gabion_{name} {help}\n# TYPE gabion_{name} {kind}");
        self.0.extend(samples.into_iter().map(|(labels, value)| format!("gabion_{name}{labels} {value}\n")));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: usize) {
        self.family(name, "gauge", help, vec![(String::new(), value.to_string())]);
    }

    /// Adds a gauge that has a sample for each state.
    pub fn by_state(&mut self, name: &str, help: &str, counts: &[(&str, usize)]) {
        let sample = |(state, count): &(&str, usize)| (format!("{{state=\"{state}\"}}"), count.to_string());
        self.family(name, "gauge", help, counts.iter().map(sample).collect());
    }
}

/// Adds the metrics of `gauges` to `all`, and returns the finished page.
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
    let mut counts = Vec::new();
    let mut times = Vec::new();
    for (part, RequestStats { by_status, by_time, seconds }) in lock(&gauges.requests).iter() {
        for (status, count) in by_status {
            counts.push((format!("{{part=\"{part}\",status=\"{status}\"}}"), count.to_string()));
        }
        for (bound, count) in BUCKETS.iter().zip(by_time) {
            let bound = bound.to_string().replace("inf", "+Inf");
            times.push((format!("_bucket{{part=\"{part}\",le=\"{bound}\"}}"), count.to_string()));
        }
        times.push((format!("_sum{{part=\"{part}\"}}"), seconds.to_string()));
        times.push((format!("_count{{part=\"{part}\"}}"), by_time[BUCKETS.len() - 1].to_string()));
    }
    family("requests_total", "counter", "Requests that were answered.", counts);
    family("request_seconds", "histogram", "Time until the head of the reply.", times);
    all.0
}
