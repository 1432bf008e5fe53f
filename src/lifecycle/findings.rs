//! What Warren's own back ends find out about a job's volumes. It travels among the job's records.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Job;
use crate::model::{Bytes, Moment, VolumeName};

pub const USAGE_KEY: &str = "warren_usage";
pub const LISTING_KEY: &str = "warren_listing";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub name: VolumeName,
    /// Of the fullest slice.
    pub used_bytes: Bytes,
    /// Of each slice.
    pub size_bytes: Bytes,
    pub slices: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// How many more there are, and their sizes together.
    pub omitted: u64,
    pub omitted_bytes: Bytes,
    /// Whether any slice has the path.
    pub is_found: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub slice: String,
    pub name: String,
    pub is_directory: bool,
    /// In a deep listing, of everything below it too.
    pub bytes: Bytes,
    pub files: u64,
    pub modified: Moment,
}

impl Listing {
    /// So that it fits in one message, however long the names are.
    const MOST_ENTRIES: usize = 2000;

    pub fn push(&mut self, entry: Entry) {
        let place = self.entries.partition_point(|other| *other < entry);
        self.entries.insert(place, entry);
        for last in self.entries.drain(self.entries.len().min(Self::MOST_ENTRIES)..) {
            (self.omitted, self.omitted_bytes) = (self.omitted + 1, self.omitted_bytes + last.bytes);
        }
    }

    pub fn add(&mut self, other: Self) {
        (self.omitted, self.omitted_bytes) =
            (self.omitted + other.omitted, self.omitted_bytes + other.omitted_bytes);
        self.is_found |= other.is_found;
        other.entries.into_iter().for_each(|entry| self.push(entry));
    }
}

impl Job {
    pub fn finding<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.artifacts.get(key)?).ok()
    }
}
