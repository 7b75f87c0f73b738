//! Negotiation, frame codecs, and what a protocol violation costs.

use std::io::Write;

use crate::support::command::*;
use crate::support::frame::{self, Codec, Frame};
use crate::support::payload::{class, request, request_line};
use crate::support::{Batch, Client, Setup, noise};

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn patched(mut bytes: Vec<u8>, at: usize, patch: &[u8]) -> Vec<u8> {
    bytes[at..at + patch.len()].copy_from_slice(patch);
    bytes
}

fn plain(command: u16, payload: Vec<u8>) -> Vec<u8> {
    Frame::request(command, 1, payload).encode(Codec::None)
}

#[test]
fn a_handshake_sent_a_byte_at_a_time_gets_the_exact_reply() {
    let broker = Setup::new().start();
    let mut client = Client::raw(broker.address()).unwrap();
    for byte in Frame::negotiation(2, 2, &[0]).encode(Codec::None) {
        client.stream.write_all(&[byte]).unwrap();
    }
    let mut reply = [0; 35];
    std::io::Read::read_exact(&mut client.stream, &mut reply).unwrap();
    let header = "43525332 0002 02 00 002e 0001 0000000000000000 00000003 00000003 47219394";
    assert_eq!(reply[..], hex(&format!("{header} 0002 00")));
    client
        .error(METADATA, "topic=t")
        .assert_is(class::NOT_FOUND, "topic_not_found topic=t");
}

#[test]
fn negotiation_picks_version_2_and_the_clients_first_codec() {
    let broker = Setup::new().start();
    for (min, max, offer) in [
        (1, 9, &[3, 1, 0][..]),
        (2, 2, &[0, 2]),
        (2, 3, &[2, 3, 1, 0]),
    ] {
        let mut client = Client::raw(broker.address()).unwrap();
        client
            .stream
            .write_all(&Frame::negotiation(min, max, offer).encode(Codec::None))
            .unwrap();
        assert_eq!(client.receive().payload, [0, 2, offer[0]]);
    }
}

#[test]
fn a_bad_opening_is_closed_without_a_word() {
    let broker = Setup::new().start();
    let offer = |min, max, codecs: &[u8]| Frame::negotiation(min, max, codecs).encode(Codec::None);
    for (why, bytes) in [
        ("no common version", offer(3, 4, &[0])),
        ("version 0", offer(0, 2, &[0])),
        ("no codec", offer(2, 2, &[])),
        ("an unknown codec", offer(2, 2, &[9, 0])),
        ("a repeated codec", offer(2, 2, &[0, 0])),
        ("flags", patched(offer(2, 2, &[0]), 7, &[1])),
        ("an old numbering", patched(offer(2, 2, &[0]), 8, &[0, 47])),
        ("a request id", patched(offer(2, 2, &[0]), 19, &[1])),
        ("a request first", plain(HELP, request_line(""))),
        (
            "HTTP",
            b"GET / HTTP/1.1\r\nHost: localhost:9000\r\n\r\n".to_vec(),
        ),
    ] {
        let mut client = Client::raw(broker.address()).unwrap();
        client.stream.write_all(&bytes).unwrap();
        client.assert_closed(why);
    }
    broker.client().assert_usable();
}

#[test]
fn every_codec_carries_requests_batches_errors_and_keepalives() {
    let broker = Setup::new().start();
    let values = [noise(1, 150_000), vec![b'a'; 300_000], Vec::new()];
    for codec in Codec::COMPRESSING {
        let topic = format!("{codec:?}");
        let mut client = Client::try_connect(broker.address(), codec).unwrap();
        assert_eq!(
            client.error(METADATA, "topic=absent").code,
            "topic_not_found"
        );
        client.create(&topic, 1);
        assert_eq!(client.publish(&Batch::of(&topic, 0, &values)), 2);
        for reader in [&mut client, &mut broker.client()] {
            let read: Vec<_> = reader
                .read_all(&topic, 0)
                .into_iter()
                .map(|r| r.value)
                .collect();
            assert!(read == values, "{codec:?}");
        }
        let keepalive = client.open_stream(&format!("topic={topic} partition=0 group=g offset=3"));
        assert_eq!(
            (keepalive.status, keepalive.payload),
            (frame::OK, Vec::new())
        );
    }
}

