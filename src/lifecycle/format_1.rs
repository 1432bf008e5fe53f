//! Upgrades a record from format 1, which nested its fields and kept failures and notes as sentences.
//! This is the only code that reads such a sentence.

use serde_json::{Value, json};

/// Where format 1 kept what format 2 has under each of these keys. Its other keys are unchanged.
const MOVED: [(&str, &str); 27] = [
    ("id", "/applicant/ask/id"),
    ("label", "/applicant/ask/label"),
    ("workflow", "/applicant/ask/workflow"),
    ("seniority", "/applicant/ask/seniority"),
    ("owner", "/applicant/ask/owner"),
    ("directives", "/applicant/ask/directives"),
    ("request", "/applicant/ask/request"),
    ("upstream", "/applicant/ask/upstream"),
    ("queue_state", "/applicant/standing"),
    ("needs", "/applicant/needs"),
    ("pins", "/applicant/memory/pins"),
    ("cutoff", "/applicant/memory/door"),
    ("verdict", "/applicant/verdict"),
    ("in_doubt", "/applicant/in_doubt"),
    ("blocking_nodes", "/laggards/nodes"),
    ("blocking_rabbits", "/laggards/rabbits"),
    ("data_location", "/laggards/whereabouts"),
    ("artifacts", "/keepsakes"),
    ("progress", "/watch/progress"),
    ("troubled", "/watch/troubled"),
    ("failed", "/watch/failed"),
    ("missing", "/watch/missing"),
    ("not_ready", "/watch/blind"),
    ("stalled", "/watch/stalled"),
    ("deleted", "/watch/deleted"),
    ("repeated", "/watch/prodded"),
    ("pending", "/errand"),
];

/// Gives the record in format 2. Whatever is missing or malformed stays so, for the reader to report.
pub(super) fn upgrade(mut record: Value) -> Value {
    if !record.is_object() {
        return record;
    }
    record["format"] = 2.into();
    for (key, pointer) in MOVED {
        if let Some(value) = record.pointer_mut(pointer).map(Value::take) {
            record[key] = value;
        }
    }
    record["next_run"] = upgrade(record["next_run"].take());
    if let Some(remark) = record.pointer("/watch/remark").filter(|remark| *remark != "") {
        record["activity"] = json!({ "working": remark });
    }
    if let Some(pick) = record.pointer_mut("/verdict/go").filter(|pick| pick.is_object()) {
        pick["spare_nodes"] = pick["leeway"].take();
    }
    if let Some(survey) = record.pointer("/pending/0/survey") {
        let failure = failure(&survey["failure"]["cause"], &survey["failure"]["message"]);
        record["pending"][0] = json!({ "find_blockers": { "failure": failure, "free": survey["free"] } });
    }
    if let Some(cause) = record["failure"].get("cause") {
        record["failure"] = failure(cause, &record["failure"]["message"]);
    }
    record["notes"].as_array_mut().into_iter().flatten().for_each(|old| *old = note(old));
    record
}

fn failure(cause: &Value, message: &Value) -> Value {
    let (message, results) = match message.as_str().and_then(split_kept) {
        Some((message, kept)) => (message.into(), kept),
        None => (message.clone(), Value::Null),
    };
    json!({ "cause": cause, "detail": { "message": message }, "blockers": "", "results": results })
}

fn note(old: &Value) -> Value {
    let text = old["text"].as_str().unwrap_or_default();
    match text.strip_prefix("in an earlier run, ") {
        _ if old["kind"] == "lost_nodes" => json!({ "lost_nodes": old["text"] }),
        Some(text) => json!({ "earlier_run": { "message": text } }),
        None if split_kept(text).is_some() => {
            json!({ "failure": failure(&json!("backend_error"), &old["text"]) })
        }
        None => json!({ "message": old["text"] }),
    }
}

/// Splits off the sentence that ends the message of a failed copy-out.
fn split_kept(message: &str) -> Option<(&str, Value)> {
    let (message, rest) = message.rsplit_once(". The data is kept")?;
    let (location, job) = rest.strip_suffix("` or `abandon`")?.rsplit_once(": `warren copy-out retry ")?;
    let location = location.strip_prefix(" (").and_then(|inner| inner.strip_suffix(')')).unwrap_or_default();
    Some((message, json!({ "kept": { "job": job, "location": location } })))
}
