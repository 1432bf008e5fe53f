//! Proving who sent a query from another host, and keeping the answer from everyone else.
//!
//! The query travels inside a MUNGE credential that only SlurmUser can decode, with a key for the answer.
//! So an answer that opens with that key is both private and the real service's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

use super::marker::{decode, encode};
use super::slurm_conf::SlurmConf;
use crate::engine::Query;
use crate::runtime::Response;
use crate::sys::munge::{self, MungeError};

#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error(transparent)]
    Munge(#[from] MungeError),
    #[error("this cluster does not use MUNGE")]
    NoMunge,
    #[error("this Slurm does not say who is asking, so a MUNGE credential is needed")]
    NoCaller,
    #[error("SlurmUser is not in this host's password database")]
    NoSlurmUser,
    #[error("the system gives no random numbers")]
    NoRandomness,
    #[error("Warren {} does not know that query", env!("CARGO_PKG_VERSION"))]
    UnknownQuery,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Signed {
    #[serde(flatten)]
    pub query: Query,
    /// Commands of the first release send none.
    pub reply_key: Option<ReplyKey>,
}

pub(super) fn sign(conf: &SlurmConf, query: &Query) -> Result<(String, ReplyKey), CredentialError> {
    let key = ReplyKey(generate(&SystemRandom::new()).map_err(|_| CredentialError::NoRandomness)?.expose());
    let payload = encode(&Signed { query: query.clone(), reply_key: Some(key) });
    let reader = conf.slurm_user().ok_or(CredentialError::NoSlurmUser)?;
    Ok((munge::encode(conf.munge_socket(), reader, &payload)?, key))
}

/// The caller's uid, and what they signed. MUNGE accepts a credential only once.
pub(super) fn verify(conf: &SlurmConf, credential: &str) -> Result<(u32, Signed), CredentialError> {
    if !conf.uses_munge() {
        return Err(CredentialError::NoMunge);
    }
    let (uid, payload) = munge::decode(conf.munge_socket(), credential)?;
    Ok((uid, decode(&payload).ok_or(CredentialError::UnknownQuery)?))
}

/// Takes Slurm's word for the caller only where there is no MUNGE and the running slurmctld gives that word.
/// Before 23.02, what looks like a uid is just another of the caller's words.
pub(super) fn trust(
    conf: &SlurmConf,
    uid: Option<u32>,
    query: &str,
) -> Result<(u32, Signed), CredentialError> {
    let names_callers = !conf.uses_munge() && conf.release() >= Some((23, 2));
    let uid = uid.filter(|_| names_callers).ok_or(CredentialError::NoCaller)?;
    Ok((uid, decode(query).ok_or(CredentialError::UnknownQuery)?))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ReplyKey([u8; 32]);

impl ReplyKey {
    fn cipher(self) -> Option<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.0).ok().map(LessSafeKey::new)
    }

    pub fn seal(self, response: &Response) -> Option<String> {
        let nonce: [u8; NONCE_LEN] = generate(&SystemRandom::new()).ok()?.expose();
        let mut text = serde_json::to_vec(response).ok()?;
        self.cipher()?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text)
            .ok()?;
        Some(STANDARD.encode([&nonce[..], &text].concat()))
    }

    pub fn open(self, sealed: &str) -> Option<Response> {
        let mut bytes = STANDARD.decode(sealed).ok()?;
        let (nonce, text) = bytes.split_first_chunk_mut()?;
        let text =
            self.cipher()?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), text).ok()?;
        serde_json::from_slice(text).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_answer_opens_only_with_its_key() {
        let (key, response) = (ReplyKey([1; 32]), Response::Answer("a token".into()));
        let sealed = key.seal(&response).unwrap();
        assert_eq!((key.open(&sealed), ReplyKey([2; 32]).open(&sealed)), (Some(response), None));
    }

    #[test]
    fn slurms_word_for_the_caller_is_taken_only_without_munge_and_from_23_02() {
        let caller = |auth: &str, version: &str| {
            let conf = SlurmConf::parse(&format!("AuthType = auth/{auth}\nSLURM_VERSION = {version}\n"));
            trust(&conf, Some(7), &encode(&Query::Doctor)).ok().map(|(uid, _)| uid)
        };
        assert_eq!(caller("slurm", "24.11.5"), Some(7));
        assert_eq!([caller("munge", "24.11.5"), caller("none", "22.05.8")], [None, None]);
    }
}
