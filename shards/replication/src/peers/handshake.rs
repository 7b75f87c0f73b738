//! How two nodes open a connection. The greeting is the same in every protocol version.
//!
//! ```text
//! dialler                                  listener
//!    greeting, in the clear          ->
//!                                    <-    greeting, even if it will refuse
//!    mutual TLS, if configured      <->
//!    proof                           ->
//!                                    <-    proof, or zeros
//! ```
//!
//! A proof is an HMAC, under the token, of its sender's role, both greetings and the TLS session.
//! So the token is never sent, no proof is good twice, and an altered greeting is noticed. With no
//! token the key is empty, and the proofs only bring the greetings under TLS.

use std::io;
use std::ops::RangeInclusive;

use aws_lc_rs::hmac;
use bytes::{Buf, BufMut};
use futures_lite::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use futures_rustls::TlsStream;
use futures_rustls::pki_types::ServerName;
use futures_rustls::rustls::ConnectionCommon;
use millrace_runtime::net::Stream;
use millrace_state::{LaneId, NodeId};

use super::credentials::AuthMethods;
use super::endpoint::Endpoint;
use super::fault::Fault;
use super::pipe::Pipe;
use crate::node::{Channel, PROTOCOL_MAX, PROTOCOL_MIN, Peer, Traffic};

const MAGIC: [u8; 4] = *b"MLRC";
const GREETING_BYTES: usize = 42;
/// Known here only to name the mistake of a client that dials this port.
const WIRE_V2_MAGIC: [u8; 4] = *b"CRS2";
const PROOF_BYTES: usize = 32;
const DIALLER: u8 = 0;
const LISTENER: u8 = 1;

/// What each side says first, in this order, big-endian, after the magic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    protocols: RangeInclusive<u16>,
    pub node: NodeId,
    pub channel: Channel,
    methods: AuthMethods,
    /// The same on each connection that takes over from an earlier one.
    pub link: u64,
    nonce: u128,
}

