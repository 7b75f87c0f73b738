//! A small gRPC client on `h2`, with no runtime. Its connection moves only while a test waits on it, so a
//! test that stops calling it is a frozen client.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use h2::client::{Connection, ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request};
pub use millrace_wire::rocketmq::grpc::*;
use prost::Message as Proto;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::support::Broker;

const PATIENCE: Duration = Duration::from_secs(30);

pub trait Transport: Read + Write {}

impl<T: Read + Write> Transport for T {}

struct Polled(Box<dyn Transport>);

fn polled<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        done => Poll::Ready(done),
    }
}

impl AsyncRead for Polled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        polled(self.0.read(buffer.initialize_unfilled())).map_ok(|bytes| buffer.advance(bytes))
    }
}

impl AsyncWrite for Polled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        polled(self.0.write(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        polled(self.0.flush())
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub struct Grpc {
    /// Sent with every call.
    pub metadata: Vec<(&'static str, String)>,
    requests: SendRequest<Bytes>,
    /// `None` once it has closed.
    connection: Option<Connection<Polled>>,
}

/// A call under way. Dropping it cancels it.
pub struct Stream {
    pub request: SendStream<Bytes>,
    response: ResponseFuture,
    body: Option<(HeaderMap, RecvStream)>,
    unread: BytesMut,
}

/// How a call ended.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    /// Its `grpc-status`.
    Status(u8),
    /// An HTTP status other than 200.
    Http(u16),
    /// The stream was reset, or the connection closed.
    Cut,
}

pub fn framed(message: &impl Proto) -> Bytes {
    let mut bytes = Vec::new();
    write_framed(message, &mut bytes);
    bytes.into()
}

/// Polls `future` until it is ready.
#[track_caller]
fn spin<T>(future: impl Future<Output = T>) -> T {
    let (mut future, began) = (pin!(future), Instant::now());
    loop {
        if let Poll::Ready(output) = (future.as_mut()).poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
        assert!(began.elapsed() < PATIENCE, "the broker did not answer");
        std::thread::sleep(Duration::from_micros(200));
    }
}

impl Grpc {
    #[track_caller]
    pub fn to(broker: &Broker) -> Self {
        Self::connect(broker.rocketmq_grpc_address())
    }

    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self::over(socket)
    }

    /// On a stream that does not block, such as TLS over such a socket.
    #[track_caller]
    pub fn over(transport: impl Transport + 'static) -> Self {
        let handshake = h2::client::handshake(Polled(Box::new(transport)));
        let (requests, connection) = spin(handshake).unwrap();
        Self {
            metadata: Vec::new(),
            requests,
            connection: Some(connection),
        }
    }

    /// Moves what can be moved now, and says whether the connection is still open.
    pub fn pump(&mut self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        (self.connection).take_if(|connection| Pin::new(connection).poll(cx).is_ready());
        self.connection.is_some()
    }

    #[track_caller]
    fn wait<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        spin(poll_fn(|cx| {
            self.pump();
            future.as_mut().poll(cx)
        }))
    }

    /// The head of a call, which a test may change.
    pub fn head(&self, method: &str) -> http::request::Builder {
        let head = Request::post(format!("http://broker{SERVICE_PATH}{method}"));
        let head = head.header("content-type", "application/grpc");
        (self.metadata.iter()).fold(head, |head, (name, value)| head.header(*name, value))
    }

    /// Begins a call, and sends nothing of its body.
    #[track_caller]
    pub fn open(&mut self, head: http::request::Builder) -> Stream {
        let ready = self.requests.clone().ready();
        let mut requests = self.wait(ready).unwrap();
        let (response, request) = (requests.send_request(head.body(()).unwrap(), false)).unwrap();
        self.pump();
        Stream {
            request,
            response,
            body: None,
            unread: BytesMut::new(),
        }
    }

    /// Begins a call whose whole request is these bytes.
    #[track_caller]
    pub fn start_raw(&mut self, head: http::request::Builder, body: impl Into<Bytes>) -> Stream {
        let mut stream = self.open(head);
        // The broker may have answered already.
        _ = stream.request.send_data(body.into(), true);
        self.pump();
        stream
    }

    #[track_caller]
    pub fn start(&mut self, method: &str, request: &impl Proto) -> Stream {
        self.start_raw(self.head(method), framed(request))
    }

    /// The next message of a reply, or how it ended.
    #[track_caller]
    pub fn next<R: Proto + Default>(&mut self, stream: &mut Stream) -> Result<R, End> {
        Ok(R::decode(self.next_bytes(stream)?).unwrap())
    }

    #[track_caller]
    pub fn next_bytes(&mut self, stream: &mut Stream) -> Result<Bytes, End> {
        if stream.body.is_none() {
            let response = self.wait(&mut stream.response).map_err(|_| End::Cut)?;
            let (head, body) = response.into_parts();
            if head.status != 200 {
                return Err(End::Http(head.status.as_u16()));
            }
            stream.body = Some((head.headers, body));
        }
        let ((headers, body), unread) = (stream.body.as_mut().unwrap(), &mut stream.unread);
        loop {
            if let Some(prefix) = unread.first_chunk().copied().map(Prefix::from)
                && unread.len() >= PREFIX_BYTES + prefix.bytes
            {
                unread.advance(PREFIX_BYTES);
                return Ok(unread.split_to(prefix.bytes).freeze());
            }
            let Some(piece) = self.wait(body.data()) else {
                assert!(unread.is_empty(), "the reply ended inside a message");
                let trailers = self.wait(body.trailers()).map_err(|_| End::Cut)?;
                let status = &trailers.as_ref().unwrap_or(headers)["grpc-status"];
                return Err(End::Status(status.to_str().unwrap().parse().unwrap()));
            };
            let piece = piece.map_err(|_| End::Cut)?;
            _ = body.flow_control().release_capacity(piece.len());
            unread.extend_from_slice(&piece);
        }
    }

    /// All the messages of a reply, unless gRPC's own status is not OK.
    #[track_caller]
    pub fn finish<R: Proto + Default>(&mut self, mut stream: Stream) -> Result<Vec<R>, End> {
        let mut all = Vec::new();
        loop {
            match self.next(&mut stream) {
                Ok(message) => all.push(message),
                Err(End::Status(0)) => return Ok(all),
                Err(end) => return Err(end),
            }
        }
    }

    /// The reply of a call that has one message each way.
    #[track_caller]
    pub fn call<R: Proto + Default>(&mut self, method: &str, request: &impl Proto) -> R {
        let stream = self.start(method, request);
        let mut replies = self.finish(stream).unwrap();
        assert_eq!(replies.len(), 1);
        replies.remove(0)
    }

    /// The status in the first message of any method's reply.
    #[track_caller]
    pub fn status(&mut self, method: &str, request: &impl Proto) -> Status {
        let stream = self.start(method, request);
        let mut replies: Vec<StatusResponse> = self.finish(stream).unwrap();
        replies.remove(0).status.unwrap()
    }

    /// Makes the topic, if it may.
    #[track_caller]
    pub fn route(&mut self, topic: &str) -> Vec<MessageQueue> {
        let topic = Some(topic.into());
        let reply: QueryRouteResponse = self.call("QueryRoute", &QueryRouteRequest { topic });
        assert_eq!(reply.status, Some(Status::ok()));
        reply.message_queues
    }

    #[track_caller]
    pub fn send(&mut self, message: Message) -> SendResultEntry {
        let mut reply: SendMessageResponse = self.call("SendMessage", &sending(&[message]));
        assert_eq!(reply.status, Some(Status::ok()));
        reply.entries.remove(0)
    }

    #[track_caller]
    pub fn receive(&mut self, request: &ReceiveMessageRequest) -> Vec<Message> {
        let stream = self.start("ReceiveMessage", request);
        self.received(stream)
    }

    /// The messages of a receive that has been started.
    #[track_caller]
    pub fn received(&mut self, stream: Stream) -> Vec<Message> {
        let replies: Vec<ReceiveMessageResponse> = self.finish(stream).unwrap();
        let statuses = Vec::from_iter(replies.iter().filter_map(|it| it.status.clone()));
        let messages = Vec::from_iter(replies.into_iter().filter_map(|it| it.message));
        let expected = match messages.is_empty() {
            true => Code::MessageNotFound,
            false => Code::Ok,
        };
        assert!(
            matches!(&statuses[..], [only] if only.code() == expected),
            "{statuses:?}"
        );
        messages
    }

    #[track_caller]
    pub fn ack(&mut self, receipt: &str) -> Code {
        self.status("AckMessage", &acking(&[receipt])).code()
    }

    /// Opens a Telemetry stream, and gives the answer to its settings.
    #[track_caller]
    pub fn telemetry(&mut self, settings: Settings) -> (Stream, TelemetryCommand) {
        let mut stream = self.open(self.head("Telemetry"));
        let command = TelemetryCommand {
            settings: Some(settings),
            ..TelemetryCommand::default()
        };
        _ = stream.request.send_data(framed(&command), false);
        let answer = self.next(&mut stream).unwrap();
        (stream, answer)
    }
}

