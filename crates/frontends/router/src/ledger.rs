//! The cluster's ledger is a ConfigMap that names each node whose volume may hold sandboxes. A node has its name taken out once
//! it is empty. So if a node was scaled away while its name was still in the ledger, something is stranded on its volume.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gabion_base::Result;
use gabion_http::observe;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Resource;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use serde_json::json;

use crate::kubernetes::{self, parse_pod_name};
use crate::router::Router;

pub const NAME: &str = "gabion-nodes";
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How often a stranded node is reported again. Kubernetes forgets an event after an hour.
const REMINDER_INTERVAL: Duration = Duration::from_secs(600);

impl Router {
    /// Adds these names to the ledger, and takes out those whose value is `None`.
    pub async fn write_ledger(&self, names: BTreeMap<String, Option<&str>>) -> Result<()> {
        let maps = self.cluster.api::<ConfigMap>();
        let patch = Patch::Merge(json!({ "data": names }));
        let action = format!("write the ConfigMap {NAME}");
        kubernetes::call(&action, maps.patch(NAME, &PatchParams::default(), &patch)).await?;
        Ok(())
    }

    /// Returns the nodes that were scaled away while their volumes may still hold something.
    pub fn stranded(&self) -> Vec<String> {
        self.ledger_names().into_iter().filter(|name| self.is_scaled_away(name)).collect()
    }

    /// Adds the nodes that take sandboxes to the ledger, if it lacks any of them.
    async fn add_new_nodes_to_ledger(&self) -> Result<()> {
        let names = self.ledger_names();
        let staying = self.fleet.staying().into_iter();
        let new: BTreeMap<_, _> = staying
            .filter(|name| names.binary_search(name).is_err())
            .map(|name| (name, Some("in use")))
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        self.write_ledger(new).await
    }

    /// Tells the operator, in the log and in a Kubernetes event.
    async fn report_stranded(&self, name: &str) {
        let message = format!(
            "{name} was scaled away before it had handed over its sandboxes and volumes. They are on its volume: scale \
             up again to reach them, or give them up by deleting its PersistentVolumeClaim and removing {name} from the \
             ConfigMap {NAME}"
        );
        observe::warn("stranded", json!({ "node": name, "message": message }));
        let set =
            parse_pod_name(name).and_then(|(set, _)| Some(self.sets.objects().get(set)?.object_ref(&())));
        let Some(object) = set.or_else(|| Some(self.ledger.objects().get(NAME)?.object_ref(&()))) else {
            return;
        };
        let event = Event {
            type_: EventType::Warning,
            reason: "SandboxesStranded".to_owned(),
            note: Some(message),
            action: format!("ScaleDown {name}"),
            secondary: None,
        };
        // The recorder is new each time. One that remembered the last event would patch it, which the Role does not allow.
        let recorder = Recorder::new(self.cluster.client.clone(), "gabion-router".into());
        if let Err(error) = kubernetes::call("record an event", recorder.publish(&event, &object)).await {
            observe::warn("event", json!({ "message": error.message }));
        }
    }
}

/// Keeps the ledger up to date, and reports stranded nodes, for as long as the router runs.
pub async fn maintain(router: Arc<Router>) {
    let mut reported: HashMap<String, Instant> = HashMap::new();
    let mut is_failing = false;
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if !router.is_current() {
            continue;
        }
        let written = router.add_new_nodes_to_ledger().await;
        if let Err(error) = &written
            && !is_failing
        {
            observe::warn("ledger", json!({ "message": error.message }));
        }
        is_failing = written.is_err();
        let stranded = router.stranded();
        reported.retain(|name, when| stranded.contains(name) && when.elapsed() < REMINDER_INTERVAL);
        for name in stranded {
            if let Entry::Vacant(unreported) = reported.entry(name) {
                router.report_stranded(unreported.key()).await;
                unreported.insert(Instant::now());
            }
        }
    }
}
