//! DataIn and DataOut. No data moves, but each copy has its NnfDataMovement.

use serde_json::{Value, json};
use warren::internals::lifecycle::State;

use super::super::client::{NNF, text};
use super::super::install::DATA_MOVEMENTS;
use super::Fault;
use super::job::{Outcome, Step, Stop};

impl Step<'_> {
    pub fn copy(&mut self, command: &str, state: State) -> Outcome {
        let client = &self.world.client;
        let collection = format!("/apis/{NNF}/namespaces/{DATA_MOVEMENTS}/nnfdatamovements");
        let mut outcome = Ok(());
        for (index, _) in self.job.directives(&[command]) {
            let name = format!("{}-{}-{index}", self.job.namespace, self.job.name);
            let path = format!("{collection}/{name}");
            let patch = json!({ "status": self.copy_status() });
            let movement = match client.find(&path)? {
                Some(movement) if movement["status"]["state"] == "Finished" => movement,
                Some(_) => client.patch(&path, &patch)?,
                None => {
                    let mut movement = self.job.child("NnfDataMovement", &name);
                    (movement["apiVersion"], movement["status"]) = (NNF.into(), self.copy_status());
                    movement["metadata"]["labels"]["nnf.cray.hpe.com/teardown_state"] = json!(state);
                    self.job.children.insert(path);
                    client.post(&collection, &movement)?
                }
            };
            let message = text(&movement["status"]["message"]);
            outcome = outcome.and(match text(&movement["status"]["status"]) {
                "Success" => Ok(()),
                "Failed" => Err(Stop::error(
                    index,
                    &format!(
                        "Internal error: data movement operation failed during '{state}', message: {message}"
                    ),
                )),
                _ => Err(Stop::waiting(index, "pending data movement")),
            });
        }
        outcome
    }

    /// Each copy is of 100 files of 1 MiB.
    fn copy_status(&self) -> Value {
        let at = |percent: u8| json!({ "progress": percent, "files": percent, "data": format!("{percent}.000 MiB") });
        let struck = self.faults.iter().rev().find_map(|fault| match fault {
            Fault::CopyAt(percent) => Some(json!({ "state": "Running", "commandStatus": at(*percent) })),
            Fault::CopyFails(message) => Some(json!({ "state": "Finished", "status": "Failed", "message": message, "commandStatus": at(0) })),
            _ => None,
        });
        struck
            .unwrap_or_else(|| json!({ "state": "Finished", "status": "Success", "commandStatus": at(100) }))
    }
}