#[test]
fn a_violation_closes_only_its_own_connection() {
    let broker = Setup::new().start();
    let mut bystander = broker.client();
    bystander.create("t", 1);
    let list = || plain(LIST, request_line(""));
    let over_limit = (frame::PAYLOAD_BYTES_MAX + 1).to_be_bytes().repeat(2);
    for (why, bytes) in [
        ("magic", patched(list(), 0, b"CRS1")),
        ("version", patched(list(), 4, &[0, 3])),
        ("a server's kind", patched(list(), 6, &[frame::RESPONSE])),
        ("an unknown kind", patched(list(), 6, &[9])),
        ("no flags", patched(list(), 7, &[0])),
        ("an unknown flag", patched(list(), 7, &[0x81])),
        ("command 0", patched(list(), 8, &[0, 0])),
        ("a status", patched(list(), 10, &[0, 1])),
        ("request id 0", patched(list(), 19, &[0])),
        ("a length over the limit", patched(list(), 20, &over_limit)),
        ("lengths that differ", patched(list(), 27, &[11])),
        ("checksum", patched(list(), 28, &[0; 4])),
        (
            "another codec",
            Frame::request(LIST, 1, request_line("")).encode(Codec::Gzip),
        ),
        (
            "a second handshake",
            Frame::negotiation(2, 2, &[0]).encode(Codec::None),
        ),
        ("NEGOTIATE as a request", plain(NEGOTIATE, request_line(""))),
        ("no payload", plain(LIST, Vec::new())),
        (
            "a short payload",
            plain(LIST, request_line("topic=t")[..14].to_vec()),
        ),
        (
            "trailing bytes",
            plain(LIST, [request_line(""), vec![0]].concat()),
        ),
        (
            "a repeated field",
            plain(METADATA, request_line("topic=t topic=t")),
        ),
        ("a bad field name", plain(METADATA, request_line("Topic=t"))),
        (
            "a positional with a space",
            plain(LIST, request(&["a b"], &[])),
        ),
        (
            "too many positionals",
            plain(LIST, request(&["a"; 1025], &[])),
        ),
        (
            "a field longer than its frame",
            plain(LIST, patched(request_line("a=b"), 10, &[0xff; 4])),
        ),
        (
            "a batch under another command",
            plain(LIST, Batch::of("t", 0, ["x"]).encode()),
        ),
    ] {
        let mut client = broker.client();
        client.stream.write_all(&bytes).unwrap();
        client.assert_closed(why);
        bystander.assert_usable();
    }
}

#[test]
fn a_decompression_bomb_or_a_wrong_size_closes_its_connection() {
    let broker = Setup::new().start();
    let bomb = Frame::request(LIST, 1, vec![0; 8 << 20]);
    let small = Frame::request(LIST, 1, request_line(""));
    for codec in Codec::COMPRESSING {
        for (frame, claimed_bytes) in [(&bomb, 100_u32), (&small, 100)] {
            let mut client = Client::try_connect(broker.address(), codec).unwrap();
            // The broker may close before it has read all of it.
            let _ = client.stream.write_all(&patched(
                frame.encode(codec),
                24,
                &claimed_bytes.to_be_bytes(),
            ));
            client.assert_closed(&format!("{codec:?}"));
        }
    }
    broker.client().assert_usable();
}

#[test]
fn a_frame_that_could_never_fit_in_memory_is_refused_by_name() {
    let broker = Setup::new().start();
    broker.client().create("t", 1);
    let batch = Batch::of("t", 0, vec![vec![0; 1 << 20]; 60]);
    for codec in [Codec::None, Codec::Zstd] {
        let mut client = Client::try_connect(broker.address(), codec).unwrap();
        client
            .try_publish(&batch)
            .unwrap_err()
            .assert_is(class::VALIDATION, "request_too_large");
    }
    assert_eq!(broker.client().offsets("t", 0), 0..0);
}

#[test]
fn unknown_and_internal_commands_get_typed_errors_and_keep_the_connection() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    for command in [62, 0x3fff, 0xffff] {
        client
            .error(command, "")
            .assert_is(class::VALIDATION, "unknown_command");
    }
    for command in [37, 38, 39, 40, 41, 43, 45, 48, 49, 50, 51, 58, 59, 60] {
        let error = client.error(command, "");
        error.assert_is(class::AUTHORIZATION, "internal_command_unauthorized");
        assert!(error.fields.contains_key("command"));
    }
    client
        .error(AUTH, "principal=a token=b")
        .assert_is(class::AUTHORIZATION, "authentication_failed");
    client.send(EXIT, "");
    client.assert_closed("EXIT");
}

#[test]
fn help_lists_the_standard_commands_and_our_own() {
    let broker = Setup::new().start();
    let help = broker.client().ok(HELP, "ignored=field");
    let listed: Vec<_> = help["commands"].split(',').collect();
    for name in [
        "CREATE",
        "PUBLISH",
        "CONSUME",
        "STREAM",
        "BROWSE_MESSAGES",
        "PUBLISH_RECORDS",
    ] {
        assert!(listed.contains(&name), "{name} in {listed:?}");
    }
    assert!(!listed.contains(&"RAFT_APPLY"));
}

#[test]
fn mangled_payloads_in_sound_frames_never_stop_the_broker() {
    let broker = Setup::new().start();
    broker.client().create("t", 2);
    let samples = [
        (
            PUBLISH,
            Batch::of("t", 1, ["one", "two"])
                .idempotent("p", 1, 1)
                .encode(),
        ),
        (
            PUBLISH,
            request_line("topic=t producerId=p message=m partition=1 seqNum=1 key=k"),
        ),
        (
            CONSUME,
            request_line("topic=t partition=1 offset=0 member=m batch=10"),
        ),
        (
            BROWSE_MESSAGES,
            request_line("topic=t partition=1 from_offset=0 to_offset=9"),
        ),
        (
            CREATE,
            request_line("topic=u partitions=2 retention_hours=1 read_acl=a,b"),
        ),
    ];
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (command, mut payload) = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..payload.len());
            payload[at] = random.choice([0, 1, 0x7f, 0x80, 0xff, b'-', b'9']).unwrap();
        }
        let mut client = broker.client();
        client.try_send(command, payload).unwrap();
        client.stream.shutdown(std::net::Shutdown::Write).unwrap();
        while client.try_receive().is_ok() {}
    }
    assert_eq!(
        broker.client().publish(&Batch::of("t", 0, ["still here"])),
        0
    );
    broker.stop();
}
