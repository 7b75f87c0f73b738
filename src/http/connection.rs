//! One HTTP connection, from its request to its close, and the routes. Nothing here blocks,
//! except `Question::answer`.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use millrace_shards::{Admission, Scraper, ScraperLogin};
use rustix::event::{PollFd, PollFlags};

use super::stream::Stream;

const REQUEST_BYTES_MAX: usize = 8 << 10;
const LIFETIME: Duration = Duration::from_secs(15);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const UNAUTHORIZED: &str = "401 Unauthorized";

/// Which listener a connection came to.
#[derive(Clone, Copy)]
pub(super) enum Service {
    Health,
    Metrics,
}

/// A request that only the shards can answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Question {
    Ready,
    Writable,
    Metrics { with_names: bool },
}

impl Question {
    pub fn answer(self, source: &dyn Source) -> Response {
        let verdict = |word, reasons: Vec<String>| match &reasons[..] {
            [] => Response::text("200 OK", word),
            _ => Response::text("503 Service Unavailable", &reasons.join("\n")),
        };
        match self {
            Self::Ready => verdict("ready", source.not_ready()),
            Self::Writable => verdict("writable", source.not_writable()),
            Self::Metrics { with_names } => match source.metrics(with_names) {
                Ok(text) => Response::new("200 OK", OPENMETRICS, &text),
                Err(_) => Response::text("500 Internal Server Error", "cannot encode the metrics"),
            },
        }
    }
}

pub(super) struct Response {
    bytes: Bytes,
    head_bytes: usize,
}

impl Response {
    fn new(status: &str, content_type: &str, body: &str) -> Self {
        let challenge = match status {
            UNAUTHORIZED => "WWW-Authenticate: Basic realm=\"millrace\", charset=\"UTF-8\"\r\n",
            _ => "",
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             {challenge}Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n",
            body.len()
        );
        Self {
            head_bytes: head.len(),
            bytes: (head + body).into(),
        }
    }

    fn text(status: &str, line: &str) -> Self {
        Self::new(status, "text/plain; charset=utf-8", &format!("{line}\n"))
    }
}

enum State {
    Reading(Vec<u8>),
    Admitting(Admitting),
    Waiting(Question),
    Asked,
    Writing(Bytes),
    /// Closing with unread input would reset the connection, and could lose the response.
    Draining,
}

pub(super) struct Connection {
    pub deadline: Instant,
    stream: Stream,
    peer: SocketAddr,
    service: Service,
    state: State,
    wants_body: bool,
}

impl Connection {
    pub fn new(stream: Stream, peer: SocketAddr, service: Service) -> Self {
        Self {
            deadline: Instant::now() + LIFETIME,
            stream,
            peer,
            service,
            state: State::Reading(Vec::new()),
            wants_body: true,
        }
    }

