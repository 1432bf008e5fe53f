//! Safe wrappers around the operating system.
