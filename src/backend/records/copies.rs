//! The copies that a workflow's directives ask for, with their symbols replaced. Pure.

use super::record::WorkflowRecord;
use crate::directive::{Command, Location};
use crate::lifecycle::State;
use crate::slice::{Copies, Place, Transfer};

impl WorkflowRecord {
    /// Those of the current state.
    pub fn copies(&self) -> Copies {
        let transfers: Vec<_> =
            self.commands().filter_map(|(directive, command)| self.transfer(directive, command)).collect();
        let is_per_node =
            |it: &Transfer| [&it.source, &it.destination].iter().any(|end| matches!(end, Place::PerNode(_)));
        let ranked = if transfers.iter().any(is_per_node) { self.nodes.as_slice() } else { &[] };
        Copies {
            is_outward: self.state == State::DataOut,
            transfers,
            output: self
                .output
                .as_ref()
                .zip(self.nodes.first())
                .map(|(output, node)| output.on(&node.name).into()),
            ranks: ranked.iter().zip(0..).filter_map(|(node, rank)| Some((node.slice()?, rank))).collect(),
            is_only_slice: self.is_visit && self.nodes.len() == 1,
        }
    }

    fn transfer(&self, directive: usize, command: &Command) -> Option<Transfer> {
        let (source, destination) = match (command, self.state, &self.redirect) {
            (
                Command::CopyOut { source, destination: Location::Global(_) },
                State::DataOut,
                Some(directory),
            ) => {
                let leaves = |(_, command): &(usize, &Command)| {
                    matches!(command, Command::CopyOut { destination: Location::Global(_), .. })
                };
                // Their files could otherwise replace one another.
                let own = if self.commands().filter(leaves).count() > 1 {
                    format!("{directive}/")
                } else {
                    String::new()
                };
                (source, Place::Global(format!("{directory}/{own}")))
            }
            (Command::CopyIn { source, destination }, State::DataIn, _)
            | (Command::CopyOut { source, destination }, State::DataOut, _) => {
                (source, self.place(destination))
            }
            (Command::List { source, is_deep }, State::DataOut, _) => {
                (source, Place::Listing { is_deep: *is_deep })
            }
            _ => return None,
        };
        Some(Transfer {
            directive,
            source: self.place(source),
            destination,
            may_be_missing: self.directives[directive].may_be_missing(),
        })
    }

    fn place(&self, location: &Location) -> Place {
        let pieces = self
            .symbols
            .as_ref()
            .map_or_else(|| vec![location.path().into()], |it| it.expand(location.path()));
        let mounts_it = |(_, command): (usize, &Command)| match (command, location) {
            (Command::JobDw { name, .. }, Location::Job { volume, .. })
            | (
                Command::PersistentDw { name } | Command::Kept { name, .. },
                Location::Persistent { volume, .. },
            ) => name == volume,
            _ => false,
        };
        match location {
            Location::Global(_) if pieces.len() > 1 => Place::PerNode(pieces),
            Location::Global(_) => Place::Global(pieces.concat()),
            _ => Place::Volume {
                // A position past the end is no volume's.
                directive: self.commands().position(mounts_it).unwrap_or(self.directives.len()),
                path: pieces.concat(),
            },
        }
    }
}
