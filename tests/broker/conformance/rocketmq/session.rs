//! A signed connection, over either of RocketMQ's protocols.

use bytes::Bytes;
use prost::Message as _;

use super::super::case::Code;
use super::super::deployment::Protocol;
use crate::rocketmq::client::{Command, Remoting};
use crate::rocketmq::grpc_client::{self as grpc, Grpc, StatusResponse};
use crate::rocketmq::signing::Keys;
use crate::support::Broker;

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Remoting(Command),
    /// A method, and its one message.
    Grpc(&'static str, Bytes),
}

impl From<Command> for Request {
    fn from(command: Command) -> Self {
        Self::Remoting(command)
    }
}

impl Request {
    pub fn grpc(method: &'static str, message: impl prost::Message) -> Self {
        Self::Grpc(method, message.encode_to_vec().into())
    }

    /// Its code, or its method.
    pub fn kind(&self) -> String {
        match self {
            Self::Remoting(command) => command.code.to_string(),
            Self::Grpc(method, _) => (*method).into(),
        }
    }
}

#[derive(Debug)]
pub struct Answer {
    /// Remoting's result, or the status in a gRPC reply.
    pub code: i32,
    /// All else that it says.
    pub text: String,
    /// gRPC's first message, or remoting's body.
    pub body: Bytes,
    /// Remoting's whole reply.
    pub reply: Command,
}

impl Answer {
    /// Whether it is for lack of a login or a right.
    pub fn is_denial(&self) -> bool {
        let grpc = [grpc::Code::Unauthorized, grpc::Code::Forbidden].map(i32::from);
        self.code == 16 || grpc.contains(&self.code)
    }

    pub fn outcome(self) -> Result<Self, Code> {
        match self.code == 0 || self.code == i32::from(grpc::Code::Ok) {
            true => Ok(self),
            false => Err(self.code.into()),
        }
    }
}

pub enum Session {
    Remoting(Remoting, Option<Keys>),
    Grpc(Box<Grpc>),
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

impl Session {
    pub fn open(broker: &Broker, protocol: Protocol, user: Option<&str>) -> Self {
        let keys = user.map(Keys::of);
        if protocol == Protocol::RocketMq {
            return Self::Remoting(Remoting::to(broker), keys);
        }
        let mut client = Box::new(Grpc::to(broker));
        client.metadata.extend(keys.iter().flat_map(Keys::metadata));
        Self::Grpc(client)
    }

    /// Sends a request, and gives what waits for its answer.
    #[track_caller]
    pub fn start(&mut self, request: Request) -> Box<dyn FnOnce(&mut Self) -> Answer> {
        match (self, request) {
            (Self::Remoting(client, keys), Request::Remoting(command)) => {
                let opaque = client.start(keys.iter().fold(command, |it, keys| keys.sign(it)));
                Box::new(move |session| session.reply_to(opaque))
            }
            (Self::Grpc(client), Request::Grpc(method, message)) => {
                let stream = client.start_raw(client.head(method), framed(&message));
                Box::new(move |session| session.finish(method, stream))
            }
            (_, request) => panic!("{request:?} is of the other protocol"),
        }
    }

    #[track_caller]
    pub fn call(&mut self, request: impl Into<Request>) -> Answer {
        self.start(request.into())(self)
    }

    #[track_caller]
    pub fn ok(&mut self, request: impl Into<Request>) -> Answer {
        let answer = self.call(request);
        let text = answer.text.clone();
        answer.outcome().expect(&text)
    }

    fn reply_to(&mut self, opaque: i32) -> Answer {
        let Self::Remoting(client, _) = self else {
            unreachable!()
        };
        let reply = client.reply_to(opaque);
        let fields = Vec::from_iter(reply.fields.iter());
        let body = String::from_utf8_lossy(&reply.body);
        Answer {
            code: reply.code,
            text: format!("{} {} {fields:?} {body}", reply.code, reply.remark),
            body: reply.body.clone(),
            reply,
        }
    }

    fn finish(&mut self, method: &str, mut stream: grpc::Stream) -> Answer {
        let Self::Grpc(client) = self else {
            unreachable!()
        };
        let messages = Vec::from_iter(std::iter::from_fn(|| client.next_bytes(&mut stream).ok()));
        let status = |message: &Bytes| StatusResponse::decode(message.clone()).ok()?.status;
        let status = messages.iter().find_map(status).expect("a status");
        let rest = match status.code() {
            grpc::Code::Ok if method == "Telemetry" => {
                format!("{:?}", grpc::TelemetryCommand::decode(messages[0].clone()))
            }
            grpc::Code::Ok => String::from_utf8_lossy(&messages.concat()).into(),
            // Its bytes have the length of the text.
            _ => String::new(),
        };
        Answer {
            code: status.code,
            text: format!("{} {} {rest}", status.code, status.message),
            body: messages[0].clone(),
            reply: Command::success(),
        }
    }
}