    /// What to poll for; `None` while it is the client that waits.
    pub fn interest(&self) -> Option<PollFd<'_>> {
        let flags = match self.state {
            State::Reading(_) if self.stream.has_unsent() => PollFlags::OUT,
            State::Reading(_) | State::Draining => PollFlags::IN,
            State::Writing(_) => PollFlags::OUT,
            State::Admitting(_) | State::Waiting(_) | State::Asked => return None,
        };
        Some(PollFd::new(&self.stream.socket, flags))
    }

    pub fn awaits_answer(&self) -> bool {
        matches!(self.state, State::Waiting(_) | State::Asked)
    }

    pub fn question(&self) -> Option<Question> {
        match self.state {
            State::Waiting(question) => Some(question),
            _ => None,
        }
    }

    pub fn mark_asked(&mut self, question: Question) {
        if self.question() == Some(question) {
            self.state = State::Asked;
        }
    }

    pub fn answer_if_asked(&mut self, response: &Response) {
        if matches!(self.state, State::Asked) {
            self.respond(response);
        }
    }

    /// Makes one read or write. Returns whether to keep the connection.
    pub fn advance(&mut self, source: &dyn Source, waker: &Waker) -> bool {
        let is_open = self.try_advance(source).unwrap_or_else(|error| {
            matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            )
        });
        if let State::Admitting(admitting) = &mut self.state
            && let Poll::Ready(admission) = admitting.as_mut().poll(&mut Context::from_waker(waker))
        {
            self.admit(admission);
        }
        is_open
    }

    fn admit(&mut self, admission: Option<Admission>) {
        let ask = |with_names| State::Waiting(Question::Metrics { with_names });
        match admission {
            Some(Admission::Everything) => self.state = ask(true),
            Some(Admission::WithoutNames) => self.state = ask(false),
            Some(Admission::LoginRequired) => {
                self.say(UNAUTHORIZED, "log in with the name and the token of a user")
            }
            Some(Admission::Forbidden) => {
                self.say("403 Forbidden", "this user may not describe the cluster")
            }
            None => self.say("503 Service Unavailable", "shard 0 does not answer"),
        }
    }

    fn try_advance(&mut self, source: &dyn Source) -> io::Result<bool> {
        let mut buffer = [0; REQUEST_BYTES_MAX];
        match &mut self.state {
            State::Reading(request) => {
                let count = self.stream.read(&mut buffer[request.len()..])?;
                request.extend_from_slice(&buffer[request.len()..][..count]);
                let request = std::mem::take(request);
                self.route(request, source);
                return Ok(count > 0);
            }
            State::Writing(rest) => {
                if !rest.is_empty() {
                    rest.advance(self.stream.write(rest)?);
                }
                if rest.is_empty() {
                    self.stream.finish()?;
                    self.state = State::Draining;
                }
            }
            State::Draining => return Ok(self.stream.socket.read(&mut buffer)? > 0),
            State::Admitting(_) | State::Waiting(_) | State::Asked => {}
        }
        Ok(true)
    }

    fn route(&mut self, bytes: Vec<u8>, source: &dyn Source) {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes) {
            Ok(httparse::Status::Complete(_)) => {}
            Ok(httparse::Status::Partial) if bytes.len() < REQUEST_BYTES_MAX => {
                self.state = State::Reading(bytes);
                return;
            }
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                return self.say(
                    "431 Request Header Fields Too Large",
                    "the request is too large",
                );
            }
            Err(_) => return self.say("400 Bad Request", "this port speaks HTTP/1.1"),
        }
        self.wants_body = request.method != Some("HEAD");
        if !matches!(request.method, Some("GET" | "HEAD")) {
            return self.say("405 Method Not Allowed", "use GET");
        }
        let path = request.path.and_then(|target| target.split('?').next());
        match (self.service, path.unwrap_or_default()) {
            (Service::Health, "/live") => self.say("200 OK", "live"),
            (Service::Health, "/ready") => self.state = State::Waiting(Question::Ready),
            (Service::Health, "/writable") => self.state = State::Waiting(Question::Writable),
            (Service::Health, _) => self.say("404 Not Found", "try /live, /ready or /writable"),
            (Service::Metrics, "/metrics") if self.peer.ip().to_canonical().is_loopback() => {
                self.admit(Some(Admission::Everything));
            }
            (Service::Metrics, "/metrics") => {
                self.state = State::Admitting(source.admit(Scraper {
                    peer: self.peer,
                    has_tls: self.stream.has_tls(),
                    login: basic_login(request.headers),
                }));
            }
            (Service::Metrics, _) => self.say("404 Not Found", "try /metrics"),
        }
    }

    fn say(&mut self, status: &str, line: &str) {
        self.respond(&Response::text(status, line));
    }

    fn respond(&mut self, response: &Response) {
        let end = if self.wants_body {
            response.bytes.len()
        } else {
            response.head_bytes
        };
        self.state = State::Writing(response.bytes.slice(..end));
    }
}

/// The user and the token of HTTP's basic authentication. A header of any other form is no login.
pub(super) fn basic_login(headers: &[httparse::Header<'_>]) -> Option<ScraperLogin> {
    let header = (headers.iter()).find(|it| it.name.eq_ignore_ascii_case("authorization"))?;
    let (scheme, encoded) = str::from_utf8(header.value).ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    let colon = decoded.iter().position(|byte| *byte == b':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| ScraperLogin {
        name: decoded[..colon].into(),
        token: decoded[colon + 1..].into(),
    })
}

/// Gives `None` if no shard can decide.
pub(crate) type Admitting = Pin<Box<dyn Future<Output = Option<Admission>> + Send>>;

/// What the server reports on. Each call but `admit` may block for a bounded time.
pub(crate) trait Source: Send + Sync + 'static {
    fn not_ready(&self) -> Vec<String>;
    fn not_writable(&self) -> Vec<String>;
    fn admit(&self, scraper: Scraper) -> Admitting;
    fn metrics(&self, with_names: bool) -> Result<String, std::fmt::Error>;
}
