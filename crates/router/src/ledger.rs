//! The ConfigMap that names each node whose volume may hold sandboxes. A node has its name taken out once it is empty,
//! so one that was scaled away with its name still in has stranded something.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gabion_api::observe;
use gabion_base::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Resource;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use serde_json::json;

use crate::kubernetes::{self, set_of, wants};
use crate::router::Router;

pub const NAME: &str = "gabion-nodes";
const ROUND: Duration = Duration::from_millis(500);
/// Kubernetes forgets an event after an hour.
const REMINDER: Duration = Duration::from_secs(600);

impl Router {
    pub fn ledger_names(&self) -> Vec<String> {
        self.ledger
            .objects()
            .values()
            .flat_map(|map| map.data.iter().flat_map(BTreeMap::keys))
            .cloned()
            .collect()
    }

    /// `None` takes a name out.
    pub async fn write_ledger(&self, names: BTreeMap<String, Option<&str>>) -> Result<()> {
        let (maps, patch) = (self.cluster.api::<ConfigMap>(), Patch::Merge(json!({ "data": names })));
        kubernetes::call(
            &format!("write the ConfigMap {NAME}"),
            maps.patch(NAME, &PatchParams::default(), &patch),
        )
        .await
        .map(drop)
    }

    pub fn is_scaled_away(&self, name: &str) -> bool {
        let has_pod = self.pods.objects().contains_key(name);
        let is_wanted = |(set, ordinal)| self.sets.objects().get(set).is_some_and(|set| wants(set, ordinal));
        !has_pod && !set_of(name).is_some_and(is_wanted)
    }

    pub fn stranded(&self) -> Vec<String> {
        self.ledger_names().into_iter().filter(|name| self.is_scaled_away(name)).collect()
    }

    async fn report_stranded(&self, name: &str) {
        let message = format!(
            "{name} was scaled away before it had handed over its sandboxes and volumes. They are on its volume: scale \
             up again to reach them, or give them up by deleting its PersistentVolumeClaim and removing {name} from the \
             ConfigMap {NAME}"
        );
        observe::warn("stranded", json!({ "node": name, "message": message }));
        let set = set_of(name).and_then(|(set, _)| Some(self.sets.objects().get(set)?.object_ref(&())));
        let Some(about) = set.or_else(|| Some(self.ledger.objects().get(NAME)?.object_ref(&()))) else {
            return;
        };
        let (reason, action) = ("SandboxesStranded".to_owned(), format!("ScaleDown {name}"));
        let event = Event { type_: EventType::Warning, reason, note: Some(message), action, secondary: None };
        // One that remembered the last event would patch it, which the Role does not allow.
        let recorder = Recorder::new(self.cluster.client.clone(), "gabion-router".into());
        if let Err(error) = kubernetes::call("record an event", recorder.publish(&event, &about)).await {
            observe::warn("event", json!({ "message": error.message }));
        }
    }
}

pub async fn keep(router: Arc<Router>) {
    let (mut reported, mut has_complained) = (HashMap::<String, Instant>::new(), false);
    loop {
        tokio::time::sleep(ROUND).await;
        if !router.is_current() {
            continue;
        }
        let (names, staying) = (router.ledger_names(), router.fleet.staying().into_iter());
        let new: BTreeMap<_, _> = staying
            .filter(|name| names.binary_search(name).is_err())
            .map(|name| (name, Some("in use")))
            .collect();
        let written = if new.is_empty() { Ok(()) } else { router.write_ledger(new).await };
        if let (Err(error), false) = (&written, std::mem::replace(&mut has_complained, written.is_err())) {
            observe::warn("ledger", json!({ "message": error.message }));
        }
        let stranded = router.stranded();
        reported.retain(|name, when| stranded.contains(name) && when.elapsed() < REMINDER);
        for name in stranded {
            if let Entry::Vacant(unreported) = reported.entry(name) {
                router.report_stranded(unreported.key()).await;
                unreported.insert(Instant::now());
            }
        }
    }
}
