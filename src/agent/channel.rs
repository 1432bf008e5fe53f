//! A connection between the runtime and an agent, which nobody else can read, alter or replay.
//!
//! The agent sends a random challenge. The runtime answers with a MUNGE credential that only root can decode,
//! which holds the challenge, the node's name and a fresh key. From then on each message is sealed with that key
//! and numbered. Every message is JSON, after its length in four bytes.

use std::io;
use std::time::Duration;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};
use rustix::net::sockopt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::model::NodeName;
use crate::sys::munge::{self, MungeError};

/// For the whole handshake, and for any message once it has begun.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const LONGEST_GREETING: usize = 4 << 10;
const LONGEST_MESSAGE: usize = 4 << 20;
/// The kernel probes a connection that is this quiet, without waking the agent.
const QUIET: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("the connection was closed")]
    Closed,
    #[error(transparent)]
    Io(io::Error),
    #[error("a message took more than {} s", TIME_LIMIT.as_secs())]
    TooSlow,
    #[error("a message has {length} bytes, and the limit is {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("a message cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("a message was altered or replayed")]
    Altered,
    #[error(transparent)]
    Munge(#[from] MungeError),
    #[error(
        "the credential is uid {found}'s, and this agent obeys only uid {obeyed}; see rabbit.runtime_user"
    )]
    WrongUser { found: u32, obeyed: u32 },
    #[error("the credential is for {meant:.80}, and this agent is {node}'s; see warren agent --node")]
    WrongNode { meant: NodeName, node: NodeName },
    #[error("the credential was made for another connection")]
    WrongChallenge,
    /// In the agent's words, which are not proved to be its own.
    #[error("it refuses: {0:.200}")]
    Refused(String),
}

impl From<io::Error> for ChannelError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    challenge: [u8; 16],
}

/// What the credential holds.
#[derive(Serialize, Deserialize)]
pub struct Proof {
    agent: NodeName,
    challenge: [u8; 16],
    key: [u8; 32],
}

/// The first byte of each nonce, so that no message can be sent back to its author.
#[derive(Clone, Copy)]
enum Direction {
    ToAgent = 1,
    ToRuntime = 2,
}

/// The runtime's side of the handshake.
pub async fn connect(
    stream: TcpStream,
    node: &NodeName,
    munge_socket: Option<String>,
) -> Result<(Sender, Receiver), ChannelError> {
    let (mut reader, mut writer) = prepare(stream)?;
    in_time(async {
        let Greeting { challenge } = read_plain(&mut reader).await?;
        let key = random()?;
        let proof = serde_json::to_string(&Proof { agent: node.clone(), challenge, key })?;
        let credential = spawn_blocking(move || munge::encode(munge_socket.as_deref(), 0, &proof));
        write(&mut writer, serde_json::to_vec(&credential.await.map_err(io::Error::from)??)?).await?;
        read_plain::<Result<(), String>>(&mut reader).await?.map_err(ChannelError::Refused)?;
        let (ours, theirs) = (Seal::new(&key, Direction::ToAgent)?, Seal::new(&key, Direction::ToRuntime)?);
        Ok((Sender(writer, ours), Receiver(reader, theirs)))
    })
    .await
}

/// The agent's side of the handshake. It succeeds only for the user `obeyed`.
pub async fn accept(
    stream: TcpStream,
    node: &NodeName,
    obeyed: u32,
    munge_socket: Option<String>,
) -> Result<(Sender, Receiver), ChannelError> {
    let (mut reader, mut writer) = prepare(stream)?;
    in_time(async {
        let challenge = random()?;
        write(&mut writer, serde_json::to_vec(&Greeting { challenge })?).await?;
        let credential: String = read_plain(&mut reader).await?;
        let decoded = spawn_blocking(move || munge::decode(munge_socket.as_deref(), &credential));
        let key = decoded.await.map_err(io::Error::from)?.map_err(Into::into).and_then(|(uid, proof)| {
            if uid != obeyed {
                return Err(ChannelError::WrongUser { found: uid, obeyed });
            }
            // serde's error could quote the key.
            match serde_json::from_str::<Proof>(&proof).ok().filter(|proof| proof.challenge == challenge) {
                None => Err(ChannelError::WrongChallenge),
                Some(Proof { agent, key, .. }) if agent == *node => Ok(key),
                Some(Proof { agent, .. }) => {
                    Err(ChannelError::WrongNode { meant: agent, node: node.clone() })
                }
            }
        });
        write(&mut writer, serde_json::to_vec(&key.as_ref().map(drop).map_err(ToString::to_string))?).await?;
        let key = key?;
        let (ours, theirs) = (Seal::new(&key, Direction::ToRuntime)?, Seal::new(&key, Direction::ToAgent)?);
        Ok((Sender(writer, ours), Receiver(reader, theirs)))
    })
    .await
}

