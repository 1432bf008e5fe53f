//! The objects of one kind, fed by a watch and by the responses to our own writes.
//!
//! The two race, so versions decide. An event older than what is stored is ignored. So is a response
//! that the watch has already passed, which is what keeps a deleted object from coming back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde::de::DeserializeOwned;

use super::objects::{Metadata, Object};

/// The little that is kept of one kind of object.
pub trait Cached: PartialEq + Send + Sized + 'static {
    type Spec: DeserializeOwned + Default + Send;
    type Status: DeserializeOwned + Default + Send;

    fn key(metadata: &Metadata) -> String {
        metadata.name.clone()
    }

    /// `None` if there is nothing in it worth keeping.
    fn condense(object: Wire<Self>) -> Option<Self>;
}

/// An object as the server sends it.
pub type Wire<T> = Object<<T as Cached>::Spec, <T as Cached>::Status>;

/// What one object has become.
pub struct Change<T> {
    key: String,
    version: u64,
    content: Content<T>,
}

enum Content<T> {
    Present(Box<T>),
    Absent,
    /// What was known of it before stands.
    Unreadable,
}

impl<T: Cached> Change<T> {
    pub fn to(object: Wire<T>) -> Self {
        let (key, version) = (T::key(&object.metadata), object.metadata.version());
        let content = T::condense(object).map_or(Content::Absent, |kept| Content::Present(Box::new(kept)));
        Self { key, version, content }
    }

    pub fn deleted(metadata: &Metadata) -> Self {
        Self { key: T::key(metadata), version: metadata.version(), content: Content::Absent }
    }

    pub fn unreadable(metadata: &Metadata) -> Self {
        Self { content: Content::Unreadable, ..Self::deleted(metadata) }
    }
}

pub struct Store<T> {
    objects: BTreeMap<String, (u64, Box<T>)>,
    /// The watch has delivered everything up to this version.
    position: u64,
    changed: BTreeSet<String>,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), position: 0, changed: BTreeSet::new() }
    }
}

impl<T: PartialEq> Store<T> {
    pub fn get(&self, key: &str) -> Option<&T> {
        self.objects.get(key).map(|(_, object)| &**object)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.objects.iter().map(|(key, (_, object))| (key.as_str(), &**object))
    }

    /// The objects whose keys begin with `parent/`.
    pub fn under(&self, parent: &str) -> impl Iterator<Item = &T> {
        // `0` is the character after `/`.
        let range = (Bound::Included(format!("{parent}/")), Bound::Excluded(format!("{parent}0")));
        self.objects.range(range).map(|(_, (_, object))| &**object)
    }

    /// The keys of the objects that came, went or changed since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed)
    }

    /// Reports an object as changed although its content has not.
    pub fn touch(&mut self, key: &str) {
        self.changed.insert(key.to_owned());
    }

    /// From the watch. This and the two below say whether anything changed.
    pub fn watched(&mut self, change: Change<T>) -> bool {
        self.position = self.position.max(change.version);
        self.put(change)
    }

    /// From the response to a request of our own.
    pub fn answered(&mut self, change: Change<T>) -> bool {
        change.version > self.position && self.put(change)
    }

    /// From a complete list, taken at `version`.
    pub fn listed(&mut self, changes: Vec<Change<T>>, version: u64) -> bool {
        if version < self.position {
            // The cluster was restored or replaced, and the old versions mean nothing.
            self.objects.values_mut().for_each(|(stored, _)| *stored = 0);
        }
        self.position = version;
        let listed: BTreeSet<&str> = changes.iter().map(|change| change.key.as_str()).collect();
        let missing: Vec<Change<T>> = (self.objects.keys().filter(|key| !listed.contains(key.as_str())))
            .map(|key| Change { key: key.clone(), version, content: Content::Absent })
            .collect();
        missing.into_iter().chain(changes).fold(false, |any, change| self.put(change) | any)
    }

    fn put(&mut self, Change { key, version, content }: Change<T>) -> bool {
        let stored = self.objects.get(&key);
        if stored.is_some_and(|(stored, _)| *stored > version) {
            return false;
        }
        let differs = match content {
            Content::Unreadable => false,
            Content::Absent => self.objects.remove(&key).is_some(),
            Content::Present(object) => {
                let differs = stored.is_none_or(|(_, stored)| *stored != object);
                self.objects.insert(key.clone(), (version, object));
                differs
            }
        };
        if differs {
            self.changed.insert(key);
        }
        differs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(version: u64, value: Option<char>) -> Change<char> {
        let content = value.map_or(Content::Absent, |value| Content::Present(Box::new(value)));
        Change { key: "key".into(), version, content }
    }

    #[test]
    fn older_events_and_lists_do_not_undo_a_write() {
        let mut store = Store::default();
        store.answered(change(9, Some('b')));
        store.watched(change(5, Some('a')));
        store.watched(change(6, None));
        store.listed(Vec::new(), 8);
        assert_eq!(store.get("key"), Some(&'b'));
        store.listed(Vec::new(), 10);
        assert_eq!(store.get("key"), None);
    }

    #[test]
    fn a_late_response_does_not_bring_back_a_deleted_object() {
        let mut store = Store::default();
        store.watched(change(5, Some('a')));
        store.watched(change(7, None));
        assert!(!store.answered(change(5, Some('a'))));
        assert_eq!(store.get("key"), None);
    }

    #[test]
    fn a_cluster_restored_from_a_backup_is_believed() {
        let mut store = Store::default();
        store.watched(change(90, Some('b')));
        store.listed(vec![change(3, Some('a'))], 4);
        assert_eq!(store.get("key"), Some(&'a'));
    }
}
