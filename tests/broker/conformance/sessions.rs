//! Raw connections that start where clients come in, and follow redirects.

use std::fmt::Debug;

use kafka_protocol::protocol::Request;
use millrace_wire::v2::Command;

use super::deployment::Deployment;
use crate::security::{kafka, log_in, token_of};
use crate::support::kafka::Kafka;
use crate::support::payload::request_line;
use crate::support::{Broker, Client, Fields, WireError};

/// What stands for an error code when Kafka's listener closes the connection.
pub const DISCONNECTED: i16 = i16::MIN;
const NOT_LEADER_OR_FOLLOWER: i16 = 6;
const NOT_COORDINATOR: i16 = 16;

pub struct WireSession {
    pub client: Client,
    user: Option<String>,
}

impl WireSession {
    pub fn new(deployment: &Deployment, user: Option<&str>) -> Self {
        Self {
            client: deployment.open(0, user),
            user: user.map(String::from),
        }
    }

    /// The first frame of the reply.
    pub fn call(&mut self, command: Command, payload: Vec<u8>) -> Result<Vec<u8>, WireError> {
        let outcome = self.call_here(command, payload.clone());
        let address = match &outcome {
            Err(error) if error.code == "NOT_LEADER" => error.fields["leader"].clone(),
            Err(error) if error.code == "NOT_COORDINATOR" => {
                format!("{}:{}", error.fields["host"], error.fields["port"])
            }
            _ => return outcome,
        };
        let client = Client::connect(address.parse().unwrap());
        self.client = self.user.as_deref().into_iter().fold(client, log_in);
        self.call_here(command, payload)
    }

    fn call_here(&mut self, command: Command, payload: Vec<u8>) -> Result<Vec<u8>, WireError> {
        self.client.try_send(command.0, payload).unwrap();
        let reply = self.client.receive().outcome()?;
        if command == Command::FETCH_RECORDS {
            // The one partition's error is inside a success, after its topic and its number.
            let topic_bytes = u32::from_be_bytes(reply[4..8].try_into().unwrap()) as usize;
            if let [1, _, _, _, _, error @ ..] = &reply[12 + topic_bytes..] {
                return Err(WireError::decode(error));
            }
        }
        Ok(reply)
    }

    pub fn ask(&mut self, command: Command, line: &str) -> Result<String, WireError> {
        let reply = self.call(command, request_line(line))?;
        Ok(String::from_utf8_lossy(&reply).into_owned())
    }

    #[track_caller]
    pub fn ok(&mut self, command: Command, line: &str) -> Fields {
        Fields::parse(self.ask(command, line).expect(line))
    }

    #[track_caller]
    pub fn error(&mut self, command: Command, line: &str) -> WireError {
        self.ask(command, line).expect_err(line)
    }
}

pub fn open_kafka(node: &Broker, user: Option<&str>) -> Kafka {
    let mut client = node.kafka();
    if let Some(user) = user {
        assert_eq!(kafka::log_in(&mut client, user, &token_of(user)), 0);
    }
    client
}

/// The reply, unless the broker closes the connection.
pub fn try_call<R: Request>(client: &mut Kafka, version: i16, request: &R) -> Option<R::Response> {
    let sent = client.send(version, request);
    if client.stream.peek(&mut [0]).is_ok_and(|bytes| bytes > 0) {
        return Some(client.receive(sent));
    }
    client.assert_closed();
    None
}

/// The error codes other than 0, wherever in the reply they are.
fn error_codes(reply: &impl Debug) -> Vec<i16> {
    let shown = format!("{reply:?}");
    let code = |rest: &str| rest.split([',', ' ']).next().unwrap().parse().unwrap();
    let codes = shown.split("error_code: ").skip(1).map(code);
    codes.filter(|code| *code != 0).collect()
}

pub fn error_code(reply: &impl Debug) -> Option<i16> {
    error_codes(reply).first().copied()
}

pub struct KafkaSession<'a> {
    pub client: Kafka,
    /// The one that `client` is connected to comes first.
    nodes: Vec<&'a Broker>,
    user: Option<String>,
}

impl<'a> KafkaSession<'a> {
    pub fn new(deployment: &'a Deployment, user: Option<&str>) -> Self {
        let nodes = deployment.nodes();
        Self {
            client: open_kafka(nodes[0], user),
            nodes,
            user: user.map(String::from),
        }
    }

    /// The node that gave the last reply.
    pub fn node(&self) -> &'a Broker {
        self.nodes[0]
    }

    /// The reply of the first node that does not redirect, unless the connection is closed.
    pub fn reply<R>(&mut self, version: i16, request: &R) -> Option<R::Response>
    where
        R: Request<Response: Debug>,
    {
        for _ in 0..self.nodes.len() {
            let reply = try_call(&mut self.client, version, request)?;
            let redirects = [NOT_LEADER_OR_FOLLOWER, NOT_COORDINATOR];
            if !error_codes(&reply).iter().any(|it| redirects.contains(it)) {
                return Some(reply);
            }
            self.nodes.rotate_left(1);
            self.client = open_kafka(self.node(), self.user.as_deref());
        }
        panic!("every node redirects API {}", R::KEY);
    }

    /// As [`KafkaSession::reply`], where any error code in the reply is a failure.
    pub fn call<R>(&mut self, version: i16, request: &R) -> Result<R::Response, i16>
    where
        R: Request<Response: Debug>,
    {
        let reply = self.reply(version, request).ok_or(DISCONNECTED)?;
        error_code(&reply).map_or(Ok(reply), Err)
    }
}
