//! Whatever an agent is sent, it reads it or refuses it, and no name that it has read leads out of a directory.
#![no_main]

use std::path::{Component, Path};

use libfuzzer_sys::fuzz_target;
use serde_json::{Value, from_slice, from_value};
use warren::internals::agent::channel::Proof;
use warren::internals::agent::protocol::{Request, Response, Task};

fuzz_target!(|message: &[u8]| {
    let _ = (from_slice::<String>(message), from_slice::<Proof>(message), from_slice::<Response>(message));
    let Ok(Request::Perform { task, .. }) = from_slice::<Request<Value>>(message) else { return };
    let Ok(task) = from_value::<Task>(task) else { return };
    let volumes = task.parts.iter().map(|part| &part.volume);
    for name in volumes.flat_map(|volume| volume.slices.iter().chain([&volume.id])).chain([&task.workflow]) {
        assert!(Path::new(name).components().eq([Component::Normal(name.as_ref())]), "{name:?}");
    }
    assert_eq!(from_value::<Task>(serde_json::to_value(&task).unwrap()).unwrap(), task);
});
