//! A pool's secrets, and keeping them out of whatever a driver says back.

use std::cmp::Reverse;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::messages::Map;
use crate::sys::context::Context;

/// A shorter secret, such as a user's name, turns up inside other words by chance.
const DISTINCTIVE: usize = 8;

#[derive(Default)]
pub struct Secrets(Map);

impl Secrets {
    pub fn read(path: &Path) -> io::Result<Self> {
        let unfit = |why: String| Err(io::Error::other(why)).cannot("use the secrets in", path);
        if fs::metadata(path).cannot("read", path)?.permissions().mode() & 0o007 != 0 {
            return unfit("every user can open it; run chmod 600 on it".into());
        }
        let text = fs::read(path).cannot("read", path)?;
        match serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text)) {
            Ok(secrets) => Ok(Self(secrets)),
            // The parser's own message would quote the file.
            Err(error) => unfit(format!(
                "write one JSON object whose values are strings (see line {}, column {})",
                error.line(),
                error.column()
            )),
        }
    }

    pub fn for_driver(&self) -> Map {
        self.0.clone()
    }

    /// A driver's message with each secret taken out, be it plain, quoted or in base64.
    pub fn redact(&self, message: &str) -> String {
        let spellings = |(_, secret): (_, &String)| {
            let quoted = serde_json::Value::from(secret.as_str()).to_string();
            [secret.clone(), quoted[1..quoted.len() - 1].into(), BASE64_STANDARD.encode(secret)]
        };
        let mut spellings: Vec<_> = self.longest_first().flat_map(spellings).collect();
        spellings.sort_by_key(|spelling| Reverse(spelling.len()));
        spellings.iter().fold(message.into(), |message, spelling| message.replace(spelling, "***"))
    }

    /// A context that is safe to record, with a reference in place of each secret that the driver put in it.
    /// What the pool's `parameters` spell out is no secret.
    pub fn conceal(&self, mut context: Map, parameters: &Map) -> Map {
        let is_public = |secret: &str| parameters.values().any(|parameter| parameter.contains(secret));
        for (key, secret) in self.longest_first().filter(|(_, secret)| !is_public(secret)) {
            for value in context.values_mut().filter(|value| secret.len() >= DISTINCTIVE || *value == secret)
            {
                *value = value.replace(secret, &reference(key));
            }
        }
        context
    }

    /// A concealed context as the driver wrote it.
    pub fn restore(&self, context: &Map) -> Map {
        let restore = |value: &String| {
            self.0.iter().fold(value.clone(), |value, (key, secret)| value.replace(&reference(key), secret))
        };
        context.iter().map(|(key, value)| (key.clone(), restore(value))).collect()
    }

    /// One secret may hold another.
    fn longest_first(&self) -> impl Iterator<Item = (&String, &String)> {
        let mut secrets: Vec<_> = self.0.iter().filter(|(_, secret)| !secret.is_empty()).collect();
        secrets.sort_by_key(|(_, secret)| Reverse(secret.len()));
        secrets.into_iter()
    }
}

fn reference(key: &str) -> String {
    format!("${{secret:{key}}}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> Map {
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn a_secret_is_taken_out_however_it_is_spelled() {
        let secrets = Secrets(map(&[("id", "pass"), ("key", "pass\"word"), ("none", "")]));
        assert_eq!(
            secrets.redact(r#"pass"word, "pass\"word", cGFzcyJ3b3Jk, pass"#),
            r#"***, "***", ***, ***"#
        );
    }

    #[test]
    fn a_context_keeps_what_only_looks_like_a_secret() {
        let secrets = Secrets(map(&[("id", "csi"), ("key", "0123456789"), ("user", "scratch-fs")]));
        let context =
            map(&[("path", "/csi/1"), ("url", "a:0123456789@b"), ("as", "csi"), ("fs", "scratch-fs")]);
        let concealed = secrets.conceal(context.clone(), &map(&[("fs", "scratch-fs")]));
        assert_eq!(
            Vec::from_iter(concealed.values()),
            ["${secret:id}", "scratch-fs", "/csi/1", "a:${secret:key}@b"]
        );
        assert_eq!(secrets.restore(&concealed), context);
    }
}
