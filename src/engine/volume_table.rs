//! What Warren itself knows of each persistent volume, whatever the back end: its lifetime, and whether a copy
//! into it was cut short. That is added to the back end's view before each plan.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::job_table::JobTable;
use super::{Store, StoreError};
use crate::directive::Directive;
use crate::lifecycle::{ExpiryEvent, Job, Lifetime, Phase, Terms};
use crate::model::{Moment, Volume, VolumeName};
use crate::placement::CopyStage;

pub(super) type Volumes = Arc<BTreeMap<VolumeName, Volume>>;

/// Stored as JSON. A field added later needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Record {
    lifetime: Lifetime,
    /// The last job to begin a copy into it, until that copy is done.
    filler: Option<String>,
}

/// For `policy.expiry_command`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub event: ExpiryEvent,
    pub volume: VolumeName,
    pub owner: u32,
    pub expires: Moment,
}

pub(super) struct VolumeTable {
    /// By identity.
    records: BTreeMap<String, Record>,
    unsaved: BTreeSet<String>,
    /// As the back end has them.
    pub reported: Volumes,
    pub announcements: Vec<Announcement>,
    /// When a lifetime next needs a look.
    pub due: Option<Moment>,
}

impl VolumeTable {
    pub fn load(store: &Store) -> Result<Self, StoreError> {
        let (unsaved, reported, announcements) = Default::default();
        Ok(Self { records: store.volumes()?, unsaved, reported, announcements, due: None })
    }

    pub fn save(&mut self, store: &Store) -> Result<(), StoreError> {
        std::mem::take(&mut self.unsaved)
            .iter()
            .try_for_each(|identity| store.set_volume(identity, self.records.get(identity)))
    }

    pub fn lifetime(&self, volume: &Volume) -> Lifetime {
        self.records.get(&volume.identity).map(|record| record.lifetime).unwrap_or_default()
    }

    pub fn set_lifetime(&mut self, volume: &Volume, lifetime: Lifetime) {
        self.records.entry(volume.identity.clone()).or_default().lifetime = lifetime;
        self.unsaved.insert(volume.identity.clone());
    }

    /// Gives the volumes with what is known here, and those that have had their grace and that no job wants.
    pub fn refresh(&mut self, jobs: &JobTable, terms: Terms, now: Moment) -> (Volumes, Vec<VolumeName>) {
        let mut concerned = HashMap::<&VolumeName, Vec<&Job>>::new();
        for job in jobs.unsettled() {
            job.spec().volumes().for_each(|name| concerned.entry(name).or_default().push(job));
        }
        let (mut volumes, mut over, mut records) = (self.reported.clone(), Vec::new(), BTreeMap::new());
        for (name, volume) in self.reported.iter() {
            let jobs = concerned.remove(name).unwrap_or_default();
            let old = self.records.remove(&volume.identity);
            let mut record = old.clone().unwrap_or_default();
            match jobs.iter().find(|job| job.spec().creates() == Some(name) && job.failure.is_none()) {
                // Its time begins when its creator ends.
                Some(creator)
                    if creator.phase != Phase::Done && !creator.candidate.bindings.pins.is_empty() =>
                {
                    let asked = creator.spec().directives.iter().find_map(Directive::lifetime);
                    record.lifetime = Lifetime::not_begun(asked);
                }
                _ => {
                    let event = record.lifetime.advance(terms, now);
                    let event = event
                        .or((record.lifetime.is_over(terms) && jobs.is_empty())
                            .then_some(ExpiryEvent::Destroyed));
                    if let Some((event, expiry)) = event.zip(record.lifetime.expiry) {
                        self.announcements.push(Announcement {
                            event,
                            volume: name.clone(),
                            owner: volume.owner,
                            expires: expiry.at,
                        });
                    }
                    if event == Some(ExpiryEvent::Destroyed) {
                        // If the destroy fails, it is tried again after another grace.
                        record.lifetime.grant_grace_again(now);
                        over.push(name.clone());
                    }
                }
            }
            let unfinished_copy = record.follow_copies(name, &jobs);
            if record.lifetime.expiry.is_some() || unfinished_copy.is_some() {
                Arc::make_mut(&mut volumes).entry(name.clone()).and_modify(|volume| {
                    (volume.details.expiry, volume.details.unfinished_copy) =
                        (record.lifetime.expiry, unfinished_copy);
                });
            }
            if old.unwrap_or_default() != record {
                self.unsaved.insert(volume.identity.clone());
            }
            records.extend((record != Record::default()).then(|| (volume.identity.clone(), record)));
        }
        // Those that are left are of volumes that have gone.
        self.unsaved.extend(std::mem::replace(&mut self.records, records).into_keys());
        self.due = self.records.values().filter_map(|record| record.lifetime.next_change(terms)).min();
        (volumes, over)
    }
}

impl Record {
    /// Gives the job whose copy was cut short, if any.
    fn follow_copies(&mut self, name: &VolumeName, jobs: &[&Job]) -> Option<String> {
        let mut is_under_way = false;
        for job in jobs {
            let (label, reached) = (&job.spec().label, job.candidate.copy_stage);
            let mut stages = job.spec().fills().filter(|(volume, _)| *volume == name).map(|(_, stage)| stage);
            if stages.any(|stage| stage == reached) {
                self.filler = Some(label.clone());
                is_under_way |= job.failure.is_none();
            } else if reached != CopyStage::NotBegun {
                self.filler.take_if(|filler| filler == label);
            }
        }
        self.filler.clone().filter(|_| !is_under_way)
    }
}