impl Greeting {
    pub fn new(endpoint: &Endpoint, channel: Channel, link: u64) -> Result<Self, Fault> {
        let mut nonce = [0; 16];
        let filled = getrandom::fill(&mut nonce);
        filled.map_err(|_| io::Error::other("the kernel gave no random bytes"))?;
        Ok(Self {
            protocols: PROTOCOL_MIN..=PROTOCOL_MAX,
            node: endpoint.node,
            channel,
            methods: endpoint.credentials.methods,
            link,
            nonce: u128::from_be_bytes(nonce),
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u16(*self.protocols.start());
        bytes.put_u16(*self.protocols.end());
        bytes.put_u32(self.node.0);
        bytes.put_u32(self.channel.group.0);
        bytes.put_u8(self.channel.traffic as u8);
        bytes.put_u8(self.methods.0);
        bytes.put_u64(self.link);
        bytes.put_u128(self.nonce);
        bytes
    }

    /// Reads no byte past the greeting.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self, Fault> {
        let mut magic = [0; MAGIC.len()];
        stream.read_exact(&mut magic).await?;
        match &magic {
            &MAGIC => {}
            &WIRE_V2_MAGIC => return Err(Fault::WrongProtocol("Wire v2")),
            [0, ..] => return Err(Fault::WrongProtocol("the Kafka protocol")),
            [0x16, 3, ..] => return Err(Fault::WrongProtocol("TLS with no greeting")),
            b"GET " | b"HEAD" | b"POST" | b"HTTP" => return Err(Fault::WrongProtocol("HTTP")),
            _ => return Err(Fault::WrongProtocol("an unknown protocol")),
        }
        let mut rest = [0; GREETING_BYTES - MAGIC.len()];
        stream.read_exact(&mut rest).await?;
        let mut rest = &rest[..];
        Ok(Self {
            protocols: rest.get_u16()..=rest.get_u16(),
            node: NodeId(rest.get_u32()),
            channel: Channel {
                group: LaneId(rest.get_u32()),
                traffic: match rest.get_u8() {
                    0 => Traffic::Raft,
                    1 => Traffic::Calls,
                    2 => Traffic::Bulk,
                    _ => return Err(Fault::Malformed("an unknown kind of channel")),
                },
            },
            methods: AuthMethods(rest.get_u8()),
            link: rest.get_u64(),
            nonce: rest.get_u128(),
        })
    }

    /// The newest protocol that both speak. Both sides come to the same verdict.
    fn agree(&self, other: &Self) -> Result<u16, Fault> {
        let (ours, theirs, node) = (self.protocols.clone(), other.protocols.clone(), other.node);
        let newest = *ours.end().min(theirs.end());
        if !ours.contains(&newest) || !theirs.contains(&newest) {
            Err(Fault::Version { node, theirs, ours })
        } else if self.methods != other.methods {
            let (ours, theirs) = (self.methods, other.methods);
            Err(Fault::AuthMethods { node, theirs, ours })
        } else if self.node == node {
            Err(Fault::OwnId)
        } else {
            Ok(newest)
        }
    }
}

/// The dialler's part, after it has sent `own`.
pub(super) async fn as_dialler(
    endpoint: &Endpoint,
    mut stream: Stream,
    own: &Greeting,
    peer: &Peer,
) -> Result<Pipe, Fault> {
    let other = Greeting::read(&mut stream)
        .await
        .map_err(|fault| match fault {
            Fault::Ended => Fault::NoGreeting,
            fault => fault,
        })?;
    let protocol = own.agree(&other)?;
    if peer.node.is_some_and(|node| node != other.node) {
        return Err(Fault::OtherNode(other.node));
    }
    let (pipe, session) = match &endpoint.credentials.tls {
        None => (Pipe::plain(stream), [0; 32]),
        Some((connector, _)) => {
            let host = peer.address.rsplit_once(':').map_or("", |(host, _)| host);
            let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
            let name = name.map_err(|error| Fault::Tls(io::Error::other(error)))?;
            let stream = connector.connect(name, stream).await?;
            let session = session_secret(stream.get_ref().1)?;
            (Pipe::layered(TlsStream::Client(stream)), session)
        }
    };
    let (key, signed) = (&endpoint.credentials.key, |role| {
        transcript(role, own, &other, session)
    });
    pipe.write_all(hmac::sign(key, &signed(DIALLER)).as_ref())
        .await?;
    let proof: [u8; PROOF_BYTES] = pipe.read_array().await?;
    hmac::verify(key, &signed(LISTENER), &proof).map_err(|_| Fault::Token)?;
    tracing::debug!(node = %other.node, channel = ?own.channel, protocol, "linked to a peer");
    Ok(pipe)
}

/// The listener's part, after it has read `other`.
pub(super) async fn as_listener(
    endpoint: &Endpoint,
    mut stream: Stream,
    other: &Greeting,
) -> Result<Pipe, Fault> {
    let own = Greeting::new(endpoint, other.channel, other.link)?;
    stream.write_all(&own.encode()).await?;
    own.agree(other)?;
    let (pipe, session) = match &endpoint.credentials.tls {
        None => (Pipe::plain(stream), [0; 32]),
        Some((_, acceptor)) => {
            let stream = acceptor.accept(stream).await?;
            let session = session_secret(stream.get_ref().1)?;
            (Pipe::layered(TlsStream::Server(stream)), session)
        }
    };
    let (key, signed) = (&endpoint.credentials.key, |role| {
        transcript(role, other, &own, session)
    });
    let proof: [u8; PROOF_BYTES] = pipe.read_array().await?;
    // The comparison takes constant time.
    if hmac::verify(key, &signed(DIALLER), &proof).is_err() {
        drop(pipe.write_all(&[0; PROOF_BYTES]).await);
        return Err(Fault::Token);
    }
    pipe.write_all(hmac::sign(key, &signed(LISTENER)).as_ref())
        .await?;
    Ok(pipe)
}

fn transcript(role: u8, dialler: &Greeting, listener: &Greeting, session: [u8; 32]) -> Vec<u8> {
    [&[role][..], &dialler.encode(), &listener.encode(), &session].concat()
}

/// Bytes that only the two ends of this TLS session have.
fn session_secret<T>(connection: &ConnectionCommon<T>) -> Result<[u8; 32], Fault> {
    let secret = connection.export_keying_material([0; 32], b"EXPORTER-millrace-peer", None);
    secret.map_err(|error| Fault::Tls(io::Error::other(error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greeting(node: u32, protocols: RangeInclusive<u16>) -> Greeting {
        Greeting {
            protocols,
            node: NodeId(node),
            channel: Channel {
                group: LaneId(0),
                traffic: Traffic::Raft,
            },
            methods: AuthMethods(1),
            link: 0,
            nonce: 0,
        }
    }

    #[test]
    fn both_sides_choose_the_newest_protocol_that_they_share() {
        let ranges = || (0..5).flat_map(|low| (0..5).map(move |high| low..=high));
        for (ours, theirs) in ranges().flat_map(|a| ranges().map(move |b| (a.clone(), b))) {
            let shared = ours.clone().rfind(|version| theirs.contains(version));
            let (own, other) = (greeting(1, ours), greeting(2, theirs));
            assert_eq!(own.agree(&other).ok(), shared);
            assert_eq!(other.agree(&own).ok(), shared);
            assert_eq!(own.encode().len(), GREETING_BYTES);
        }
    }
}
