//! A remoting client. It reads delivered messages with code of its own.

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use bytes::Buf;
pub use millrace_wire::rocketmq::Command;

use crate::support::{Broker, PATIENCE};

pub struct Remoting {
    pub stream: TcpStream,
    last_opaque: i32,
    /// Frames that came while another was awaited.
    early: VecDeque<Command>,
}

/// A send of `body` to one queue. A missing topic is made, with four queues.
pub fn send(topic: &str, queue: i32, body: &[u8], properties: &[(&str, &str)]) -> Command {
    (Command::request(310)
        .with("a", "producers")
        .with("b", topic))
    .with("c", "TBW102")
    .with("d", 4)
    .with("e", queue)
    .with("g", 1234)
    .with("i", joined(properties))
    .with_body(body.to_vec())
}

pub fn joined(properties: &[(&str, &str)]) -> String {
    let pairs = properties.iter();
    (pairs.map(|(name, value)| format!("{name}\x01{value}\x02"))).collect()
}

impl Remoting {
    #[track_caller]
    pub fn to(broker: &Broker) -> Self {
        Self::connect(broker.rocketmq_address())
    }

    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self {
            stream,
            last_opaque: 0,
            early: VecDeque::new(),
        }
    }

    /// Sends a request, and gives the number to wait for its reply by.
    #[track_caller]
    pub fn start(&mut self, request: Command) -> i32 {
        self.last_opaque += 1;
        let opaque = self.last_opaque;
        let frame = Command { opaque, ..request }.encode();
        self.stream.write_all(&frame).unwrap();
        opaque
    }

    /// `None` once the connection is closed.
    #[track_caller]
    pub fn read(&mut self) -> Option<Command> {
        let mut frame = vec![0; 4];
        if let Err(error) = self.stream.read_exact(&mut frame) {
            assert_ne!(
                error.kind(),
                std::io::ErrorKind::WouldBlock,
                "no frame came"
            );
            return None;
        }
        frame.resize(4 + (&frame[..]).get_u32() as usize, 0);
        self.stream.read_exact(&mut frame[4..]).unwrap();
        Some(Command::decode(&frame).unwrap())
    }

    #[track_caller]
    fn first(&mut self, is_wanted: impl Fn(&Command) -> bool) -> Command {
        loop {
            if let Some(at) = self.early.iter().position(&is_wanted) {
                return self.early.remove(at).unwrap();
            }
            let next = self.read().expect("the connection closed");
            self.early.push_back(next);
        }
    }

    #[track_caller]
    pub fn reply_to(&mut self, opaque: i32) -> Command {
        self.first(|frame| frame.is_reply() && frame.opaque == opaque)
    }

    /// The next request of the server's own with this code.
    #[track_caller]
    pub fn pushed(&mut self, code: i32) -> Command {
        self.first(|frame| !frame.is_reply() && frame.code == code)
    }

    #[track_caller]
    pub fn call(&mut self, request: Command) -> Command {
        let opaque = self.start(request);
        self.reply_to(opaque)
    }

    /// The reply, which must be a success.
    #[track_caller]
    pub fn ok(&mut self, request: Command) -> Command {
        let reply = self.call(request);
        assert_eq!(reply.code, 0, "{}", reply.remark);
        reply
    }

    /// The JSON body of a success.
    #[track_caller]
    pub fn json(&mut self, request: Command) -> serde_json::Value {
        serde_json::from_slice(&self.ok(request).body).unwrap()
    }
}

#[track_caller]
pub fn field<T: std::str::FromStr>(command: &Command, name: &str) -> T {
    let parsed = command.fields.get(name).and_then(|text| text.parse().ok());
    parsed.unwrap_or_else(|| panic!("no good {name} in {command:?}"))
}

/// The position in the `msgId` of a send's reply.
#[track_caller]
pub fn position_of(reply: &Command) -> u64 {
    let id: String = field(reply, "msgId");
    u64::from_str_radix(&id[id.len() - 16..], 16).unwrap()
}

/// A delivered message.
#[derive(Clone, Debug, PartialEq)]
pub struct Delivered {
    pub topic: String,
    pub queue: i32,
    pub offset: u64,
    pub position: u64,
    pub flag: i32,
    pub born_ms: i64,
    pub store_ms: i64,
    pub reconsume_times: i32,
    pub body: Vec<u8>,
    pub properties: BTreeMap<String, String>,
}

/// The messages in the body of a pull, a POP, a search or a check.
#[track_caller]
pub fn messages(command: &Command) -> Vec<Delivered> {
    let (mut rest, mut all) = (command.body.clone(), Vec::new());
    while rest.has_remaining() {
        let size = rest.get_u32() as usize;
        let mut own = rest.split_to(size - 4);
        assert_eq!(own.get_u32(), 0xDAA3_20A7);
        let (checksum, queue, flag) = (own.get_u32(), own.get_i32(), own.get_i32());
        let (offset, position, flags) = (own.get_u64(), own.get_u64(), own.get_i32());
        let [born_ms, store_ms] = [16, 32].map(|is_v6| {
            let time = own.get_i64();
            own.advance(if flags & is_v6 == 0 { 8 } else { 20 });
            time
        });
        let (reconsume_times, _) = (own.get_i32(), own.get_i64());
        let [mut body, topic, properties] = [4, 1, 2].map(|length_bytes| {
            let length = own.get_int(length_bytes);
            own.split_to(length.try_into().unwrap()).to_vec()
        });
        assert!(own.is_empty());
        let mut crc = flate2::Crc::new();
        crc.update(&body);
        assert_eq!(checksum, crc.sum() & 0x7FFF_FFFF);
        assert!(!body.is_empty(), "Java would read the body as null");
        if flags & 1 != 0 {
            let packed = std::mem::take(&mut body);
            (flate2::read::ZlibDecoder::new(&packed[..]).read_to_end(&mut body)).unwrap();
        }
        let properties = String::from_utf8(properties).unwrap();
        let pairs = (properties.split_terminator('\x02')).map(|it| it.split_once('\x01').unwrap());
        all.push(Delivered {
            topic: String::from_utf8(topic).unwrap(),
            queue,
            offset,
            position,
            flag,
            born_ms,
            store_ms,
            reconsume_times,
            body,
            properties: (pairs.map(|(name, value)| (name.into(), value.into()))).collect(),
        });
    }
    all
}
