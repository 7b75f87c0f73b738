//! A blocking Wire v2 client. Requests are written as the stock clients take them: `topic=t a=b`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::frame::{self, Codec, Frame};
use super::payload::request_line;
use super::{Batch, PATIENCE, Record, WireError};

/// Command ids.
pub mod command {
    pub const AUTH: u16 = 1;
    pub const CREATE: u16 = 2;
    pub const ALTER_TOPIC_CONFIG: u16 = 3;
    pub const DELETE: u16 = 4;
    pub const TRUNCATE: u16 = 5;
    pub const LIST: u16 = 6;
    pub const LIST_CLUSTER: u16 = 7;
    pub const CLUSTER_STATUS: u16 = 8;
    pub const ELECT_LEADER: u16 = 9;
    pub const PUBLISH: u16 = 10;
    pub const CONSUME: u16 = 11;
    pub const STREAM: u16 = 12;
    pub const HELP: u16 = 13;
    pub const HEARTBEAT: u16 = 14;
    pub const JOIN_GROUP: u16 = 15;
    pub const SYNC_GROUP: u16 = 16;
    pub const LEAVE_GROUP: u16 = 17;
    pub const COMMIT_OFFSET: u16 = 18;
    pub const BATCH_COMMIT: u16 = 19;
    pub const REGISTER_GROUP: u16 = 20;
    pub const GROUP_STATUS: u16 = 21;
    pub const FETCH_OFFSET: u16 = 22;
    pub const LIST_GROUPS: u16 = 23;
    pub const LIST_OFFSETS: u16 = 24;
    pub const DESCRIBE: u16 = 25;
    pub const FIND_COORDINATOR: u16 = 42;
    pub const METADATA: u16 = 44;
    pub const NEGOTIATE: u16 = 46;
    pub const EXIT: u16 = 47;
    pub const BROWSE_MESSAGES: u16 = 55;
    pub const REASSIGN_PARTITION: u16 = 57;
    pub const TRUNCATE_INSTANCE: u16 = 61;
    pub const CREATE_TOPIC: u16 = 0x4002;
    pub const ALTER_TOPIC: u16 = 0x4003;
    pub const DESCRIBE_TOPIC: u16 = 0x4004;
}

/// An `OK name=value ...` reply. Index it by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fields {
    pub line: String,
    values: BTreeMap<String, String>,
}

impl Fields {
    #[track_caller]
    pub fn parse(line: String) -> Self {
        assert!(line == "OK" || line.starts_with("OK "), "{line}");
        let pairs = line.split(' ').filter_map(|word| word.split_once('='));
        Self {
            values: pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            line,
        }
    }

    /// Asserts each `name=value` of `expected`. Further fields may exist.
    #[track_caller]
    pub fn assert_has(&self, expected: &str) {
        for (name, value) in expected
            .split_whitespace()
            .map(|word| word.split_once('=').unwrap())
        {
            assert_eq!(&self[name], value, "{name} in {}", self.line);
        }
    }
}

impl std::ops::Index<&str> for Fields {
    type Output = str;

    #[track_caller]
    fn index(&self, name: &str) -> &str {
        self.values
            .get(name)
            .unwrap_or_else(|| panic!("no {name} in {}", self.line))
    }
}

pub struct Client {
    pub stream: TcpStream,
    pub codec: Codec,
    last_id: u64,
}

impl Client {
    /// A connection on which nothing has been sent.
    pub fn raw(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        Self::unopened(stream)
    }

