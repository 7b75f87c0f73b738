//! Naming the protocol of a client that dialled the wrong port.

/// What a client whose first bytes do not suit the port is likely to be speaking.
pub fn guess_protocol(start: &[u8; 4]) -> &'static str {
    match start {
        &millrace_wire::v2::frame::MAGIC => "Wire v2 (it has its own port, broker.listen)",
        [0x16, 3, ..] => "TLS",
        [0, ..] => {
            "Kafka (it has its own port, broker.kafka_listen) or RocketMQ (broker.rocketmq_listen)"
        }
        b"GET " | b"POST" | b"PUT " | b"HEAD" | b"PRI " => "HTTP",
        _ => "an unknown protocol",
    }
}
