//! The server's log, and its metrics.

use std::collections::BTreeMap;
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
pub fn metrics(server: &Server) -> String {
    let (gauges, mut out) = (&server.gauges, String::new());
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, String)>| {
        let _ = writeln!(out, "# HELP gabion_{name} {help}\n# TYPE gabion_{name} {kind}");
        out.extend(samples.into_iter().map(|(labels, value)| format!("gabion_{name}{labels} {value}\n")));
    };
    let one = |value: u64| vec![(String::new(), value.to_string())];
    let read = |gauge: &AtomicU64| one(gauge.load(Ordering::Relaxed));
    let [running, paused] = server.index.count_states(&server.store);
    let states = [("running", running), ("paused", paused)]
        .map(|(state, count)| (format!("{{state=\"{state}\"}}"), count.to_string()));
    family("sandboxes", "gauge", "Sandboxes of all keys.", states.to_vec());
    family(
        "sandboxes_max",
        "gauge",
        "The most that the server holds.",
        one(server.options.most_sandboxes as u64),
    );
    family("sandboxes_created_total", "counter", "Sandboxes created or forked.", read(&gauges.created));
    family("builds", "gauge", "Builds under way.", one(server.builds.under_way() as u64));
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
    out
}
