//! Signing secrets, and remoting requests that are signed with them.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use millrace_client::{TopicOptions, UserOptions, blocking};

use super::client::{Command, Remoting, field, send};
use super::grpc_client::{self as grpc, Code, Grpc};
use super::signing::{Keys, secret_of, signed_time};
use crate::security::{assert_refused, connect, token_of, with_users};
use crate::support::{self, Broker, Cluster, Setup, assert_mentions, millrace, noise};

const UNAVAILABLE: i32 = 14;
const NO_PERMISSION: i32 = 16;

pub fn with_root(setup: Setup) -> Setup {
    with_users(setup.with_rocketmq(), &[("root", "*")])
}

/// Makes the topic `t`, and the user `shop`, who may use it.
pub fn populate(broker: &Broker) -> blocking::Client {
    let root = connect(broker, "root");
    root.create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let options = UserOptions::permitting(["topic.read", "topic.write", "group"]);
    root.add_user("shop", &token_of("shop"), &options).unwrap();
    root.set_signing_secret("shop", &secret_of("shop")).unwrap();
    root
}

fn hello() -> Command {
    send("t", 0, b"hello", &[])
}

fn stored(root: &blocking::Client) -> usize {
    root.browse("t", 0, 0, 100).unwrap().records.len()
}

fn user_command(broker: &Broker, arguments: &[&str], input: &[u8]) -> String {
    let mut command = millrace(&["user", "--server", &broker.address().to_string()]);
    command.args(arguments).env("MILLRACE_USER", "root");
    command.env("MILLRACE_TOKEN", token_of("root"));
    support::run(command, input).success()
}

