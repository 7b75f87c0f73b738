//! One HTTP connection, from its request to its close, and the routes. Nothing here blocks,
//! except `Question::answer`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use rustix::event::{PollFd, PollFlags};

const REQUEST_BYTES_MAX: usize = 8 << 10;
const LIFETIME: Duration = Duration::from_secs(15);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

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
    Metrics,
}

impl Question {
    pub fn answer(self, source: &impl Source) -> Response {
        let verdict = |word, reasons: Vec<String>| match &reasons[..] {
            [] => Response::text("200 OK", word),
            _ => Response::text("503 Service Unavailable", &reasons.join("\n")),
        };
        match self {
            Self::Ready => verdict("ready", source.not_ready()),
            Self::Writable => verdict("writable", source.not_writable()),
            Self::Metrics => match source.metrics() {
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
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n",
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
    Waiting(Question),
    Asked,
    Writing(Bytes),
    /// Closing with unread input would reset the connection, and could lose the response.
    Draining,
}

pub(super) struct Connection {
    pub deadline: Instant,
    stream: TcpStream,
    service: Service,
    state: State,
    wants_body: bool,
}

impl Connection {
    pub fn new(stream: TcpStream, service: Service) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            deadline: Instant::now() + LIFETIME,
            stream,
            service,
            state: State::Reading(Vec::new()),
            wants_body: true,
        })
    }

    /// What to poll for; `None` while it is the client that waits.
    pub fn interest(&self) -> Option<PollFd<'_>> {
        match self.state {
            State::Reading(_) | State::Draining => Some(PollFd::new(&self.stream, PollFlags::IN)),
            State::Writing(_) => Some(PollFd::new(&self.stream, PollFlags::OUT)),
            State::Waiting(_) | State::Asked => None,
        }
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
    pub fn advance(&mut self) -> bool {
        self.try_advance().unwrap_or_else(|error| {
            matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            )
        })
    }

    fn try_advance(&mut self) -> io::Result<bool> {
        let mut buffer = [0; REQUEST_BYTES_MAX];
        match &mut self.state {
            State::Reading(request) => {
                let count = self.stream.read(&mut buffer[request.len()..])?;
                request.extend_from_slice(&buffer[request.len()..][..count]);
                let request = std::mem::take(request);
                self.route(request);
                return Ok(count > 0);
            }
            State::Writing(rest) => {
                rest.advance(self.stream.write(rest)?);
                if rest.is_empty() {
                    self.stream.shutdown(Shutdown::Write)?;
                    self.state = State::Draining;
                }
            }
            State::Draining => return Ok(self.stream.read(&mut buffer)? > 0),
            State::Waiting(_) | State::Asked => {}
        }
        Ok(true)
    }

    fn route(&mut self, bytes: Vec<u8>) {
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
            (Service::Metrics, "/metrics") => self.state = State::Waiting(Question::Metrics),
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

/// What the server reports on. Each call may block for a bounded time.
pub(crate) trait Source: Send + Sync + 'static {
    fn not_ready(&self) -> Vec<String>;
    fn not_writable(&self) -> Vec<String>;
    fn metrics(&self) -> Result<String, std::fmt::Error>;
}
