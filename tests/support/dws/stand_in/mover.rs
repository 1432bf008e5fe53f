//! Plays nnf-dm running `tests/support/dws/mover`. No data moves.
//!
//! As in nnf-dm's `datamovement_controller.go`, a movement is run whatever its workflow says, and is left
//! alone once its status is `Finished`. Its finalizer is left out.

use serde_json::{Value, json};

use super::super::client::{NNF, text};
use super::super::install::DATA_MOVEMENTS;
use super::World;

/// How one copy behaves. Each is of 100 files of 1 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mover {
    Works,
    /// With the words `no space left`.
    Fails,
    /// It keeps reporting 40%.
    Stalls,
    /// It runs and prints nothing.
    Silent,
}

impl World {
    pub fn note_movement(&self, movement: Value, exists: bool) {
        let [namespace, name] = ["namespace", "name"].map(|key| text(&movement["metadata"][key]));
        let key = format!("{namespace}.{name}");
        let is_served = namespace.starts_with("rabbit") || namespace == DATA_MOVEMENTS;
        let mut running = self.running.lock().unwrap();
        if exists && is_served && movement["status"]["state"] != "Finished" {
            running.insert(key.clone(), movement);
            drop(running);
            self.run_movement(&key);
        } else {
            running.remove(&key);
        }
    }

    pub fn run_movement(&self, key: &str) {
        let running = self.running.lock().unwrap();
        let Some(movement) = running.get(key) else { return };
        let status = match self.movers.lock().unwrap().get(key).unwrap_or(&Mover::Works) {
            Mover::Works => {
                let summary = json!({
                    "progress": 100, "files": 100, "data": "100.000 MiB (104857600 bytes)",
                    "lastMessage": "Data: 100.000 MiB (104857600 bytes)\n",
                });
                json!({ "state": "Finished", "status": "Success", "commandStatus": summary })
            }
            Mover::Fails => {
                json!({ "state": "Finished", "status": "Failed", "message": "exit status 1: no space left\n" })
            }
            Mover::Stalls => {
                let line = "[2026-01-01T00:00:00] Copied 40.000 MiB (40%) in 1.000 secs (40.000 MiB/s) 2 secs left ...\n";
                json!({ "state": "Running", "commandStatus": { "progress": 40, "lastMessage": line } })
            }
            Mover::Silent => json!({ "state": "Running" }),
        };
        let [namespace, name] = ["namespace", "name"].map(|key| text(&movement["metadata"][key]));
        let path = format!("/apis/{NNF}/namespaces/{namespace}/nnfdatamovements/{name}/status");
        // A conflict means that a newer event is on its way, and a patch that changes nothing makes none.
        let guard = json!({ "resourceVersion": movement["metadata"]["resourceVersion"] });
        let _ = self.client.patch(&path, &json!({ "metadata": guard, "status": status }));
    }
}