pub fn message(topic: &str, body: impl AsRef<[u8]>) -> Message {
    message_with(topic, body, |_| {})
}

pub fn message_with(
    topic: &str,
    body: impl AsRef<[u8]>,
    adjust: impl FnOnce(&mut SystemProperties),
) -> Message {
    let mut system = SystemProperties {
        message_id: format!("01{:032X}", fastrand::u128(..)),
        ..SystemProperties::default()
    };
    adjust(&mut system);
    Message {
        topic: Some(topic.into()),
        system_properties: Some(system),
        body: Bytes::copy_from_slice(body.as_ref()),
        ..Message::default()
    }
}

pub fn sending(messages: &[Message]) -> SendMessageRequest {
    let messages = messages.iter().map(|it| it.encode_to_vec().into());
    SendMessageRequest {
        messages: messages.collect(),
    }
}

/// Up to 32 messages, for 30 s.
pub fn receiving(topic: &str, group: &str, wait_ms: i64) -> ReceiveMessageRequest {
    let topic = Some(topic.into());
    ReceiveMessageRequest {
        group: Some(group.into()),
        message_queue: Some(QueueOfTopic { topic }),
        batch_size: 32,
        invisible_duration: Some(Time::from_ms(30_000)),
        long_polling_timeout: Some(Time::from_ms(wait_ms)),
        ..ReceiveMessageRequest::default()
    }
}

pub fn acking(receipts: &[&str]) -> AckMessageRequest {
    let entry = |receipt: &&str| AckMessageEntry {
        receipt_handle: (*receipt).into(),
        ..AckMessageEntry::default()
    };
    AckMessageRequest {
        entries: receipts.iter().map(entry).collect(),
        ..AckMessageRequest::default()
    }
}

pub fn system(message: &Message) -> &SystemProperties {
    message.system_properties.as_ref().unwrap()
}

pub fn receipt(message: &Message) -> &str {
    system(message).receipt_handle()
}
