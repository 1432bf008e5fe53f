//! Plays DWS's admission webhook, over TLS, so that a denial reaches Warren as the API server words it.

use std::collections::HashSet;
use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use warren::internals::lifecycle::State;

use super::client::{Client, DWS, GROUP, dws_path, items, text};
use super::http::{Listener, Request};
use super::server::{STAND_IN, Server};
use super::stand_in::{Directive, FINALIZER};
use super::wait_for;

pub struct Webhook {
    /// The namespaces for which it hangs up.
    down: Arc<Mutex<HashSet<String>>>,
    _listener: Listener,
}

impl Webhook {
    pub fn start(admin: &Client, server: &Server) -> Self {
        let chain = CertificateDer::pem_file_iter(server.certificate()).unwrap().flatten().collect();
        let key = PrivateKeyDer::from_pem_file(server.key()).unwrap();
        #[allow(deprecated, reason = "ring has no post-quantum ciphers, which loopback can do without")]
        let tls = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let tls = Arc::new(
            tls.with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(chain, key)
                .unwrap(),
        );
        let down = Arc::<Mutex<HashSet<String>>>::default();
        let switch = down.clone();
        let listener = Listener::start(move |stream| serve(tls.clone(), stream, &switch));
        let authority = BASE64_STANDARD.encode(std::fs::read(server.certificate()).unwrap());
        let hook = json!({
            "name": "vworkflow.kb.io", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": { "url": format!("https://{}/", listener.address), "caBundle": authority },
            "rules": [{
                "apiGroups": [GROUP], "apiVersions": ["*"], "resources": ["workflows"],
                "operations": ["CREATE", "UPDATE"],
            }],
            "matchConditions": [{ "name": "others", "expression": format!("request.userInfo.username != '{STAND_IN}'") }],
        });
        let hooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
        admin.post(hooks, &json!({ "metadata": { "name": "dws" }, "webhooks": [hook] })).unwrap();
        let probe = json!({ "apiVersion": DWS, "kind": "Workflow", "metadata": { "name": "probe" } });
        let is_denied = || {
            admin.post(&dws_path("default", "workflows?dryRun=All"), &probe).is_err_and(|it| it.code == 403)
        };
        wait_for("the webhook to take effect", || is_denied().then_some(()));
        Self { down, _listener: listener }
    }

    pub fn set_up(&self, namespace: &str, up: bool) {
        let mut down = self.down.lock().unwrap();
        down.retain(|other| other != namespace);
        down.extend((!up).then(|| namespace.to_owned()));
    }
}

fn serve(tls: Arc<ServerConfig>, stream: TcpStream, down: &Mutex<HashSet<String>>) {
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream));
    while let Some(request) = Request::read(&mut stream) {
        let review: Value = serde_json::from_slice(&request.body).unwrap();
        if down.lock().unwrap().contains(text(&review["request"]["namespace"])) {
            return;
        }
        let body =
            json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": admit(&review["request"]) })
                .to_string();
        let answer = format!(
            "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        if stream.get_mut().write_all(answer.as_bytes()).is_err() {
            return;
        }
    }
}

fn admit(request: &Value) -> Value {
    let (uid, new, old) = (&request["uid"], &request["object"], &request["oldObject"]);
    let outcome = if old.is_null() { admit_creation(new) } else { admit_change(old, new) };
    match outcome {
        Err(message) => {
            json!({ "uid": uid, "allowed": false, "status": { "code": 403, "message": message } })
        }
        Ok(()) if old.is_null() => {
            let env =
                json!({ "DW_WORKFLOW_NAME": request["name"], "DW_WORKFLOW_NAMESPACE": request["namespace"] });
            let patch = json!([
                { "op": "add", "path": "/metadata/finalizers", "value": [FINALIZER] },
                { "op": "add", "path": "/status", "value": { "ready": false, "env": env } },
            ]);
            let patch = BASE64_STANDARD.encode(patch.to_string());
            json!({ "uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch })
        }
        Ok(()) => json!({ "uid": uid, "allowed": true }),
    }
}

fn require(condition: bool, otherwise: &str) -> Result<(), String> {
    condition.then_some(()).ok_or_else(|| otherwise.to_owned())
}

fn admit_creation(workflow: &Value) -> Result<(), String> {
    let spec = &workflow["spec"];
    require(spec["desiredState"] == "Proposal", "desired state must start in Proposal")?;
    require(spec["hurry"] != true, "the hurry flag may not be set on creation")?;
    require(workflow["status"]["state"].is_null(), "the status state may not be set on creation")?;
    let mut names = HashSet::new();
    for line in items(&spec["dwDirectives"]) {
        let directive = Directive::parse(text(line))?;
        let name = directive.get("name").to_owned();
        let is_unique = directive.command != "jobdw" || names.insert(name.clone());
        require(is_unique, &format!("value '{name}' must be unique within 'jobdw_name'"))?;
    }
    Ok(())
}

fn admit_change(old: &Value, new: &Value) -> Result<(), String> {
    let state = |value: &Value| serde_json::from_value::<State>(value.clone()).ok();
    let (reached, desired) = (state(&old["status"]["state"]), state(&new["spec"]["desiredState"]));
    let is_teardown = desired == Some(State::Teardown);
    require(new["spec"]["hurry"] != true || is_teardown, "the hurry flag may be set only in Teardown")?;
    for field in ["wlmID", "jobID", "userID", "groupID", "dwDirectives"] {
        require(old["spec"][field] == new["spec"][field], &format!("{field}: field is immutable"))?;
    }
    // As in DWS, the comparison is with the state reached, and not with the one last asked for.
    if is_teardown || desired == reached.or(Some(State::Proposal)) {
        return Ok(());
    }
    require(desired > reached, "DesiredState cannot progress backwards")?;
    require(desired == reached.and_then(State::next), "states cannot be skipped")?;
    require(old["status"]["ready"] == true, "current desired state not yet achieved")
}
