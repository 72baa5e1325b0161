//! The Kubernetes API, and copies of its objects that outlast its outages.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::StreamExt;
use gabion_base::{Context, Error, Result, lock};
use gabion_http::observe;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::watch;

/// The labels of nodes' pods and StatefulSets.
pub const NODE_LABELS: &str = "app.kubernetes.io/name=gabion,app.kubernetes.io/component=node";
/// An operator sets this to `true` on a node's pod to have its sandboxes moved to other nodes.
const DRAIN_ANNOTATION: &str = "gabion/drain";
const TIMEOUT: Duration = Duration::from_secs(5);
const WATCH_RETRY_DELAY: Duration = Duration::from_secs(2);
/// A connection that has died unnoticed is replaced after this many seconds.
const WATCH_TIMEOUT_SECONDS: u32 = 60;

pub struct Cluster {
    pub client: Client,
    pub namespace: String,
}

/// A kind of Kubernetes object that is in a namespace.
pub trait Object:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()>
    + Clone
    + DeserializeOwned
    + Debug
    + Send
    + Sync
    + 'static
{
}

impl<K> Object for K where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + Sync
        + 'static
{
}

impl Cluster {
    pub async fn connect(namespace: &str) -> Result<Self> {
        let add_fix = |error: Error| error.fix("run it in a pod, or set KUBECONFIG as for kubectl");
        let config = kube::Config::infer().await.cannot("find a Kubernetes cluster").map_err(add_fix)?;
        let _ = Arc::unwrap_or_clone(gabion_net::provider()).install_default();
        let client = Client::try_from(config).cannot("use the cluster's settings").map_err(add_fix)?;
        Ok(Self { client, namespace: namespace.to_owned() })
    }

    pub fn api<K: Object>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

/// An error that the Kubernetes API itself has answered with.
pub struct Refusal {
    /// The HTTP status.
    pub status: u16,
    pub error: Error,
}

/// Makes a call with a timeout, for a caller that handles some refusals. The outer error is that the API did not answer.
pub async fn try_call<T>(
    action: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<std::result::Result<T, Refusal>> {
    let cause = match tokio::time::timeout(TIMEOUT, call).await {
        Ok(Ok(answer)) => return Ok(Ok(answer)),
        Ok(Err(kube::Error::Api(status))) => {
            return Ok(Err(Refusal { status: status.code, error: Error::cannot(action, &status.message) }));
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it is silent".to_owned(),
    };
    Err(Error::cannot(action, &format!("the Kubernetes API does not answer: {cause}")))
}

/// Makes a call with a timeout. An error says that `action` could not be done.
pub async fn call<T>(action: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    try_call(action, call).await?.map_err(|refusal| refusal.error)
}

/// A copy of some objects, by their names, which a watch keeps up to date. During an outage it keeps what it last had.
pub struct Mirror<K> {
    objects: Mutex<BTreeMap<String, K>>,
    is_current: AtomicBool,
}

impl<K: Object> Mirror<K> {
    /// Starts to watch the objects that `config` selects, and tells `changed` of each change.
    pub fn start(cluster: &Cluster, config: watcher::Config, changed: watch::Sender<()>) -> Arc<Self> {
        let mirror = Arc::new(Self { objects: Mutex::default(), is_current: false.into() });
        tokio::spawn(mirror.clone().follow(cluster.api(), config.timeout(WATCH_TIMEOUT_SECONDS), changed));
        mirror
    }

    pub fn objects(&self) -> MutexGuard<'_, BTreeMap<String, K>> {
        lock(&self.objects)
    }

    pub fn is_current(&self) -> bool {
        self.is_current.load(Ordering::Relaxed)
    }

    async fn follow(self: Arc<Self>, api: Api<K>, config: watcher::Config, changed: watch::Sender<()>) {
        let into_entry = |mut object: K| {
            object.managed_fields_mut().clear();
            (object.name_any(), object)
        };
        let mut has_warned = false;
        loop {
            // After any error the objects are listed anew, since only that says when the copy is current again.
            let mut events = Box::pin(watcher::watcher(api.clone(), config.clone()));
            let mut listed = BTreeMap::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(object)) => listed.extend([into_entry(object)]),
                    Ok(Event::InitDone) => {
                        *self.objects() = std::mem::take(&mut listed);
                        has_warned = false;
                        self.is_current.store(true, Ordering::Relaxed);
                    }
                    Ok(Event::Apply(object)) => self.objects().extend([into_entry(object)]),
                    Ok(Event::Delete(object)) => {
                        self.objects().remove(&object.name_any());
                    }
                    Err(error) => {
                        if !has_warned {
                            has_warned = true;
                            observe::warn(
                                "watch",
                                json!({ "kind": K::kind(&()), "message": error.to_string() }),
                            );
                        }
                        break;
                    }
                }
                changed.send_replace(());
            }
            self.is_current.store(false, Ordering::Relaxed);
            tokio::time::sleep(WATCH_RETRY_DELAY).await;
        }
    }
}

/// Splits a pod's name into the name of its StatefulSet and its ordinal.
pub fn parse_pod_name(pod: &str) -> Option<(&str, i32)> {
    pod.rsplit_once('-').and_then(|(set, ordinal)| Some((set, ordinal.parse().ok()?)))
}

/// Whether the StatefulSet would make the pod with this ordinal again.
pub fn wants_ordinal(set: &StatefulSet, ordinal: i32) -> bool {
    set.spec.as_ref().is_some_and(|spec| {
        let first = spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0);
        (first..first.saturating_add(spec.replicas.unwrap_or(1))).contains(&ordinal)
    })
}

/// Whether a node's sandboxes are to go to other nodes. When a whole StatefulSet is deleted, they stay on their volumes.
pub fn is_leaving(name: &str, pod: Option<&Pod>, set: Option<&StatefulSet>) -> bool {
    if pod.is_some_and(|pod| pod.annotations().get(DRAIN_ANNOTATION).is_some_and(|value| value == "true")) {
        return true;
    }
    match (set, parse_pod_name(name)) {
        (Some(set), Some((_, ordinal))) => !wants_ordinal(set, ordinal),
        _ => false,
    }
}
