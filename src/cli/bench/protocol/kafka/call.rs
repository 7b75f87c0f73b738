//! Kafka's framing, version negotiation, error codes, its login, and one blocking request.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use millrace_wire::kafka::LENGTH_BYTES;

use crate::cli::bench::args::Plan;
use crate::cli::bench::error::BenchError;
use crate::cli::bench::protocol::traits::bad_reply;
use crate::cli::bench::socket::{BROKER_TIMEOUT, Socket};

const REPLY_BYTES_MAX: usize = 256 << 20;

/// Why one attempt failed.
pub(super) enum Failure {
    Refused(ResponseError, Option<String>),
    Other(BenchError),
}

impl Failure {
    pub(super) fn is_retriable(&self) -> bool {
        matches!(self, Self::Refused(error, _) if error.is_retriable())
    }
}

impl From<BenchError> for Failure {
    fn from(error: BenchError) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for BenchError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(error, None) => Self::Refused(error.to_string()),
            Failure::Refused(error, Some(why)) => Self::Refused(format!("{error}: {why:?}")),
            Failure::Other(error) => error,
        }
    }
}

pub(super) fn check(error_code: i16, message: Option<&str>) -> Result<(), Failure> {
    ResponseError::try_from_code(error_code).map_or(Ok(()), |error| {
        Err(Failure::Refused(error, message.map(str::to_owned)))
    })
}

/// What a broker answered to ApiVersions.
pub(super) struct Versions(Vec<ApiVersion>);

impl Versions {
    /// Asks in version 0, which every broker takes.
    pub(super) fn ask(plan: &Plan, server: SocketAddr) -> Result<Self, BenchError> {
        let reply = exchange(
            &mut Socket::dial(plan, server)?,
            0,
            &ApiVersionsRequest::default(),
        )?;
        check(reply.error_code, None)?;
        Ok(Self(reply.api_keys))
    }

    /// The newest of `ours` that the broker has.
    pub(super) fn pick<R: Request>(&self, ours: RangeInclusive<i16>) -> Result<i16, BenchError> {
        debug_assert!(*ours.end() <= R::VERSIONS.max, "the codec lacks it");
        (self.0.iter().filter(|api| api.api_key == R::KEY))
            .map(|api| (api.min_version, api.max_version.min(*ours.end())))
            .find(|(oldest, newest)| oldest <= newest && ours.contains(newest))
            .map(|(_, newest)| newest)
            .ok_or_else(|| {
                let api = ApiKey::try_from(R::KEY).expect("the codec knows its own keys");
                BenchError::Refused(format!("it has no version of {api:?} in {ours:?}"))
            })
    }
}

pub(super) fn frame_bytes(bytes: &[u8]) -> Result<Option<usize>, BenchError> {
    let length = bytes.first_chunk().map(|it| u32::from_be_bytes(*it));
    match length.map(|length| length as usize) {
        Some(length) if !(4..=REPLY_BYTES_MAX).contains(&length) => Err(bad_reply(format!(
            "it claims {length} bytes; is this a Kafka port?"
        ))),
        length => Ok(length.map(|length| LENGTH_BYTES + length)),
    }
}

pub(super) fn set_length(frame: &mut [u8]) {
    let (length, rest) = frame.split_at_mut(LENGTH_BYTES);
    length.copy_from_slice(&(rest.len() as u32).to_be_bytes());
}

/// A whole frame, with correlation id 0.
pub(super) fn encode<R: Request>(version: i16, request: &R) -> Result<Vec<u8>, BenchError> {
    let mut frame = vec![0; LENGTH_BYTES];
    RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_client_id(Some("bench".into()))
        .encode(&mut frame, R::header_version(version))
        .and_then(|()| request.encode(&mut frame, version))
        .map_err(|error| BenchError::Flags(format!("the request cannot be encoded: {error}")))?;
    set_length(&mut frame);
    Ok(frame)
}

pub(super) fn decode<R: Request>(version: i16, frame: &[u8]) -> Result<R::Response, BenchError> {
    let mut rest = &frame[LENGTH_BYTES..];
    ResponseHeader::decode(&mut rest, R::Response::header_version(version))
        .and_then(|_| R::Response::decode(&mut rest, version))
        .map_err(bad_reply)
}

/// A connection that has logged in, if the plan has credentials or a JWT.
pub(super) fn connect(plan: &Plan, server: SocketAddr) -> Result<Socket, BenchError> {
    let mut socket = Socket::dial(plan, server)?;
    let (mechanism, proof) = match (&plan.access.credentials, &plan.access.jwt) {
        (Some(it), _) => ("PLAIN", format!("\0{}\0{}", it.user, it.token)),
        (_, Some(jwt)) => (
            "OAUTHBEARER",
            format!(
                "n,,\x01auth=Bearer {}\x01\x01",
                jwt.current()
                    .map_err(|it| BenchError::Flags(it.to_string()))?
            ),
        ),
        _ => return Ok(socket),
    };
    let choice = SaslHandshakeRequest::default().with_mechanism(mechanism.into());
    check(exchange(&mut socket, 1, &choice)?.error_code, None)?;
    let login = SaslAuthenticateRequest::default().with_auth_bytes(proof.into());
    let mut reply = exchange(&mut socket, 0, &login)?;
    // A refused JWT gets a status first, and its cause once that is acknowledged.
    if !reply.auth_bytes.is_empty() {
        reply = exchange(&mut socket, 0, &login.with_auth_bytes("\x01".into()))?;
    }
    check(reply.error_code, reply.error_message.as_deref())?;
    Ok(socket)
}

pub(super) fn exchange<R: Request>(
    stream: &mut Socket,
    version: i16,
    request: &R,
) -> Result<R::Response, BenchError> {
    let peer = stream
        .tcp
        .peer_addr()
        .map_or("the broker".into(), |it| it.to_string());
    let failed = || BenchError::io(format!("speak Kafka's protocol to {peer}"));
    let mut reply = vec![0; LENGTH_BYTES];
    (stream.write_all(&encode(version, request)?))
        .and_then(|()| stream.read_exact(&mut reply))
        .map_err(failed())?;
    reply.resize(frame_bytes(&reply)?.expect("the length is whole"), 0);
    stream
        .read_exact(&mut reply[LENGTH_BYTES..])
        .map_err(failed())?;
    decode::<R>(version, &reply)
}

/// How long a broker may take over a request. It answers before the load generator gives up.
pub(super) const TIMEOUT_MS: i32 = BROKER_TIMEOUT.as_millis() as i32 / 2;

pub(super) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub(super) fn only<T>(topics: &[T]) -> Result<&T, BenchError> {
    match topics {
        [topic] => Ok(topic),
        _ => Err(bad_reply("it is not about the one topic that was named")),
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{FetchRequest, ProduceRequest};

    use super::*;

    #[test]
    fn the_newest_common_version_is_picked_and_none_is_an_error() {
        let produce = ApiVersion::default()
            .with_api_key(ProduceRequest::KEY)
            .with_min_version(5)
            .with_max_version(9);
        let versions = Versions(vec![produce]);
        let pick = |ours| versions.pick::<ProduceRequest>(ours).ok();
        assert_eq!(
            [pick(3..=11), pick(3..=7), pick(3..=4), pick(10..=11)],
            [Some(9), Some(7), None, None]
        );
        let missing = versions.pick::<FetchRequest>(4..=11).unwrap_err();
        assert!(missing.to_string().contains("Fetch"), "{missing}");
    }
}
