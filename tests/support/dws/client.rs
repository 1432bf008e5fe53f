//! A blocking Kubernetes client that deals in plain JSON.

use std::path::Path;
use std::sync::Arc;

use http_body_util::BodyExt;
use kube::client::Body;
use kube::config::Kubeconfig;
use serde_json::Value;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

pub const GROUP: &str = "dataworkflowservices.github.io";
pub const DWS: &str = "dataworkflowservices.github.io/v1alpha7";
pub const NNF: &str = "nnf.cray.hpe.com/v1alpha11";

pub fn dws_path(namespace: &str, rest: &str) -> String {
    format!("/apis/{DWS}/namespaces/{namespace}/{rest}")
}

/// The elements of an array, and none of anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Debug)]
pub struct Error {
    /// Zero if the server did not answer.
    pub code: u16,
    pub message: String,
}

fn unanswered(error: impl ToString) -> Error {
    Error { code: 0, message: error.to_string() }
}

pub type Answer<T = Value> = Result<T, Error>;

#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    runtime: Handle,
    /// The thread that drives the connections ends when the last clone drops this.
    _stop: Arc<oneshot::Sender<()>>,
}

impl Client {
    pub fn new(kubeconfig: &Path) -> Self {
        let driver = Builder::new_current_thread().enable_all().build().unwrap();
        let runtime = driver.handle().clone();
        let kube = driver.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig).unwrap();
            let mut config = kube::Config::from_custom_kubeconfig(file, &Default::default()).await.unwrap();
            (config.proxy_url, config.default_retry) = (None, false);
            kube::Client::try_from(config).unwrap()
        });
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || driver.block_on(stopped));
        Self { kube, runtime, _stop: Arc::new(stop) }
    }

    /// The status code, and the body a line at a time, as it arrives. Each line keeps its ending.
    pub fn send(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Answer<(u16, impl Iterator<Item = Vec<u8>> + use<>)> {
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let request = request.body(Body::from(body)).map_err(unanswered)?;
        let response = self.runtime.block_on(self.kube.send(request)).map_err(unanswered)?;
        let code = response.status().as_u16();
        let (client, mut body, mut pending) = (self.clone(), response.into_body(), Vec::new());
        let lines = std::iter::from_fn(move || {
            loop {
                if let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                    let rest = pending.split_off(end + 1);
                    return Some(std::mem::replace(&mut pending, rest));
                }
                match client.runtime.block_on(body.frame()) {
                    Some(Ok(frame)) => pending.extend_from_slice(&frame.into_data().unwrap_or_default()),
                    _ => return Some(std::mem::take(&mut pending)).filter(|last| !last.is_empty()),
                }
            }
        });
        Ok((code, lines))
    }

    fn call(&self, method: &str, path: &str, content_type: &str, body: Option<&Value>) -> Answer {
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let (code, lines) = self.send(method, path, content_type, body)?;
        let answer = serde_json::from_slice::<Value>(&lines.collect::<Vec<_>>().concat());
        if code < 300 {
            return answer.map_err(unanswered);
        }
        Err(Error { code, message: format!("{method} {path}: {}", answer.unwrap_or_default()["message"]) })
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, "application/json", None)
    }

    pub fn find(&self, path: &str) -> Answer<Option<Value>> {
        unless(404, self.get(path))
    }

    pub fn post(&self, collection: &str, object: &Value) -> Answer {
        self.call("POST", collection, "application/json", Some(object))
    }

    /// Creates the object, or gives `None` if one of its name exists.
    pub fn ensure(&self, collection: &str, object: &Value) -> Answer<Option<Value>> {
        unless(409, self.post(collection, object))
    }

    /// A merge patch.
    pub fn patch(&self, path: &str, patch: &Value) -> Answer {
        self.call("PATCH", path, "application/merge-patch+json", Some(patch))
    }

    pub fn delete(&self, path: &str) -> Answer<()> {
        unless(404, self.call("DELETE", path, "application/json", None)).map(drop)
    }

    /// One watch, from the objects as they are to its end: each object, and whether it still exists.
    pub fn watch(&self, collection: &str) -> impl Iterator<Item = (Value, bool)> + use<> {
        let path = format!("{collection}?watch=true&resourceVersion=0");
        let stream = self.send("GET", &path, "application/json", Vec::new());
        let lines = stream.into_iter().flat_map(|(_, lines)| lines);
        lines.map_while(|line| {
            let mut event: Value = serde_json::from_slice(&line).ok()?;
            let exists = match text(&event["type"]) {
                "ADDED" | "MODIFIED" => true,
                "DELETED" => false,
                _ => return None,
            };
            Some((event["object"].take(), exists))
        })
    }
}

fn unless(code: u16, answer: Answer) -> Answer<Option<Value>> {
    match answer {
        Err(error) if error.code == code => Ok(None),
        answer => answer.map(Some),
    }
}
