//! How two nodes open a connection. The greeting is the same in every protocol version.
//!
//! ```text
//! dialler                                  listener
//!    greeting, in the clear          ->
//!                                    <-    greeting, even if it will refuse
//!    TLS                            <->
//!    a proof for each of two tokens  ->
//!                                    <-    proof under one of those, or zeros
//! ```
//!
//! A proof is an HMAC, under a token, of its sender's role, both greetings and the TLS session.
//! So the token is never sent, no proof is good twice or in another session, and an altered greeting
//! is noticed: nobody without a token can stand between two nodes, or talk them out of TLS. With no
//! token the key is empty, and the proofs only bring the greetings under TLS.
//!
//! Before protocol 3, the dialler sends one proof, and there is TLS only with certificates.

use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use aws_lc_rs::hmac;
use bytes::{Buf, BufMut};
use futures_lite::io::BufReader;
use futures_lite::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use futures_rustls::pki_types::{CertificateDer, ServerName};
use futures_rustls::rustls::ConnectionCommon;
use millrace_runtime::net::Stream;
use millrace_state::{LaneId, NodeId};

use super::credentials::{AuthMethods, Credentials};
use super::endpoint::Endpoint;
use super::fault::Fault;
use super::pipe::Pipe;
use crate::node::{Channel, PROTOCOL_MAX, PROTOCOL_MIN, Peer, Traffic};

