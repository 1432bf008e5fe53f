//! Counts Warren's own memory, which a scheduler's resident size would hide.

use std::alloc::System;

use cap::Cap;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// In bytes. SQLite's cache, of 2 MB at most, is not counted.
pub fn allocated() -> usize {
    HEAP.allocated()
}
