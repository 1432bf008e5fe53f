//! `tracing` lines, queued until the host's own thread can put them in the host's log.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::{Mutex, PoisonError};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};

use super::c_text::c_string;
use crate::directive::printable;

const MOST_LINES: usize = 1000;

/// A static because a subscriber is global to the library, which a host may load again and again.
static LINES: Mutex<VecDeque<(Level, String)>> = Mutex::new(VecDeque::new());

struct Sink(fn(Level, String));

impl<S: Subscriber> Layer<S> for Sink {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => line.insert_str(0, &format!("{value:?}")),
            name => line += &format!(" {name}={value:?}"),
        });
        self.0(*event.metadata().level(), printable(&line));
    }
}

/// Only Warren's own lines, since a library's might hold a credential. `WARREN_LOG=debug` gives more.
fn install(sink: Sink) {
    let level = std::env::var("WARREN_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let subscriber =
        tracing_subscriber::registry().with(sink.with_filter(Targets::new().with_target("warren", level)));
    // It fails only if an earlier call has done the same.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

pub(super) fn to_queue() {
    install(Sink(|level, line| {
        let mut lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
        if lines.len() == MOST_LINES {
            lines.pop_front();
        }
        lines.push_back((level, line));
    }));
}

pub fn to_standard_error() {
    install(Sink(|_, line| anstream::eprintln!("warren: {line}")));
}

/// For a process that has no terminal and no unit of its own.
pub fn to_syslog() {
    install(Sink(|level, line| {
        // SAFETY: the format takes one C string.
        unsafe { libc::syslog(libc::LOG_DAEMON | priority(level), c"%s".as_ptr(), c_string(&line).as_ptr()) }
    }));
}

/// As syslog and Flux number them.
pub(super) fn priority(level: Level) -> libc::c_int {
    match level {
        Level::ERROR => libc::LOG_ERR,
        Level::WARN => libc::LOG_WARNING,
        _ => libc::LOG_INFO,
    }
}

pub(super) fn take() -> VecDeque<(Level, String)> {
    std::mem::take(&mut LINES.lock().unwrap_or_else(PoisonError::into_inner))
}