const MAGIC: [u8; 4] = *b"MLRC";
const GREETING_BYTES: usize = 42;
/// Known here only to name the mistake of a client that dials this port.
const WIRE_V2_MAGIC: [u8; 4] = *b"CRS2";
const PROOF_BYTES: usize = 32;
/// The first with TLS on every link, and with two tokens.
const ENCRYPTED_PROTOCOL: u16 = 3;
/// Left alone, rustls asks the kernel for 4 KiB at a time.
const TLS_READ_BYTES: usize = 64 << 10;
/// A dialler that has been given new credentials too gets this long to move to a new connection.
const REVOCATION_DELAY: Duration = Duration::from_secs(3);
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
        // Once the cluster has moved on, no link is made in an older protocol, and so none in clear.
        let reached = endpoint.context().map_or(0, |it| it.protocol.get());
        Ok(Self {
            protocols: reached.clamp(PROTOCOL_MIN, PROTOCOL_MAX)..=PROTOCOL_MAX,
            node: endpoint.node,
            channel,
            methods: endpoint.credentials().methods,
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

/// What a dialler showed. It is judged again whenever the listener's credentials change.
pub(super) struct Evidence {
    protocol: u16,
    signed: Vec<u8>,
    proofs: Vec<[u8; PROOF_BYTES]>,
    chain: Vec<CertificateDer<'static>>,
    judged_by: Rc<Credentials>,
}

impl Evidence {
    /// Of a token that both ends have. The comparisons take constant time.
    fn shared_key(&self) -> Option<&hmac::Key> {
        keys(&self.judged_by, self.protocol).iter().find(|key| {
            (self.proofs.iter()).any(|proof| hmac::verify(key, &self.signed, proof).is_ok())
        })
    }

    fn judge(&self) -> Result<(), Fault> {
        let certified = self.judged_by.check_dialler(&self.chain);
        certified.map_err(|error| Fault::Tls(io::Error::other(error)))?;
        self.shared_key().map(drop).ok_or(Fault::Token)
    }

    /// Resolves when this node has dropped the dialler's token or authority.
    pub async fn revoked(mut self, endpoint: &Endpoint) -> Fault {
        loop {
            self.judged_by = endpoint.credentials_after(&self.judged_by).await;
            if let Err(fault) = self.judge() {
                endpoint.host.sleep(REVOCATION_DELAY).await;
                return fault;
            }
        }
    }
}

fn keys(credentials: &Credentials, protocol: u16) -> &[hmac::Key] {
    match protocol {
        ENCRYPTED_PROTOCOL.. => &credentials.keys,
        _ => std::slice::from_ref(&credentials.undecoded_key),
    }
}

fn has_tls(credentials: &Credentials, protocol: u16) -> bool {
    protocol >= ENCRYPTED_PROTOCOL || credentials.has_certificates()
}

/// The dialler's part, after it has sent `own`.
pub(super) async fn as_dialler(
    credentials: &Credentials,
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
    let (pipe, session) = if has_tls(credentials, protocol) {
        let host = match credentials.has_certificates() {
            true => peer.address.rsplit_once(':').map_or("", |(host, _)| host),
            false => "unnamed",
        };
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let name = name.map_err(|error| Fault::Tls(io::Error::other(error)))?;
        let stream = credentials.connector.connect(name, stream).await?;
        let session = session_secret(stream.get_ref().1)?;
        (Pipe::layered(stream), session)
    } else {
        (Pipe::plain(stream), [0; 32])
    };
    let [sent, answered] = [DIALLER, LISTENER].map(|role| transcript(role, own, &other, session));
    let (keys, mut proofs) = (keys(credentials, protocol), Vec::new());
    (keys.iter()).for_each(|key| proofs.extend(hmac::sign(key, &sent).as_ref()));
    pipe.write_all(&proofs).await?;
    let proof: [u8; PROOF_BYTES] = pipe.read_array().await?;
    if !(keys.iter()).any(|key| hmac::verify(key, &answered, &proof).is_ok()) {
        return Err(Fault::Token);
    }
    tracing::debug!(node = %other.node, channel = ?own.channel, protocol, "linked to a peer");
    Ok(pipe)
}

/// The listener's part, after it has read `other`.
pub(super) async fn as_listener(
    endpoint: &Endpoint,
    mut stream: Stream,
    other: &Greeting,
) -> Result<(Pipe, Evidence), Fault> {
    let own = Greeting::new(endpoint, other.channel, other.link)?;
    stream.write_all(&own.encode()).await?;
    let (protocol, credentials) = (own.agree(other)?, endpoint.credentials());
    let (pipe, session, chain) = if has_tls(&credentials, protocol) {
        let stream = BufReader::with_capacity(TLS_READ_BYTES, stream);
        let stream = credentials.acceptor.accept(stream).await?;
        let connection = stream.get_ref().1;
        let chain = connection.peer_certificates().unwrap_or(&[]).to_vec();
        let session = session_secret(connection)?;
        (Pipe::layered(stream), session, chain)
    } else {
        (Pipe::plain(stream), [0; 32], Vec::new())
    };
    let mut proofs = Vec::new();
    for _ in keys(&credentials, protocol) {
        proofs.push(pipe.read_array().await?);
    }
    let evidence = Evidence {
        protocol,
        signed: transcript(DIALLER, other, &own, session),
        proofs,
        chain,
        judged_by: credentials,
    };
    let Some(key) = evidence.shared_key() else {
        drop(pipe.write_all(&[0; PROOF_BYTES]).await);
        return Err(Fault::Token);
    };
    let proof = hmac::sign(key, &transcript(LISTENER, other, &own, session));
    pipe.write_all(proof.as_ref()).await?;
    Ok((pipe, evidence))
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
    use std::net::TcpListener;
    use std::os::fd::OwnedFd;
    use std::time::Instant;

    use futures_lite::future::zip;
    use millrace_runtime::uring::{PREEMPT_NEVER, UringHost};

    use super::super::credentials::Tokens;
    use super::super::socket;
    use super::*;

    fn credentials(current: &str, next: Option<&str>) -> Credentials {
        let tokens = Tokens {
            current: current.as_bytes(),
            undecoded: current.as_bytes(),
            next: next.map(str::as_bytes),
        };
        Credentials::new(Some(tokens), None).unwrap()
    }

    /// The dialler's end and the listener's.
    fn socket_pair() -> (Stream, Stream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialler = socket::dial(listener.local_addr().unwrap()).unwrap();
        (dialler, OwnedFd::from(listener.accept().unwrap().0).into())
    }

    /// What the dialler and the listener make of a handshake, whose bytes `between` passes on.
    fn shake(
        [diallers, listeners]: [Credentials; 2],
        between: impl AsyncFnOnce(Stream, Stream),
    ) -> [Result<(), String>; 2] {
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(async {
            let ((mut dialling, front), (back, mut listening)) = (socket_pair(), socket_pair());
            let host = Rc::new(UringHost::new(Instant::now()));
            let endpoint = Endpoint::new(host, NodeId(2), listeners);
            let dial = async {
                let own = greeting(1, PROTOCOL_MIN..=PROTOCOL_MAX);
                let (node, address) = (None, "127.0.0.1:1".into());
                dialling.write_all(&own.encode()).await?;
                as_dialler(&diallers, dialling, &own, &Peer { node, address }).await
            };
            let listen = async {
                let other = Greeting::read(&mut listening).await?;
                Ok(as_listener(&endpoint, listening, &other).await?.0)
            };
            let relay = async {
                between(front, back).await;
                std::future::pending().await
            };
            let (dialled, listened) = futures_lite::future::or(zip(dial, listen), relay).await;
            [dialled, listened].map(|outcome: Result<Pipe, Fault>| {
                let pipe = outcome.map_err(|fault| fault.to_string());
                pipe.map(|pipe| assert!(pipe.is_encrypted()))
            })
        })
    }

    async fn pass_on(front: Stream, back: Stream) {
        use futures_lite::io::copy;
        drop(zip(copy(&front, &back), copy(&back, &front)).await);
    }

    fn refused() -> [Result<(), String>; 2] {
        [(); 2].map(|()| Err(Fault::Token.to_string()))
    }

    #[test]
    fn two_nodes_link_exactly_when_they_have_a_token_in_common() {
        let tokens = ["a", "b", "c"].map(|letter| letter.repeat(16));
        let pairs = [
            (0, None),
            (0, Some(1)),
            (1, None),
            (1, Some(2)),
            (2, Some(0)),
        ];
        for ends in pairs.iter().flat_map(|a| pairs.map(|b| [*a, b])) {
            let [a, b] = ends.map(|(current, next)| [current, next.unwrap_or(current)]);
            let expected = match a.iter().any(|token| b.contains(token)) {
                true => [Ok(()), Ok(())],
                false => refused(),
            };
            let held = |(current, next): (usize, Option<usize>)| {
                credentials(&tokens[current], next.map(|next| &*tokens[next]))
            };
            assert_eq!(shake(ends.map(held), pass_on), expected, "{ends:?}");
        }
    }

    #[test]
    fn proofs_that_a_relay_carries_between_tls_sessions_of_its_own_are_refused() {
        let relay = async |mut front: Stream, mut back: Stream| {
            let own = credentials("a-token-that-no-node-has", None);
            let asked = Greeting::read(&mut front).await.unwrap();
            back.write_all(&asked.encode()).await.unwrap();
            let answered = Greeting::read(&mut back).await.unwrap();
            front.write_all(&answered.encode()).await.unwrap();
            let front = Pipe::layered(own.acceptor.accept(front).await.unwrap());
            let back = own.connector.connect("unnamed".try_into().unwrap(), back);
            let back = Pipe::layered(back.await.unwrap());
            let proofs: [u8; 2 * PROOF_BYTES] = front.read_array().await.unwrap();
            back.write_all(&proofs).await.unwrap();
            let proof: [u8; PROOF_BYTES] = back.read_array().await.unwrap();
            front.write_all(&proof).await.unwrap();
        };
        let nodes = [(); 2].map(|()| credentials("the-token-of-both-nodes", None));
        assert_eq!(shake(nodes, relay), refused());
    }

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
