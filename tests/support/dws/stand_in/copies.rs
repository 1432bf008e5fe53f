//! DataIn and DataOut, as NNF's workflow controller does them: it makes NnfDataMovements and waits.

use serde_json::{Value, json};
use warren::internals::lifecycle::State;

use super::super::client::{GROUP, NNF, items, text};
use super::super::install::DATA_MOVEMENTS;
use super::job::{Outcome, Step, Stop};
use super::{Directive, movement_prefix};

impl Step<'_> {
    pub fn copy(&mut self, command: &str, state: State) -> Outcome {
        let mut copies = self.job.directives(&[command]);
        copies.retain(|(index, _)| !self.job.finished_copies.contains(index));
        let mut started = Vec::new();
        for (index, directive) in &copies {
            started.push((*index, self.start(*index, directive, state)?));
        }
        for (index, statuses) in started {
            if statuses.is_empty() || statuses.iter().any(|status| status["state"] != "Finished") {
                return Err(Stop::waiting(index, "pending data movement"));
            }
            if let Some(failed) = statuses.iter().find(|status| status["status"] != "Success") {
                let message = text(&failed["message"]);
                return Err(Stop::error(
                    index,
                    &format!("Internal error: a copy failed in {state}: {message}"),
                ));
            }
            self.job.finished_copies.insert(index);
        }
        Ok(())
    }

    /// Makes the movements that are missing, and gives the status of the others.
    ///
    /// NNF lists them from a cache, which lacks those just made (`finishDataInOutState` in nnf-sos's
    /// `nnf_workflow_controller.go`). There that is a race, and here it always happens.
    fn start(&mut self, index: usize, directive: &Directive, state: State) -> Result<Vec<Value>, Stop> {
        let target = directive.get(if state == State::DataIn { "destination" } else { "source" });
        let layout = self.volume_of(target).and_then(|volume| self.job.layouts.get(&volume));
        let (kind, slices) =
            layout.cloned().ok_or_else(|| Stop::error(index, "User error: no such volume"))?;
        // The rabbits mount all of a volume before any of it is copied.
        if slices.keys().any(|rabbit| self.job.unmade.contains(rabbit)) {
            return Err(Stop::waiting(index, "status pending"));
        }
        let name = format!("{}{}-{index}", movement_prefix(&self.job.namespace), self.job.name);
        let each = slices.iter().flat_map(|(rabbit, count)| (0..*count).map(move |slice| (rabbit, slice)));
        let movements: Vec<_> = match kind.as_str() {
            "lustre" => vec![(DATA_MOVEMENTS, name, String::new())],
            _ => each
                .map(|(rabbit, at)| (&**rabbit, format!("{name}-{at}"), format!("/{rabbit}-{at}")))
                .collect(),
        };
        let mut statuses = Vec::new();
        for (namespace, name, slice) in movements {
            let collection = format!("/apis/{NNF}/namespaces/{namespace}/nnfdatamovements");
            if let Some(mut movement) = self.world.client.find(&format!("{collection}/{name}"))? {
                statuses.push(movement["status"].take());
                continue;
            }
            let mut movement = self.job.child("NnfDataMovement", &name);
            movement["apiVersion"] = NNF.into();
            movement["metadata"]["labels"]["nnf.cray.hpe.com/teardown_state"] = json!(state);
            movement["metadata"]["labels"]["nnf.cray.hpe.com/directive_index"] = index.to_string().into();
            for end in ["source", "destination"] {
                movement["spec"][end]["path"] = self.path_on_rabbit(directive.get(end), &slice).into();
            }
            self.job.children.insert(format!("{collection}/{name}"));
            self.world.client.post(&collection, &movement)?;
        }
        Ok(statuses)
    }

    /// The position of the directive that declares the volume at one end of a copy.
    fn volume_of(&self, end: &str) -> Option<usize> {
        let variable = end.split('/').next()?;
        self.job.directives.iter().position(|directive| {
            let prefix = if directive.command == "jobdw" { "$DW_JOB_" } else { "$DW_PERSISTENT_" };
            variable.strip_prefix(prefix) == Some(&directive.get("name").replace('-', "_"))
        })
    }

    /// The slice's directory is added to either end that is a volume, even a Lustre one.
    fn path_on_rabbit(&self, end: &str, slice: &str) -> String {
        let Some(volume) = self.volume_of(end) else { return end.into() };
        format!("{}{slice}{}", self.mount_path(volume), &end[end.find('/').unwrap_or(end.len())..])
    }

    /// PostRun fails with any copy that the job asked for as it ran.
    pub fn check_offloaded_copies(&mut self) -> Outcome {
        if !self.job.directives.iter().any(|directive| directive.get("requires").contains("copy-offload")) {
            return Ok(());
        }
        let collection = format!("/apis/{NNF}/namespaces/{}/nnfdatamovements", self.job.namespace);
        let listed = self
            .world
            .client
            .get(&format!("{collection}?labelSelector={GROUP}/owner.uid%3D{}", self.job.uid))?;
        let copies = items(&listed["items"]);
        self.job
            .children
            .extend(copies.iter().map(|copy| format!("{collection}/{}", text(&copy["metadata"]["name"]))));
        let has_failed = copies.iter().any(|copy| copy["status"]["status"] == "Failed");
        if has_failed { Err(Stop::error(0, "Internal error: data movement failed")) } else { Ok(()) }
    }
}