    fn unopened(stream: TcpStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self {
            stream,
            codec: Codec::None,
            last_id: 0,
        })
    }

    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self::try_connect(address, Codec::None).unwrap()
    }

    /// Connects and negotiates `codec`, which the broker must accept.
    pub fn try_connect(address: SocketAddr, codec: Codec) -> io::Result<Self> {
        Self::over(Self::raw(address)?.stream, codec)
    }

    /// Negotiates `codec` on a new connection.
    pub fn over(stream: TcpStream, codec: Codec) -> io::Result<Self> {
        let mut client = Self::unopened(stream)?;
        client
            .stream
            .write_all(&Frame::negotiation(2, 2, &[codec.id()]).encode(Codec::None))?;
        let reply = client.try_receive()?;
        assert_eq!(
            (reply.kind, reply.status),
            (frame::NEGOTIATION_RESPONSE, frame::OK)
        );
        assert_eq!(reply.payload, [0, 2, codec.id()]);
        Ok(Self { codec, ..client })
    }

    /// Sends a request without waiting, and returns its id.
    pub fn try_send(&mut self, command: u16, payload: Vec<u8>) -> io::Result<u64> {
        self.last_id += 1;
        self.stream
            .write_all(&Frame::request(command, self.last_id, payload).encode(self.codec))?;
        Ok(self.last_id)
    }

    #[track_caller]
    pub fn send(&mut self, command: u16, line: &str) -> u64 {
        self.try_send(command, request_line(line)).unwrap()
    }

    #[track_caller]
    pub fn send_batch(&mut self, batch: &Batch) -> u64 {
        self.try_send(command::PUBLISH, batch.encode()).unwrap()
    }

    pub fn try_receive(&mut self) -> io::Result<Frame> {
        Frame::read(&mut self.stream, self.codec)
    }

    #[track_caller]
    pub fn receive(&mut self) -> Frame {
        self.try_receive().expect("a frame")
    }

    /// Asserts that the broker closes the connection, having sent nothing more.
    #[track_caller]
    pub fn assert_closed(&mut self, why: &str) {
        match self.stream.read(&mut [0]) {
            Ok(0) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
            other => panic!("{why}: expected the connection to close, got {other:?}"),
        }
    }

    /// Asserts that the next frame answers a new request: nothing else was on its way.
    #[track_caller]
    pub fn assert_usable(&mut self) {
        self.ok(command::HELP, "");
    }

    /// The records of the next frame, which must be a batch.
    #[track_caller]
    pub fn receive_records(&mut self) -> Vec<Record> {
        Batch::decode(&self.receive().outcome().unwrap()).records
    }

    /// Opens a STREAM, and returns its first frame, which shows that the broker has taken it up.
    #[track_caller]
    pub fn open_stream(&mut self, line: &str) -> Frame {
        self.send(command::STREAM, line);
        self.stream_frame()
    }

    #[track_caller]
    pub fn stream_frame(&mut self) -> Frame {
        let frame = self.receive();
        assert_eq!(
            (frame.kind, frame.command, frame.id),
            (frame::STREAM, command::STREAM, self.last_id)
        );
        frame
    }

    /// The next frame of a stream that is not a keepalive.
    #[track_caller]
    pub fn stream_event(&mut self) -> Frame {
        super::wait_for("more than keepalives", || {
            Some(self.stream_frame()).filter(|frame| !frame.payload.is_empty())
        })
    }

    /// The text of a stream's end frame, which must come next and be followed by the close.
    #[track_caller]
    pub fn stream_end(&mut self) -> String {
        let frame = self.stream_event();
        assert_eq!(frame.status, frame::STREAM_END);
        self.assert_closed("after the end frame");
        String::from_utf8(frame.payload).unwrap()
    }

    /// One request and its one response.
    #[track_caller]
    pub fn call(&mut self, command: u16, payload: Vec<u8>) -> Result<Vec<u8>, WireError> {
        let id = self.try_send(command, payload).unwrap();
        let reply = self.receive();
        assert_eq!(
            (reply.kind, reply.command, reply.id),
            (frame::RESPONSE, command, id)
        );
        reply.outcome()
    }

    #[track_caller]
    pub fn ok(&mut self, command: u16, line: &str) -> Fields {
        Fields::parse(
            String::from_utf8(self.call(command, request_line(line)).expect(line)).unwrap(),
        )
    }

    #[track_caller]
    pub fn json(&mut self, command: u16, line: &str) -> Value {
        serde_json::from_slice(&self.call(command, request_line(line)).expect(line)).unwrap()
    }

    #[track_caller]
    pub fn error(&mut self, command: u16, line: &str) -> WireError {
        let outcome = self.call(command, request_line(line));
        outcome
            .map(|reply| String::from_utf8_lossy(&reply).into_owned())
            .expect_err(line)
    }

    #[track_caller]
    pub fn create(&mut self, topic: &str, partitions: i32) {
        self.ok(
            command::CREATE,
            &format!("topic={topic} partitions={partitions}"),
        );
    }

    /// Creates a topic with `settings`, written as `name=value name=value`.
    #[track_caller]
    pub fn create_with(&mut self, topic: &str, partitions: i32, settings: &str) {
        let pairs = settings
            .split_whitespace()
            .map(|word| word.split_once('=').unwrap());
        let settings = serde_json::to_string(&pairs.collect::<BTreeMap<_, _>>()).unwrap();
        self.json(
            command::CREATE_TOPIC,
            &format!("topic={topic} partitions={partitions} settings={settings}"),
        );
    }

    /// The acknowledgement, as JSON.
    #[track_caller]
    pub fn try_publish(&mut self, batch: &Batch) -> Result<Value, WireError> {
        let reply = self.call(command::PUBLISH, batch.encode())?;
        Ok(serde_json::from_slice(&reply).unwrap())
    }

    /// The last record's offset.
    #[track_caller]
    pub fn publish(&mut self, batch: &Batch) -> u64 {
        self.try_publish(batch).unwrap()["last_offset"]
            .as_u64()
            .unwrap()
    }

    /// One CONSUME. `line` has all its fields but `member`.
    #[track_caller]
    pub fn consume(&mut self, line: &str) -> Vec<Record> {
        let reply = self.call(command::CONSUME, request_line(&format!("member=m {line}")));
        Batch::decode(&reply.expect(line)).records
    }

    /// A partition's earliest offset and readable end.
    #[track_caller]
    pub fn offsets(&mut self, topic: &str, partition: i32) -> std::ops::Range<u64> {
        let reply = self.ok(
            command::LIST_OFFSETS,
            &format!("topic={topic} partition={partition}"),
        );
        let part = |name| {
            reply["offsets"]
                .split(':')
                .find_map(|part| part.strip_prefix(name)?.parse().ok())
        };
        part("earliest=").unwrap()..part("latest=").unwrap()
    }

    /// Every readable record of a partition.
    #[track_caller]
    pub fn read_all(&mut self, topic: &str, partition: i32) -> Vec<Record> {
        let mut records: Vec<Record> = Vec::new();
        let mut next = self.offsets(topic, partition).start;
        loop {
            let page = self.consume(&format!(
                "topic={topic} partition={partition} offset={next}"
            ));
            if page.is_empty() {
                return records;
            }
            for record in page {
                assert!(
                    record.offset >= next,
                    "offset {} came after {next}",
                    record.offset
                );
                next = record.offset + 1;
                records.push(record);
            }
        }
    }

    /// The values of [`Client::read_all`], as text.
    #[track_caller]
    pub fn read_text(&mut self, topic: &str, partition: i32) -> Vec<String> {
        let records = self.read_all(topic, partition).into_iter();
        records
            .map(|record| String::from_utf8(record.value).unwrap())
            .collect()
    }
}