#[test]
fn every_request_must_be_signed_whole_and_a_refusal_keeps_the_connection() {
    let broker = with_root(Setup::new()).start();
    let (root, shop) = (populate(&broker), Keys::of("shop"));
    let mut client = Remoting::to(&broker);
    assert_eq!(client.call(hello()).code, NO_PERMISSION);
    client.ok(shop.sign(hello()));

    let wrong = [
        shop.sign(hello()).with_body(&b"other"[..]),
        shop.sign(hello()).with("h", 1),
        Keys::new("shop", &token_of("shop")).sign(hello()),
        Keys::of("nobody").sign(hello()),
        // The key that stands in for a missing secret.
        Keys::new("root", "\0").sign(hello()),
    ];
    for request in wrong {
        let reply = client.call(request);
        let same_for_all = (NO_PERMISSION, "the access key or the signature is wrong");
        assert_eq!((reply.code, &*reply.remark), same_for_all);
    }
    assert_eq!(client.call(hello()).code, NO_PERMISSION);
    let options = UserOptions::permitting(["*"]);
    root.add_user_without_token("bank", &options).unwrap();
    root.set_signing_secret("bank", &secret_of("bank")).unwrap();
    let other = client.call(Keys::of("bank").sign(hello()));
    assert_mentions(&other.remark, &["another user"]);

    // Clients up to 4.9.3 add this field after they have signed.
    let late = |version| {
        let request = shop.sign(Command { version, ..hello() });
        request.with("_UNIQUE_KEY_QUERY", true)
    };
    client.ok(late(399));
    assert_eq!(stored(&root), 2);
    assert_eq!(broker.metric("millrace_failed_logins_total"), 5.0);
    broker.wait_for_log(r#"operation="login" resource="user" name="shop""#);
    broker.wait_for_log("the user has no signing secret");
}

#[test]
fn a_broker_without_users_ignores_signatures() {
    let broker = Setup::new().with_rocketmq().start();
    Remoting::to(&broker).ok(Keys::of("anybody").sign(hello()));
}

#[test]
fn a_secret_is_set_replaced_and_removed_apart_from_the_token_and_never_shown() {
    let broker = with_root(Setup::new())
        .set("logging.level", "trace")
        .start();
    let (root, old) = (populate(&broker), Keys::of("shop"));
    let mut client = Remoting::to(&broker);
    root.set_user_token("shop", &token_of("shop")).unwrap();
    client.ok(old.sign(hello()));
    let by_token = connect(&broker, "shop");
    let own = by_token.set_signing_secret("shop", "mine");
    assert_refused(own, "NOT_AUTHORIZED_FOR_OPERATION");
    assert_refused(root.set_signing_secret("absent", "x"), "user_not_found");
    assert!(root.set_signing_secret("shop", &"x".repeat(1025)).is_err());

    let generated = user_command(&broker, &["secret", "shop", "--generate"], b"");
    let new = Keys::new("shop", generated.trim());
    assert_eq!(client.call(old.sign(hello())).code, NO_PERMISSION);
    client.ok(new.sign(hello()));
    by_token.list_topics().unwrap();
    let listed = user_command(&broker, &["list", "--json"], b"");
    assert_mentions(&listed, &[r#""has_signing_secret":true"#]);
    broker.wait_for_log("signing_secret=set");
    for secret in [&old.secret, &new.secret] {
        assert!(!(broker.logs() + &listed).contains(secret));
    }

    let setup = broker.kill();
    let mode = setup
        .metadata_dir()
        .metadata()
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o700);
    let broker = setup.start();
    let mut client = Remoting::to(&broker);
    client.ok(new.sign(hello()));
    user_command(&broker, &["secret", "shop", "--remove"], b"");
    assert_eq!(client.call(new.sign(hello())).code, NO_PERMISSION);
    user_command(&broker, &["secret", "shop"], b"\xef\xbb\xbfpiped\r\n");
    let piped = Keys::new("shop", "piped");
    client.ok(piped.sign(hello()));
    user_command(&broker, &["remove", "shop"], b"");
    assert_eq!(client.call(piped.sign(hello())).code, NO_PERMISSION);
}

#[test]
fn stored_and_configured_secrets_work_at_every_node() {
    let cluster = Cluster::start_with(3, |id, setup| {
        let setup = with_root(setup);
        std::fs::write(setup.dir().join("fixed.secret"), secret_of("fixed")).unwrap();
        let users = "[{ name = 'root', token_file = 'root.token', permissions = ['*'] }, \
            { name = 'fixed', signing_secret_file = 'fixed.secret', permissions = ['topic.write'] }]";
        match id {
            1 => setup.set_toml("security.users", users),
            _ => setup,
        }
    });
    let root = populate(cluster.any());
    assert_refused(root.remove_signing_secret("fixed"), "user_change_rejected");
    for id in cluster.ids() {
        support::eventually("the configured user to be known", || {
            let mut client = Remoting::to(cluster.node(id));
            client.call(Keys::of("fixed").sign(hello())).code == 0
        });
        Remoting::to(cluster.node(id)).ok(Keys::of("shop").sign(hello()));
    }
}

#[test]
fn a_first_request_may_be_large_and_strangers_cannot_keep_it_out() {
    let broker = with_root(Setup::new().shards(1)).start();
    let (root, shop) = (populate(&broker), Keys::of("shop"));
    let (body, long) = (noise(1, 3 << 20), "x".repeat(20_000));
    let large = || send("t", 0, &body, &[]);
    let with_long_header = || send("t", 0, &body, &[("long", &long)]);
    let mut client = Remoting::to(&broker);
    for request in [large(), Keys::new("shop", "wrong").sign(with_long_header())] {
        assert_eq!(client.call(request).code, NO_PERMISSION);
    }
    let reply = client.ok(shop.sign(with_long_header()));
    assert_eq!(field::<u64>(&reply, "queueOffset"), 0);

    // A write returns only when the broker has read some of it, and so has given it room.
    let mut stalled = Remoting::to(&broker);
    let frame = send("t", 0, &vec![0; 5 << 20], &[]).encode();
    let buffer = rustix::net::sockopt::set_socket_send_buffer_size(&stalled.stream, 64 << 10);
    buffer.unwrap();
    stalled.stream.write_all(&frame[..frame.len() - 1]).unwrap();
    client.ok(shop.sign(large()));
    let mut late = Remoting::to(&broker);
    let wrong = Keys::new("shop", "wrong").sign(large());
    assert_eq!(late.call(wrong).code, NO_PERMISSION);
    assert_eq!(late.call(shop.sign(large())).code, UNAVAILABLE);
    let reply = late.ok(shop.sign(large()));
    assert_eq!(field::<u64>(&reply, "queueOffset"), 2);
    let last = root.browse("t", 0, 2, 1).unwrap().records.remove(0);
    assert!(last.value.unwrap() == body);
}

#[test]
fn every_grpc_call_must_be_signed_with_a_recent_time_in_any_sdks_form() {
    let broker = with_root(Setup::new()).start();
    let (root, shop) = (populate(&broker), Keys::of("shop"));
    let mut client = Grpc::to(&broker);
    // The first is large, as a producer's first call on a connection may be.
    let request = grpc::sending(&[grpc::message("t", noise(1, 100_000))]);
    let mut send = |metadata: &[(&'static str, String)]| {
        client.metadata = metadata.into();
        client.status("SendMessage", &request).code()
    };
    assert_eq!(send(&[]), Code::Unauthorized);
    let [time, (name, authorization)] = shop.metadata();
    let (start, hex) = authorization.rsplit_once('=').unwrap();
    let of_go = format!("{start}={}", hex.to_lowercase()).replace("=shop", "=shop//Rocketmq");
    let of_rust = humantime::format_rfc3339(std::time::SystemTime::now()).to_string();
    for right in [
        shop.metadata(),
        [time, (name, of_go)],
        shop.metadata_at(&signed_time(14)),
        shop.metadata_at(&signed_time(-12)),
        shop.metadata_at(&of_rust),
    ] {
        assert_eq!(send(&right), Code::Ok, "{right:?}");
    }
    for wrong in [
        Keys::new("shop", "wrong").metadata(),
        Keys::new("//Rocketmq", "").metadata(),
        shop.metadata_at(&signed_time(-25)),
        // What the signature of a remoting request for a route covers.
        shop.metadata_at("shopt"),
    ] {
        assert_eq!(send(&wrong), Code::Unauthorized, "{wrong:?}");
    }
    assert_eq!(send(&[]), Code::Unauthorized);
    assert_eq!(send(&shop.metadata()), Code::Ok);
    root.remove_signing_secret("shop").unwrap();
    assert_eq!(send(&shop.metadata()), Code::Unauthorized);
    assert_eq!(stored(&root), 6);
}

#[test]
fn a_new_secret_ends_the_polls_that_wait_under_the_old_one() {
    let broker = with_root(Setup::new()).start();
    let (root, shop) = (populate(&broker), Keys::of("shop"));
    let (mut remoting, mut grpc) = (Remoting::to(&broker), Grpc::to(&broker));
    grpc.metadata = shop.metadata().into();
    let pull = (Command::request(11)
        .with("topic", "t")
        .with("consumerGroup", "g"))
    .with("queueId", 0)
    .with("queueOffset", 0)
    .with("maxMsgNums", 1)
    .with("sysFlag", 6)
    .with("suspendTimeoutMillis", 60_000);
    let pulling = remoting.start(shop.sign(pull));
    let receiving = grpc.start("ReceiveMessage", &grpc::receiving("t", "q", 60_000));
    // Each connection has taken its poll once it has answered what follows.
    remoting.ok(shop.sign(Command::request(106)));
    grpc.route("t");
    root.set_signing_secret("shop", "another").unwrap();
    assert_eq!(remoting.reply_to(pulling).code, NO_PERMISSION);
    let replies: Vec<grpc::StatusResponse> = grpc.finish(receiving).unwrap();
    let status = replies[0].status.clone().unwrap();
    assert!(
        matches!(status.code(), Code::Unauthorized | Code::Forbidden),
        "{status:?}"
    );
}