pub struct Sender(OwnedWriteHalf, Seal);

impl Sender {
    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), ChannelError> {
        let (mut bytes, nonce) = (serde_json::to_vec(message)?, self.1.next_nonce());
        self.1
            .key
            .seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes)
            .map_err(|_| ChannelError::Altered)?;
        in_time(write(&mut self.0, bytes)).await
    }
}

pub struct Receiver(OwnedReadHalf, Seal);

impl Receiver {
    /// The next message that this release knows.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, ChannelError> {
        loop {
            self.0.peek(&mut [0]).await?;
            let (mut bytes, nonce) =
                (in_time(read(&mut self.0, LONGEST_MESSAGE)).await?, self.1.next_nonce());
            let text = self
                .1
                .key
                .open_in_place(nonce, Aad::empty(), &mut bytes)
                .map_err(|_| ChannelError::Altered)?;
            match serde_json::from_slice(text) {
                Ok(message) => return Ok(message),
                Err(error) => tracing::warn!(
                    "passing over a message that may be a later release's: {:.200}",
                    error.to_string()
                ),
            }
        }
    }
}

struct Seal {
    key: Box<LessSafeKey>,
    direction: Direction,
    count: u64,
}

impl Seal {
    fn new(key: &[u8; 32], direction: Direction) -> Result<Self, ChannelError> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, key).map_err(|_| ChannelError::Altered)?;
        Ok(Self { key: LessSafeKey::new(key).into(), direction, count: 0 })
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [self.direction as u8; NONCE_LEN];
        self.count += 1;
        nonce[NONCE_LEN - 8..].copy_from_slice(&self.count.to_be_bytes());
        Nonce::assume_unique_for_key(nonce)
    }
}

/// A peer that has vanished is noticed within twice [`QUIET`].
fn prepare(stream: TcpStream) -> io::Result<(OwnedReadHalf, OwnedWriteHalf)> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, QUIET)?;
    sockopt::set_tcp_keepintvl(&stream, QUIET / 3)?;
    sockopt::set_tcp_user_timeout(&stream, (2 * QUIET).as_millis() as u32)?;
    Ok(stream.into_split())
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let bytes =
        generate(&SystemRandom::new()).map_err(|_| io::Error::other("the system gives no random numbers"));
    Ok(bytes?.expose())
}

async fn in_time<T>(work: impl Future<Output = Result<T, ChannelError>>) -> Result<T, ChannelError> {
    timeout(TIME_LIMIT, work).await.unwrap_or(Err(ChannelError::TooSlow))
}

async fn read_plain<T: DeserializeOwned>(reader: &mut OwnedReadHalf) -> Result<T, ChannelError> {
    Ok(serde_json::from_slice(&read(reader, LONGEST_GREETING).await?)?)
}

async fn read(reader: &mut OwnedReadHalf, limit: usize) -> Result<Vec<u8>, ChannelError> {
    let length = reader.read_u32().await? as usize;
    if length > limit {
        return Err(ChannelError::TooLong { length, limit });
    }
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn write(writer: &mut OwnedWriteHalf, mut bytes: Vec<u8>) -> Result<(), ChannelError> {
    bytes.splice(..0, u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes());
    Ok(writer.write_all(&bytes).await?)
}
