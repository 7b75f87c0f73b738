//! gRPC's messages, headers and trailers on one HTTP/2 stream.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use millrace_runtime::Permit;
use millrace_wire::rocketmq::grpc::{Code, Prefix, RpcStatus, Status};

use super::status::Failure;
use crate::connection::http2::{Cut, Incoming, Outgoing};

pub(super) const GRPC: &str = "application/grpc";
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// The next message. If it `is_last`, the request must end with it.
pub(super) async fn read(
    incoming: &mut Incoming,
    bytes_max: usize,
    is_last: bool,
) -> Result<(Bytes, Permit), Failure> {
    let prefix = Prefix::from(incoming.read_prefix().await?);
    if prefix.is_compressed {
        let text = "gRPC's own compression is not supported";
        return Err(Failure::Rpc(RpcStatus::Unimplemented, text));
    }
    if prefix.bytes > bytes_max {
        let text = format!("a request of this method has at most {bytes_max} bytes");
        return Err(Status::new(Code::PayloadTooLarge, text).into());
    }
    Ok(incoming.read_message(prefix.bytes, is_last).await?)
}

fn head() -> Response<()> {
    let mut head = Response::new(());
    (head.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    head
}

/// Sends the headers, unless they have been.
pub(super) fn begin(outgoing: &mut Outgoing) -> Result<(), Cut> {
    match outgoing.has_begun() {
        true => Ok(()),
        false => outgoing.begin(head()),
    }
}

pub(super) fn end(outgoing: Outgoing, status: RpcStatus, text: &'static str) {
    let add_status = |headers: &mut HeaderMap| {
        headers.insert(STATUS, (status as u16).into());
        if !text.is_empty() {
            headers.insert(MESSAGE, HeaderValue::from_static(text));
        }
    };
    if outgoing.has_begun() {
        let mut trailers = HeaderMap::new();
        add_status(&mut trailers);
        return outgoing.end(trailers);
    }
    let mut head = head();
    add_status(head.headers_mut());
    outgoing.end_with_head(head);
}
